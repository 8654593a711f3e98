"""`skillforge export`: the SkillFurnace tables of one run, or of several merged."""

import argparse
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, finished or not")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: RUN/furnace for one run, ./furnace for several"
    )
    parser.add_argument("--json", action="store_true", help="print the folder and the row counts as JSON")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from skillforge.records.furnace import export_runs

    destination = args.out or (args.runs[0] if len(args.runs) == 1 else Path()) / "furnace"
    counts = export_runs(args.runs, destination)
    print(f"Wrote {destination}")
    for table, rows in counts.items():
        print(f"  {table:<18}{rows:>10,} rows")
    return {"path": str(destination), "rows": counts}
