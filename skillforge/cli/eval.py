"""skillforge eval"""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from skillforge.core.errors import InputError


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CONFIG", help="a run, a checkpoint, a config or a recipe")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as skills.path=FILE")
    parser.add_argument("--trust", action="store_true", help="use the code and the servers that a run names")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--policy",
        choices=("base", "sft", "best", "final", "script"),
        help="which weights play (default: a run's last); script is the environment's scripted baseline",
    )
    parser.add_argument(
        "--skills",
        choices=("none", "seed", "final"),
        help="the library (default: the one that the policy had)",
    )
    parser.add_argument("--split", help="the split to play (default: eval.split)")
    parser.add_argument("--tasks", type=int, metavar="N", help="play a fixed sample, not the whole split")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the episodes, for `view` and `compare`")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from skillforge.api import evaluate
    from skillforge.model.cluster import Cluster
    from skillforge.records.terminal import Terminal
    from skillforge.run.settings import DEMO, split_words

    if args.tasks is not None and args.tasks < 1:
        raise InputError("--tasks must be 1 or more.")
    chosen = {name: getattr(args, name) for name in ("tasks", "skills", "policy", "split", "trust")}
    source, settings = split_words([args.source, *args.settings])
    evaluation = evaluate(
        DEMO if source is None else source, overrides=map(str, settings), output_dir=args.out, **chosen
    )
    if evaluation.interrupted:
        raise KeyboardInterrupt
    cluster, result = Cluster(), evaluation.summary
    console = Console(quiet=not cluster.is_main, highlight=False)
    terminal = Terminal(console)
    terminal.say(f"\n{result['model']}, skills: {result['skills']}, split: {result['split']}")
    console.print(_table(result))
    if len(result["rewards"]) > 1:
        terminal.say(
            "Rewards: " + ", ".join(f"{name} {mean:.3f}" for name, mean in result["rewards"].items())
        )
    if result["dropped"]:
        lost, cause = result["dropped"], result["dropped_causes"][0]
        terminal.say(f"{lost} tasks met a fault, so each figure is the range that they allow: {cause}")
    if args.out:
        terminal.say(f"To read the episodes: skillforge view {args.out}")
    cluster.close()
    return result


def _table(result: dict[str, Any]) -> Table:
    table = Table("", "tasks", "success", "95% interval", "score", "95% interval", box=None, pad_edge=False)
    if result["dropped"]:
        table.add_column("dropped")
    groups = result["by_subset"] or result["by_type"]
    for name, row in [*groups.items(), ("all", result)]:
        cells = [Text(" ".join(name.split())), str(row["tasks"])]
        for figure in ("success", "score"):
            point = _span(row[f"{figure}_range"]) if row["dropped"] else f"{row[figure]:.3f}"
            cells += [point, _span(row[f"{figure}_interval"])]
        if row["dropped"]:
            cells.append(str(row["dropped"]))
        table.add_row(*cells, style="bold" if row is result else None)  # type: ignore[arg-type]
    return table


def _span(ends: list[float] | None) -> str:
    return "{:.3f} to {:.3f}".format(*ends) if ends else ""
