"""One run of `skillforge bench forge`: a method on a task with a seed, scored on held-out tasks."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, get_args
from unittest.mock import patch

from benchmarks import forge_rivals
from benchmarks.forge import Api, ForgeBench, Forged
from benchmarks.forge_player import Player, Point, cache_replies
from benchmarks.reply_cache import cached_server
from skillforge import api
from skillforge.core.errors import InputError
from skillforge.core.files import read_json, read_text, write_json, write_text
from skillforge.core.seeding import keyed_rng
from skillforge.core.types import Task
from skillforge.forge.teaching import Probe, Teaching
from skillforge.model.embedders import cached_embedder
from skillforge.rollout.tasks import fixed_sample
from skillforge.run.config import RunConfig
from skillforge.run.forging import make_forge, seed_library
from skillforge.run.settings import find_config, read_config
from skillforge.skills.library import Library
from skillforge.skills.sources import load_library
from skillforge.training.budget import VERDICT_SHARE
from skillforge.training.trainer import Trainer

UNSEEDED = ("none", "true", "nearest_label")
SEED_SKILLS = {"banking_right": "right", "banking_polluted": "polluted", "banking_renamed": "right"}
NEW_NAMES = ("team_amber", "team_birch", "team_coral", "team_delta", "team_ember")
"""Nothing in them hints at the old names, so only feedback can teach them."""


def measure(bench: ForgeBench, method: str, seed: int, settings: list[str], name: str) -> dict[str, Any]:
    folder, replies = bench.out.absolute() / "runs" / bench.task / name, bench.out.absolute() / "replies"
    own = ["forge.append_only=true"] if method == "append_only" else []
    config = _config(bench, [*own, *settings, f"seed={seed}", f"output_dir={folder}", "wandb.mode=disabled"])
    with ExitStack() as stack:
        for role in ("api", "teacher"):
            if (chat := getattr(config, role)) and chat.base_url:
                address = stack.enter_context(cached_server(chat.base_url, replies))
                config = config.model_copy(update={role: chat.model_copy(update={"base_url": address})})
        if method in ("no_check", "no_replay"):
            stack.enter_context(_without_probes(solutions=method == "no_check"))
        points = _forged(config, folder, replies) if method in get_args(Forged) else []
        player = Player(config, replies, bench.teacher_tokens, stack)
        tasks = fixed_sample(player.tasks(bench.split), bench.rows)
        if method == "nearest_label":
            return _scored({1: Point(0, 0, ())}, {1: _nearest_label(player, tasks)})
        if method in ("none", "true"):
            skills = seed_library(config) if method == "none" else load_library(_data(bench) / "right.json")
            points = [Point(0, 0, skills)]
        points = points or getattr(forge_rivals, method)(player)
        chosen, last = dict[float, Point](), points[-1]
        for share in sorted(bench.curve) if last.episodes else ():
            limits = share * last.episodes, share * last.teacher_tokens
            early = [
                each for each in points if each.episodes <= limits[0] and each.teacher_tokens <= limits[1]
            ]
            chosen |= {share: early[-1]} if early else {}
        chosen[1] = last
        return _scored(chosen, {share: player.wins(tasks, point) for share, point in chosen.items()})


def _without_probes(*, solutions: bool) -> Any:
    """The forge plays none of the teacher's solutions, or else no draft. What is not played has no say."""

    def play(teaching: Teaching, probes: list[Probe]) -> Any:
        kept = [probe for probe in probes if probe.reply is None]
        return [*(yield from whole(teaching, kept)), *[None] * (len(probes) - len(kept))]

    def replay(teaching: Teaching, pairs: Sequence[Any]) -> Any:
        yield from ()
        return [None] * len(pairs)

    whole = Teaching._play
    return patch.object(Teaching, "_play", play) if solutions else patch.object(Teaching, "_replay", replay)


