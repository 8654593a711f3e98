"""`skillforge bench coevolution`: how much of its skills a policy keeps without them, beside its controls."""

import argparse
import math
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from benchmarks.figures import Row, print_rows
from benchmarks.forge import difference
from skillforge import api
from skillforge.core.config import Section, load_config
from skillforge.core.errors import InputError
from skillforge.core.files import read_json, write_json
from skillforge.core.seeding import keyed_rng
from skillforge.records.rows import library_counts
from skillforge.run.config import RunConfig
from skillforge.run.settings import find_config, read_config
from skillforge.training.trainer import Trainer

_SEEDED = ("skills.path={right}", "forge.mutation=false")
_WRONG = ("skills.path={wrong}", "forge.mutation=false")
_PLAIN = ("forge.enabled=false", "grpo.tasks=8", "grpo.group_size=4")
METHODS = {
    "untrained": (*_SEEDED, "grpo.steps=0"),
    "ours": _SEEDED,
    "grpo": _PLAIN,
    "trl": _PLAIN,
    "own_wins": ("forge.enabled=false", "grpo.distil_wins=all"),
    "no_distil": (*_SEEDED, "grpo.distil=0"),
    "wrong": _WRONG,
    "wrong_all": (*_WRONG, "grpo.distil_wins=all"),
    "written": (),
}
_OPPOSITE = {"/": "×", "×": "/", "+": "-", "-": "+"}


class _Finished(Exception):
    pass


