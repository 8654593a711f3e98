"""A run, read once and arranged for the report."""

import base64
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skillforge.core.config import validate
from skillforge.records.folder import SUMMARY, Run, open_runs
from skillforge.records.rows import EventRow, Outcome, SkillRow, Summary

MAX_TURNS = 60
MAX_CHARACTERS = 1200


@dataclass
class _Exposure:
    """Counts are [episodes, successes]. The samples are keyed by success."""

    shown: list[int] = field(default_factory=lambda: [0, 0])
    withheld: list[int] = field(default_factory=lambda: [0, 0])
    first: dict[bool, Outcome] = field(default_factory=dict)
    last: dict[bool, Outcome] = field(default_factory=dict)

    def samples(self) -> list[Outcome]:
        return sorted({*self.first.values(), *self.last.values()}, key=lambda outcome: outcome.offset)


class History:
    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.name = name
        self.setup = run.setup()
        self.summary = validate(Summary, run.read_summary(), str(run.path / SUMMARY))
        self.metrics = run.metrics()
        self.snapshots = run.snapshots()
        self.events = run.events()
        self.skills = self.snapshots[-1].skills if self.snapshots else []
        self.step = max((row["step"] for row in self.metrics if row["stage"] == "rl"), default=0)
        self.tracks: dict[str, list[tuple[int, SkillRow]]] = defaultdict(list)
        for snapshot in self.snapshots:
            for skill in snapshot.skills:
                track = self.tracks[skill.id]
                # A retired skill's line ends where it was last used.
                last = track[-1][1] if track else None
                if not (last and last.state == skill.state == "retired" and last.uses == skill.uses):
                    track.append((snapshot.step, skill))

    def series(self, key: str) -> dict[int, float]:
        """A metric by step. Where a step has two values, the later one stands."""
        return {row["step"]: row[key] for row in self.metrics if isinstance(row.get(key), float)}

    def keys(self, prefix: str) -> list[str]:
        return sorted({key for row in self.metrics for key in row if key.startswith(prefix)})

    def browser_data(self) -> dict[str, Any]:
        """What the page's script needs for the table of skills and their details."""
        exposures = self._exposures()
        events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for event in self.events:
            events[event.skill].append(_event(event))
        skills = []
        for skill in self.skills:
            exposure = exposures[skill.id]
            track = [
                [step, row.fitness if row.warm else None, row.effect, row.effect_low, row.effect_high]
                for step, row in self.tracks[skill.id]
            ]
            details = {
                "track": track,
                "events": events[skill.id],
                "episodes": [o.offset for o in exposure.samples()],
            }
            skills.append(vars(skill) | details | {"shown": exposure.shown, "withheld": exposure.withheld})
        sampled = {
            outcome.offset: outcome for exposure in exposures.values() for outcome in exposure.samples()
        }
        return {
            "thresholds": [self.setup.retire_below, self.setup.stable_from],
            "steps": max([self.step, *(snapshot.step for snapshot in self.snapshots)]),
            "skills": skills,
            "episodes": {offset: self._transcript(outcome) for offset, outcome in sampled.items()},
        }

    def _exposures(self) -> dict[str, _Exposure]:
        exposures: dict[str, _Exposure] = defaultdict(_Exposure)
        for outcome in self.run.outcomes():
            if outcome.stage == "eval":
                continue
            for skill in outcome.skills:
                exposure = exposures[skill]
                exposure.shown[0] += 1
                exposure.shown[1] += outcome.success
                exposure.first.setdefault(outcome.success, outcome)
                exposure.last[outcome.success] = outcome
            for skill in outcome.withheld:
                exposures[skill].withheld[0] += 1
                exposures[skill].withheld[1] += outcome.success
        return exposures

    def _transcript(self, outcome: Outcome) -> dict[str, Any]:
        episode = self.run.episode(outcome)
        turns = [[_clip(t.observation), _clip(t.reply or t.action)] for t in episode.turns[:MAX_TURNS]]
        return {
            "stage": episode.stage,
            "step": episode.step,
            "success": episode.success,
            "task": _clip(episode.task.text),
            "skills": episode.skills,
            # Turns are most of the page's size, and few are ever read. The script unpacks those.
            "turns": base64.b64encode(zlib.compress(json.dumps(turns).encode())).decode(),
            "omitted": len(episode.turns) - len(turns),
            "end": _clip(episode.final_observation),
        }


def read_histories(paths: Iterable[Path]) -> list[History]:
    """Runs are named by as much of their paths as tells them apart."""
    runs = open_runs(paths)
    places = [run.path.resolve() for run in runs]
    root = os.path.commonpath([place.parent for place in places])
    return [History(run, place.relative_to(root).as_posix()) for run, place in zip(runs, places, strict=True)]


def _event(event: EventRow) -> dict[str, Any]:
    wanted = {"summary", "failure_category", "labelled_by", "delayed_obsolescence"}
    return event.model_dump(exclude={"evidence", "skill"}) | event.evidence.model_dump(include=wanted)


def _clip(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]} […]"
