"""skillforge forge"""

import argparse
from typing import Any

from skillforge.cli import train

add_arguments = train.add_run_arguments


def run(args: argparse.Namespace) -> dict[str, Any]:
    return train.run(args, frozen=True)
