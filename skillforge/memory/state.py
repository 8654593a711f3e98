"""What a program hands from one primitive to the next."""

from dataclasses import dataclass
from datetime import date

import numpy as np

from skillforge.memory.atoms import Question
from skillforge.memory.dates import Window
from skillforge.memory.graph import Relation
from skillforge.memory.store import Memory, best


@dataclass
class State:
    """Each primitive adds to the atoms' scores. The evidence is the best `budget` of those it reached."""

    query: str
    today: date
    budget: int
    scores: np.ndarray
    reached: np.ndarray
    discarded: tuple[int, ...] = ()
    """Filtered out by a model. No later step brings these back."""
    window: Window | None = None
    """Set by a model, in place of the dates in the query."""
    relations: tuple[Relation, ...] = ()
    """Set by a model, in place of the types that a step prefers."""

    @classmethod
    def start(cls, question: Question, memory: Memory, budget: int) -> "State":
        today = question.asked.date() if question.asked else memory.latest_day
        scores = np.zeros(len(memory), dtype=np.float32)
        return cls(question.text, today, budget, scores, np.zeros(len(memory), dtype=bool))

    def add(self, gain: np.ndarray, reached: np.ndarray | bool | None = None) -> None:
        self.scores += gain
        self.reached |= gain > 0 if reached is None else reached
        if self.discarded:
            self.reached[list(self.discarded)] = False

    def support(self) -> np.ndarray:
        """What each atom has to pass on: its score, where that is above the average atom's."""
        return np.maximum(self.scores - self.scores.sum() / len(self.scores), 0) * self.reached

    def top(self, count: int) -> np.ndarray:
        return best(np.where(self.reached, self.scores, -np.inf), count)

    def discard(self, positions: list[int]) -> None:
        self.discarded += tuple(positions)
        self.reached[positions] = False
