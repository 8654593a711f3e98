"""Writing what happens in a run: once to its logs, and from there to wandb."""

import gzip
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, Self

from skillforge.core.files import check_version
from skillforge.core.types import Episode, Event
from skillforge.records.folder import (
    EVENTS,
    METRICS,
    OUTCOMES,
    SFT,
    SNAPSHOTS,
    TRANSCRIPTS,
    VERSION,
    RunFolder,
)
from skillforge.records.jsonl import LogFile, encode_row
from skillforge.records.rows import EventRow, Outcome, SkillRow
from skillforge.records.statistics import (
    FITNESS_EDGES,
    fitness_histogram,
    library_counts,
    mean,
    measured_fitness,
)
from skillforge.records.wandb_sink import Histogram, Table, WandbConfig, WandbSink
from skillforge.skills.skill import State

__all__ = ["RunLog", "WandbConfig"]

_EFFECTS = ("effect", "effect_low", "effect_high")
_EVENT_COLUMNS = ("stage", "step", "kind", "skill", "name", "reason", "summary", "fitness", *_EFFECTS)


class RunLog:
    """Opening cuts every log back to `position`, which came from `position()`. None is the start."""

    def __init__(
        self, folder: RunFolder, wandb: WandbConfig, position: Mapping[str, Any] | None = None
    ) -> None:
        folder.refuse_if_finished()
        if position:
            check_version(position.get("version"), VERSION, f"{folder.path}: the checkpoint's log position")
        sizes = position["sizes"] if position else {}
        with ExitStack() as opened:
            self._files = {
                name: opened.enter_context(closing(LogFile(folder.path / name, sizes.get(name, 0))))
                for name in (METRICS, EVENTS, SNAPSHOTS, OUTCOMES, TRANSCRIPTS, SFT)
            }
            self._events = folder.events()
            self._wandb = opened.enter_context(closing(WandbSink(wandb, folder.path, folder.read_config())))
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def metrics(self, stage: str, step: int, values: Mapping[str, float | None]) -> None:
        numbers = {key: _json_number(value) for key, value in values.items()}
        self._files[METRICS].write([{"stage": stage, "step": step} | numbers])
        self._wandb.log(step, numbers, axis="sft/step" if stage == "cold_start" else "step")

    def events(self, events: Iterable[Event]) -> None:
        rows = [asdict(event) for event in events]
        checked = [EventRow.model_validate(row) for row in rows]
        self._files[EVENTS].write(rows)
        self._events += checked

    def episodes(self, episodes: Iterable[Episode]) -> None:
        # One gzip member each: the file reads with zcat, and one episode reads without the rest.
        transcripts = self._files[TRANSCRIPTS]
        outcomes = []
        for episode in episodes:
            offset = transcripts.size
            transcripts.write_bytes(gzip.compress(encode_row(episode.to_dict()), compresslevel=6, mtime=0))
            outcomes.append(_outcome(episode, offset, transcripts.size - offset).model_dump())
        self._files[OUTCOMES].write(outcomes)

    def sft_episodes(self, episodes: Iterable[Episode]) -> None:
        self._files[SFT].write(episode.to_dict() for episode in episodes)

    def snapshot(self, stage: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        """Call it after `events`, so that its counts and its table of events include them."""
        skills = [SkillRow.model_validate(row) for row in rows]
        fitness = measured_fitness(skills)
        histogram = fitness_histogram(fitness)
        values: dict[str, Any] = {
            f"library/{name}": count for name, count in library_counts(skills, self._events).items()
        }
        values |= {"library/mean_fitness": mean(fitness), "library/fitness_histogram": histogram}
        for skill in skills:
            if skill.effect is not None and skill.state is not State.RETIRED:
                values |= {f"{name}/{skill.id}": getattr(skill, name) for name in _EFFECTS}
        self._files[SNAPSHOTS].write([{"stage": stage, "step": step, "skills": rows}])
        self._files[METRICS].write([{"stage": stage, "step": step} | values])

        skill_rows = [skill.model_dump(mode="json") | {"scope": ", ".join(skill.scope)} for skill in skills]
        event_rows = [vars(event) | vars(event.evidence) for event in self._events]
        values["library/fitness_histogram"] = Histogram(histogram, FITNESS_EDGES)
        self._wandb.log(step, values)
        # Apart, so that a table that fails to upload does not take the numbers with it.
        self._wandb.log(step, {"library/skills": Table(skill_rows, list(SkillRow.model_fields))})
        self._wandb.log(step, {"library/events": Table(event_rows, _EVENT_COLUMNS)})

    def position(self) -> dict[str, Any]:
        return {"version": VERSION, "sizes": {name: file.sync() for name, file in self._files.items()}}

    def close(self) -> None:
        self._opened.close()


def _json_number(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return value if type(value) is int else float(value)


def _outcome(episode: Episode, offset: int, size: int) -> Outcome:
    return Outcome(
        episode=episode.id,
        stage=episode.stage,
        step=episode.step,
        group=episode.group,
        arm=episode.arm,
        task=episode.task.id,
        task_type=episode.task.type,
        skills=episode.skills,
        withheld=episode.withheld,
        success=episode.success,
        score=episode.score,
        offset=offset,
        size=size,
    )