class CoevolutionBench(Section):
    """Any key with a dot in it goes to the recipe."""

    recipe: str = "formulas"
    """A name, or a config file. Give each its own `out`."""
    data: Path | None = None
    """For `formulas`: a folder with `rows/` and `right.json`."""
    skills: Path | None = None
    """The library that is taken to be right. Unset, the `right.json` of `data`."""
    methods: tuple[Literal[*METHODS], ...] = ()  # type: ignore[valid-type]
    """Those to run. The table has all that `out` holds."""
    variant: str = ""
    """Added to the methods' names, to keep runs with other settings apart."""
    seeds: tuple[NonNegativeInt, ...] = (0, 1, 2)
    curve: tuple[PositiveInt, ...] = ()
    """Also score the policy with no skills after these steps."""
    stop: PositiveInt | None = None
    """End after this step of the whole run's schedule. `ours` needs it in its `curve` to be compared."""
    split: Literal["validation", "test"] = "test"
    rows: PositiveInt | None = None
    """Score only so many of the split's tasks."""
    out: Path = Path("runs/bench-coevolution")
    picture: Path | None = None
    """Draw the curves of `grpo` and of `ours`, or else `written`, there."""

    @field_validator("methods", "seeds", "curve", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else str(value or "").replace(",", " ").split()


def run(args: argparse.Namespace) -> list[Row]:
    settings = [setting for setting in args.settings if "." in setting.partition("=")[0]]
    bench = load_config(CoevolutionBench, None, [each for each in args.settings if each not in settings])
    folder = bench.out.absolute() / f"{bench.split}{bench.rows or ''}"
    for seed in bench.seeds:
        for method in bench.methods:
            name = "_".join(filter(None, [method, bench.variant]))
            if not (path := folder / f"{name}-seed{seed}.json").exists():
                points = _measure(bench, method, [*settings, f"seed={seed}"], path.with_suffix(""))
                write_json(path, {"settings": settings, "points": points})
    curves: dict[str, list[list[Row]]] = {}
    for path in sorted(folder.glob("*-seed*.json")):
        curves.setdefault(path.stem.rpartition("-seed")[0], []).append(read_json(path)["points"])
    if not curves:
        raise InputError(f"{folder}: holds no result. Name some methods.")
    print_rows(rows := [_row(name, curves) for name in curves])
    if bench.picture:
        from benchmarks.coevolution_picture import draw

        draw(curves, bench.picture)
    return rows


def _measure(bench: CoevolutionBench, method: str, settings: list[str], run: Path) -> list[Row]:
    if not (bench.data or bench.skills) or (bench.data and not (bench.data / "rows").is_dir()):
        raise InputError(
            "data must be a folder with rows/ and right.json. Another recipe needs skills instead."
        )
    shutil.rmtree(run, ignore_errors=True)  # A run that was cut short has lost its clock.
    data, recipe = (bench.data or Path()).absolute(), find_config(bench.recipe)
    right, wrong = (bench.skills or data / "right.json").absolute(), run.with_name("wrong.json")
    if method in ("wrong", "wrong_all"):
        write_json(wrong, one_third_wrong(read_json(right)))
    words = ["skills.path=null", *(each.format(right=right, wrong=wrong) for each in METHODS[method])]
    words += [f"env.path={data / 'rows'}"] if bench.data else []
    words += [f"output_dir={run}", "wandb.mode=disabled"]
    words += [f"eval.split={bench.split}", f"eval.tasks={bench.rows or 'null'}", *settings]
    config = read_config(recipe, words)
    if method != "trl":
        return _trained(config, bench.curve, min(bench.stop or math.inf, config.grpo.steps))
    from benchmarks.coevolution_trl import train_with_trl

    cost = train_with_trl(config, adapter := run / "adapter")
    words += [f"model.name={adapter}", "grpo.steps=0", f"output_dir={run / 'scored'}"]
    return [_trained(read_config(recipe, words), (), 0)[-1] | cost]


def one_third_wrong(skills: list[Row]) -> list[Row]:
    """In a third of the formulas, the first operator becomes its opposite."""
    wrong = keyed_rng("wrong").sample(range(len(skills)), round(len(skills) / 3))

    def turned(skill: Row) -> Row:
        text = re.sub(r"(?<= )[/×+-](?= )", lambda sign: _OPPOSITE[sign[0]], skill["principle"], count=1)
        return skill | {"principle": text}

    return [turned(skill) if number in wrong else skill for number, skill in enumerate(skills)]


def _trained(config: RunConfig, curve: tuple[int, ...], last: float) -> list[Row]:
    """A point for each step. The time is the processor's, from when the model is loaded, without scoring."""
    points: list[Row] = []

    def prepare(trainer: Trainer) -> None:
        started, log = time.process_time(), trainer.metrics

        def wins(aided: bool) -> str:
            specs = trainer.collector.held_out_specs(trainer.forge, trainer.tasks.test)
            bare = [replace(spec, skills=(), episode=replace(spec.episode, skills=())) for spec in specs]
            episodes = trainer.play(specs if aided else bare, config.eval.temperature).episodes
            return "".join(str(int(episode.success)) for episode in episodes)

        def note(step: int) -> None:
            nonlocal started
            seconds, library = time.process_time() - started, trainer.forge.library
            point: Row = {"episodes": trainer.progress.episodes, "seconds": seconds}
            point["library"] = library_counts(library, trainer.events)
            if step in (*curve, last):
                point["bare"] = wins(aided=False)
            if step == last:
                point["aided"] = wins(aided=True) if library.living() else point["bare"]
            points.append(point)
            if step == last:
                raise _Finished
            started = time.process_time() - seconds

        def metrics(stage: Any, step: int, values: dict[str, float]) -> None:
            log(stage, step, values)
            note(step)

        trainer.metrics, trainer.test = metrics, lambda label, step: None  # type: ignore[method-assign]
        note(0)

    try:
        api.run(config, prepare=prepare)
    except _Finished:
        return points
    raise KeyboardInterrupt


def success(wins: str) -> float:
    return wins.count("1") / len(wins)


def mean_curve(runs: list[list[Row]]) -> dict[int, float]:
    """Success with no skills where every seed was scored, by the most episodes that one had played."""
    scored = (same for same in zip(*runs, strict=True) if all("bare" in point for point in same))
    return {max(p["episodes"] for p in same): fmean(success(p["bare"]) for p in same) for same in scored}


def _row(name: str, curves: dict[str, list[list[Row]]]) -> Row:
    def wins(method: str, episodes: int) -> list[list[int]]:
        same = (
            point for points in curves.get(method, ()) for point in points if point["episodes"] == episodes
        )
        return [list(map(int, point["bare"])) for point in same if "bare" in point]

    def lead(first: list[list[int]], second: list[list[int]]) -> list[float] | str:
        return difference(first, second) if first and second and first != second else ""

    ends = [points[-1] for points in curves[name]]
    # A forge's replays are episodes too, so its seeds end at different counts.
    own, ours = [list(map(int, end["bare"])) for end in ends], wins("ours", ends[0]["episodes"])
    return {
        "method": name,
        "no_skills": [f"{share:.3f} at {count}" for count, share in mean_curve(curves[name]).items()],
        "by_seed": [success(end["bare"]) for end in ends],
        "gain": lead(wins("untrained", 0), own),
        "our_lead": lead(own, ours),
        "with_library": fmean(success(end["aided"]) for end in ends),
        "seconds": round(fmean(end["seconds"] for end in ends)),
    }
