"""All that the forge remembers besides the library. Its size follows the skills, not the steps.

Episodes are compared within a stratum: one task type, between two cycles. Episodes that shared a task
and a prompt are one sample. Strata are pooled as in the Cochran-Mantel-Haenszel test.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, Field

from skillforge.core.types import Episode
from skillforge.forge.backlog import Backlog
from skillforge.forge.transcripts import Transcript
from skillforge.skills.skill import Skill

Arms = list[list[Episode]]
"""The episodes of one group, by the skills that they saw."""

CLEARLY_WORSE_Z = 1.645
SHIFT_Z = 3.0
SHIFT_CYCLES = 5
# Wider than the usual 2, since the episodes of a group share a task and are far from independent.
_BOUND_Z = 3.0


def success_of(arm: list[Episode]) -> float:
    return sum(episode.success for episode in arm) / len(arm)


def outcome(episode: Episode, lowest: float, highest: float) -> float:
    """1 for a success. A failure counts by where its score lies between the lowest and the highest."""
    return 1.0 if episode.success else (episode.score - lowest) / (highest - lowest)


def fitness_bounds(skill: Skill) -> tuple[float, float]:
    """Wilson's interval, which is all of 0 to 1 for an unused skill."""
    uses, wins, z = skill.uses, skill.successes, _BOUND_Z
    variance = wins * (uses - wins) / uses if uses else 0.0
    centre, margin = wins + z * z / 2, z * math.sqrt(variance + z * z / 4)
    return (centre - margin) / (uses + z * z), (centre + margin) / (uses + z * z)


@dataclass
class Samples:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def scatter(self) -> float:
        return max(0.0, self.squares - self.total * self.mean)


@dataclass
class Comparison:
    """One skill's record against its strata."""

    samples: int = 0
    expected: float = 0.0
    weight: float = 0.0
    excess: float = 0.0
    variance: float = 0.0

    @property
    def type_success(self) -> float | None:
        """The success of its task types, over the steps in which it was used."""
        return self.expected / self.samples if self.samples else None

    @property
    def difference(self) -> float | None:
        """Success with it less success without. None where it was never absent."""
        return self.excess / self.weight if self.weight else None

    @property
    def clearly_worse(self) -> bool:
        return self.variance > 1e-9 and self.excess < -CLEARLY_WORSE_Z * math.sqrt(self.variance)

    def add(self, shown: Samples, stratum: Samples) -> None:
        self.samples += shown.count
        self.expected += shown.count * stratum.mean
        if shown.count < stratum.count:
            weight = shown.count * (stratum.count - shown.count) / stratum.count
            self.weight += weight
            self.excess += shown.total - shown.count * stratum.mean
            self.variance += weight * stratum.scatter / (stratum.count - 1)


@dataclass
class Stratum:
    overall: Samples = field(default_factory=Samples)
    by_skill: dict[str, Samples] = field(default_factory=dict)


@dataclass
class Baselines:
    current: dict[str, Stratum] = field(default_factory=dict)
    previous: dict[str, Samples] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    shifted: dict[str, int] = field(default_factory=dict)
    """Task types whose success has fallen sharply, with the cycles for which that still counts."""

    def add(self, task_type: str, skills: Iterable[str], success: float) -> None:
        if task_type not in self.current:
            self.current[task_type] = Stratum()
        stratum = self.current[task_type]
        stratum.overall.add(success)
        for skill in skills:
            if skill not in stratum.by_skill:
                stratum.by_skill[skill] = Samples()
            stratum.by_skill[skill].add(success)

    def close_period(self) -> None:
        self.shifted = {task_type: left - 1 for task_type, left in self.shifted.items() if left > 1}
        for task_type, stratum in sorted(self.current.items()):
            for skill, shown in stratum.by_skill.items():
                self.comparisons.setdefault(skill, Comparison()).add(shown, stratum.overall)
            if task_type in self.previous and _fell(self.previous[task_type], stratum.overall):
                self.shifted[task_type] = SHIFT_CYCLES
            self.previous[task_type] = stratum.overall
        self.current = {}


def _fell(before: Samples, after: Samples) -> bool:
    # The added quarter, a coin's variance, keeps a few equal samples from looking certain.
    variance = (before.scatter + after.scatter + 0.25) / (before.count + after.count - 1)
    return before.mean - after.mean > SHIFT_Z * math.sqrt(variance * (1 / before.count + 1 / after.count))


@dataclass
class History:
    peak_fitness: float | None = None
    """The highest at any cycle, warm-up left out."""
    was_stable: bool = False
    held: bool = False
    may_return: bool = True


class Ledger(BaseModel, extra="allow"):
    """A rule adds its own evidence in a subclass. That of another rule is carried along, unread."""

    founders: int = 0
    """How many skills the library began with."""
    last_cycle: int = 0
    silent_cycles: int = 0
    histories: dict[str, History] = {}
    baselines: Baselines = Baselines()
    failures: dict[str, list[Transcript]] = {}
    """By skill: the latest failed episodes in which it was shown."""
    type_failures: dict[str, list[Transcript]] = {}
    """By task type: the failures that wait for a new skill."""
    backlog: Backlog = Field(default_factory=Backlog)
    reach: float | None = None
    """By text: how near a task must be to a skill's own tasks for the skill to bear on it."""

    def history(self, skill_id: str) -> History:
        return self.histories.setdefault(skill_id, History())

    def forget(self, skill_id: str) -> None:
        """It has retired, and may return on fresh evidence only."""
        self.failures.pop(skill_id, None)

    def start_afresh(self, skill_id: str, step: int) -> None:
        """It gets a second trial, and no third."""
        self.history(skill_id).may_return = False

    def published(self) -> Self:
        """Without any task's text, which evidence that it cannot read might hold."""
        own: dict[str, Any] = {name: getattr(self, name) for name in type(self).model_fields}
        own |= {"failures": {}, "type_failures": {}, "backlog": Backlog()}
        return self.model_construct(**own)


def keep_latest(table: dict[str, list[Transcript]], key: str, transcript: Transcript, limit: int) -> None:
    others = [kept for kept in table.get(key, ()) if kept != transcript]
    table[key] = [*others, transcript][-limit:]
