"""`skillforge bench forge`: what each method gains on a real task with a real model, and at what cost."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, variance
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from rich.console import Console
from rich.table import Table
from scipy.special import stdtrit

from skillforge.core.config import Section, load_config
from skillforge.core.errors import InputError
from skillforge.core.files import check_version, read_json, write_json
from skillforge.core.intervals import paired_interval

VERSION = 2
"""1 had no curve."""
_ON_THE_WAY = ("base_url", "api_key_env", "timeout", "retries", "concurrency", "threads")

Forged = Literal["ours", "no_check", "no_replay", "append_only"]
Method = Literal["none", "true", Forged, "nearest", "lookup", "nearest_label", "gepa", "ace"]
Api = Literal["vehicle", "trading", "travel"]
Banking = Literal["banking", "banking_right", "banking_polluted", "banking_renamed"]
Outcome = dict[str, Any]


class ForgeBench(Section):
    """Any key with a dot in it goes to the task's config."""

    task: Literal["formulas"] | Api | Banking = "formulas"
    data: Path | None = None
    """For formulas and Banking77: a folder with `rows/` and `right.json`."""
    methods: tuple[Method, ...] = ()
    """Those to run. The table has all that `out` holds of the task."""
    variant: str = Field(default="", pattern=r"^\w*$")
    """Added to the methods' names, to keep runs with other settings apart."""
    seeds: tuple[NonNegativeInt, ...] = (0, 1, 2)
    teacher_tokens: PositiveInt = 100_000
    """Where GEPA and ACE stop, if `forge.budget` has not stopped them."""
    curve: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.25, 0.5)
    """Also score what a run had at these shares of its episodes and its teacher's tokens."""
    split: Literal["validation", "test"] = "test"
    rows: PositiveInt | None = None
    """Score only so many of the split's tasks."""
    out: Path = Path("runs/bench-forge")
    """Replies are cached there, so a command that is run again pays only for what is new."""

    @field_validator("methods", "seeds", "curve", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    settings = [setting for setting in args.settings if "." in setting.partition("=")[0]]
    bench = load_config(ForgeBench, None, [setting for setting in args.settings if setting not in settings])
    folder = bench.out / f"{bench.split}{bench.rows or ''}" / bench.task
    decisive = sorted(each for each in settings if not each.partition("=")[0].endswith(_ON_THE_WAY))
    # Seed by seed, so that a benchmark that is stopped early has every method.
    for seed in bench.seeds:
        for method in bench.methods:
            from benchmarks.forge_runs import UNSEEDED, measure

            if method in UNSEEDED and seed != bench.seeds[0]:
                continue
            name = "_".join(filter(None, [method, bench.variant]))
            if any(each["settings"] != decisive for each in _outcomes(folder).get(name, ())):
                raise InputError(f"{folder}: holds {name} with other settings. Name a variant.")
            stem = name if method in UNSEEDED else f"{name}-seed{seed}"
            outcome = measure(bench, method, seed, settings, stem)
            write_json(folder / f"{stem}.json", {"version": VERSION, "settings": decisive} | outcome)
    outcomes = _outcomes(folder)
    rows = [_row(name, outcomes) for name in outcomes]
    _print_table(f"{bench.task}: success on the {bench.split} tasks, %", rows)
    return rows


def _outcomes(folder: Path) -> dict[str, list[Outcome]]:
    found = defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        outcome = read_json(path)
        check_version(outcome.get("version"), VERSION, path)
        found[path.stem.partition("-")[0]].append(outcome)
    return found


def _row(name: str, outcomes: dict[str, list[Outcome]]) -> dict[str, Any]:
    own = outcomes[name]
    row: dict[str, Any] = {"method": name, "by_seed": [fmean(_wins(each)) for each in own]}
    shared = [share for share in own[0]["curve"] if all(share in each["curve"] for each in own)]
    keys = "episodes", "teacher_tokens", "success"
    row["curve"] = [{key: fmean(each["curve"][at][key] for each in own) for key in keys} for at in shared]
    row |= row["curve"][-1]
    if name != "none" and "none" in outcomes:
        row["gain"] = difference(*([_wins(each) for each in side] for side in (outcomes["none"], own)))
    if name != "ours" and "ours" in outcomes:
        row["our_lead"] = difference(*([_wins(each) for each in side] for side in (own, outcomes["ours"])))
    return row


def _wins(outcome: Outcome) -> list[int]:
    return list(map(int, outcome["wins"]))


def difference(first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]) -> list[float]:
    """The second less the first, and its 95% interval. Each side has a list of wins by task for each seed.

    The variances of the paired tasks and of each side's seeds add up, as in Welch's test.
    """
    old, new = (list(map(fmean, zip(*side, strict=True))) for side in (first, second))
    gains = [after - before for before, after in zip(old, new, strict=True)]
    samples = [gains, *(list(map(fmean, side)) for side in (first, second) if len(side) > 1)]
    mean, parts = fmean(gains), [(variance(each) / len(each), len(each) - 1) for each in samples]
    if not any(part for part, _ in parts[1:]):
        return [mean, *paired_interval(gains)]
    total = sum(part for part, _ in parts)
    margin = float(stdtrit(total**2 / sum(part**2 / free for part, free in parts), 0.975)) * total**0.5
    return [mean, max(mean - margin, -1), min(mean + margin, 1)]


def _print_table(title: str, rows: list[dict[str, Any]]) -> None:
    def points(values: list[float] | None) -> str:
        return "{:+.1f} [{:.1f}, {:.1f}]".format(*(100 * value for value in values)) if values else ""

    def spent(point: dict[str, float]) -> str:
        return f"{100 * point['success']:.1f} at {point['episodes']:,.0f} and {point['teacher_tokens']:,.0f}"

    columns = "method", "success at episodes and teacher's tokens", "by seed", "gain", "our lead"
    table = Table(*columns, title=title, box=None)
    for row in rows:
        table.add_row(
            row["method"],
            "\n".join(map(spent, reversed(row["curve"]))),
            ", ".join(f"{100 * success:.1f}" for success in row["by_seed"]),
            *(points(row.get("gain")), points(row.get("our_lead"))),
        )
    Console(width=150).print(table)
