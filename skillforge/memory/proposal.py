"""What a proposer of new skills is shown, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from skillforge.memory.atoms import Question
from skillforge.memory.skill import RetrievalSkill
from skillforge.memory.trie import Trie


@dataclass(frozen=True)
class Situation:
    """It holds training questions only."""

    step: int
    batch: Sequence[Question]
    routed: Sequence[RetrievalSkill]
    """The deployed skill that the router chose for each question of the batch."""
    window: Sequence[Question]
    """The recent questions, the batch included."""
    frontier: Sequence[RetrievalSkill]
    trie: Trie
    """Empty in the ablation without it."""


@dataclass(frozen=True)
class Proposal:
    candidates: Sequence[RetrievalSkill] = ()
    tried: Sequence[tuple[RetrievalSkill, float]] = ()
    """Every path that the proposer ran in order to choose, with its score."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For the event log."""


class Proposer(Protocol):
    @property
    def origin(self) -> Literal["search", "model"]: ...

    def propose(self, situation: Situation) -> Proposal: ...