def _scored(points: dict[float, Point], wins: dict[float, list[bool]]) -> dict[str, Any]:
    curve = {
        str(share): {"episodes": point.episodes, "teacher_tokens": point.teacher_tokens}
        | {"skills": len(list(point.skills)), "success": fmean(wins[share])}
        for share, point in points.items()
    }
    return {"curve": curve, "wins": "".join(str(int(won)) for won in wins[1])}


def _data(bench: ForgeBench) -> Path:
    if not (bench.data and (bench.data / "rows").is_dir()):
        raise InputError(f"task={bench.task}: needs data, a folder with rows/ and right.json.")
    return bench.data.absolute()


def _config(bench: ForgeBench, settings: list[str]) -> RunConfig:
    if bench.task in get_args(Api):
        return read_config(Path(__file__).with_name("bfcl.yaml"), [f"env.api={bench.task}", *settings])
    data, recipe = _data(bench), find_config("formulas" if bench.task == "formulas" else "routing")
    seeds = [f"skills.path={data / SEED_SKILLS[bench.task]}.json"] if bench.task in SEED_SKILLS else []
    settings = [f"env.path={data / 'rows'}", *seeds, *settings]
    config = read_config(recipe, settings)
    if bench.task != "banking_renamed":
        return config
    episodes, grpo = (1 - VERDICT_SHARE) * (config.forge.budget or 0), config.grpo
    half = max(1, int(episodes / (grpo.tasks * grpo.group_size) / 2))
    rows = _renamed_rows(data / "rows", bench.out.absolute() / "renamed-rows")
    return read_config(recipe, [f"shift.step={half}", f"shift.env.path={rows}", *settings])


def _forged(config: RunConfig, folder: Path, replies: Path) -> list[Point]:
    """A point for each checkpoint. All but the last are from before the verdict."""
    kept = folder.with_name(f"{folder.name}-points")

    def prepare(trainer: Trainer) -> None:
        def checkpoint() -> None:
            save()
            progress = trainer.progress
            cost = [progress.episodes, sum(progress.tokens.get("teacher", {}).values())]
            write_json(kept / f"{progress.episodes:09}.json", [*cost, trainer.forge.state_dict()])

        cache_replies(trainer.collector, config, replies)
        save, trainer.checkpoint = trainer.checkpoint, checkpoint  # type: ignore[method-assign]

    result = api.run(config, resume=True, frozen=True, prepare=prepare)
    if result.interrupted:
        raise KeyboardInterrupt
    rows = [read_json(path) for path in sorted(kept.glob("*.json"))]
    rows.append([result.episodes, result.cost["teacher_tokens"], read_json(folder / "forge.json")])
    points = []
    for episodes, tokens, state in rows:
        forge = make_forge(config, Library())
        forge.load_state_dict(state)
        points.append(Point(episodes, tokens, forge.library.living(), state))
    return points


def _nearest_label(player: Player, tasks: Sequence[Task]) -> list[bool]:
    """The answer of the nearest training task, with no chat model."""
    known, embed = player.tasks("train"), cached_embedder().embed
    nearness = embed([t.text for t in tasks], query=True) @ embed([t.text for t in known], query=True).T
    pairs = zip(tasks, nearness.argmax(axis=1), strict=True)
    return [bool(task.answers) and task.answers == known[row].answers for task, row in pairs]


def _renamed_rows(source: Path, folder: Path) -> Path:
    files = {
        file.name: [json.loads(line) for line in read_text(file).splitlines() if line.strip()]
        for file in sorted(source.glob("*.jsonl"))
    }
    queues = sorted({row["answer"] for rows in files.values() for row in rows})
    names = dict(zip(keyed_rng("renaming").sample(queues, len(queues)), NEW_NAMES, strict=False))
    for name, rows in files.items():
        for row in rows:
            row["answer"] = names.get(row["answer"], row["answer"])
            row["choices"] = [names.get(choice, choice) for choice in row["choices"]]
        write_text(folder / name, "".join(json.dumps(row) + "\n" for row in rows))
    return folder
