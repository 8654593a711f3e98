"""skillforge bench"""

import argparse
import importlib
from typing import Any

BENCHMARKS = {
    "step": "one GRPO step beside stock TRL (needs env.data_dir and skills.path)",
    "credit": "the credit rules on a library whose truth is known",
    "gpu": "check and time the GPU path on a random-weight Qwen2.5",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", choices=BENCHMARKS, help="; ".join(f"{k}: {v}" for k, v in BENCHMARKS.items())
    )
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> Any:
    return importlib.import_module(f"skillforge.bench.{args.name}").run(args)
