"""All that the forge remembers besides the library. Its size follows the skills, not the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from skillforge.core.types import Episode
from skillforge.forge.baseline import Baselines
from skillforge.forge.effects import Effect, EffectRecord
from skillforge.forge.transcripts import Transcript


@dataclass
class History:
    peak_fitness: float | None = None
    """The highest at any cycle, warm-up left out."""
    was_stable: bool = False
    held: bool = False
    may_return: bool = True


@dataclass
class Ledger:
    founders: int = 0
    """How many skills the library began with."""
    last_cycle: int = 0
    silent_cycles: int = 0
    histories: dict[str, History] = field(default_factory=dict)
    baselines: Baselines = field(default_factory=Baselines)
    effects: dict[str, EffectRecord] = field(default_factory=dict)
    duels: dict[str, EffectRecord] = field(default_factory=dict)
    """By child: its success less its parent's, in the groups where they were in opposite arms."""
    failures: dict[str, list[Transcript]] = field(default_factory=dict)
    """By skill: the latest failed episodes in which it was shown."""
    type_failures: dict[str, list[Transcript]] = field(default_factory=dict)

    def history(self, skill_id: str) -> History:
        return self.histories.setdefault(skill_id, History())

    def add_contrast(
        self, shown: Sequence[Episode], other: Sequence[Episode], parents: Mapping[str, str | None]
    ) -> None:
        """Credit the skills that only the first of a group's two arms saw."""
        ours, theirs = shown[0].skills, other[0].skills
        contrast = Effect.between([each.success for each in shown], [each.success for each in other])
        for skill in ours:
            if skill not in theirs:
                _add(self.effects, skill, contrast)
                if parents[skill] in theirs and parents[skill] not in ours:
                    _add(self.duels, skill, contrast)

    def close_period(self, step: int, half_life: float) -> None:
        kept = 0.5 ** (max(0, step - self.last_cycle) / half_life)
        self.last_cycle = step
        self.baselines.close_period()
        for record in (*self.effects.values(), *self.duels.values()):
            record.close_period(kept)

    def forget(self, skill_id: str) -> None:
        """A retired skill may return on fresh evidence only."""
        for table in (self.effects, self.duels, self.failures):
            table.pop(skill_id, None)


def keep_latest(table: dict[str, list[Transcript]], key: str, transcript: Transcript, limit: int) -> None:
    others = [kept for kept in table.get(key, ()) if kept != transcript]
    table[key] = [*others, transcript][-limit:]


def _add(table: dict[str, EffectRecord], skill_id: str, contrast: Effect) -> None:
    if skill_id not in table:
        table[skill_id] = EffectRecord()
    table[skill_id].current += contrast
