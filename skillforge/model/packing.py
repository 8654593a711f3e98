"""Cutting a step's sequences into passes of bounded size, without repeating long shared prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skillforge.model.attention import shared_length
from skillforge.model.samples import Sample

# A pass has to read every weight, which costs about as much as computing this many tokens.
_SHORTEST_TRUNK = 24


@dataclass(frozen=True)
class Leaf:
    """Samples that are computed in one pass, from the end of the trunks above them."""

    samples: list[int]


@dataclass(frozen=True)
class Trunk:
    """A prefix that is computed once, and stays in memory while the pieces below it use it."""

    tokens: Sequence[int]
    pieces: list["Leaf | Trunk"]


def pack(samples: Sequence[Sample], budget: int, *, trunks: bool = True) -> list[Leaf | Trunk]:
    """A leaf holds at most `budget` unique tokens, unless one sequence alone is longer."""
    planner = _Planner(samples, budget, trunks)
    return planner.plan(0, len(planner.order), 0) if planner.order else []


def unique_tokens(samples: Sequence[Sample]) -> int:
    planner = _Planner(samples, 0, False)
    return planner.size(0, len(planner.order), 0) if planner.order else 0


class _Planner:
    """In sorted order, sequences with a common prefix are neighbours, so a subtree is a range."""

    def __init__(self, samples: Sequence[Sample], budget: int, trunks: bool) -> None:
        self.order = sorted((i for i, s in enumerate(samples) if s.choices), key=lambda i: samples[i].context)
        self._samples = [samples[index] for index in self.order]
        self._budget, self._trunks = budget, trunks
        contexts = [np.array(sample.context) for sample in self._samples]
        self._lengths = np.array([len(context) for context in contexts], dtype=int)
        with_previous = [shared_length(a, b) for a, b in zip(contexts, contexts[1:], strict=False)]
        self._shared = np.array([0, *with_previous][: len(contexts)], dtype=int)
        self._unique_through = np.cumsum(self._lengths - self._shared)

    def size(self, first: int, end: int, depth: int) -> int:
        return int(self._lengths[first] - depth + self._unique_through[end - 1] - self._unique_through[first])

    def plan(self, first: int, end: int, depth: int) -> list[Leaf | Trunk]:
        """Pieces for a range of sequences whose first `depth` tokens are already computed."""
        if self.size(first, end, depth) <= max(self._budget, self._lengths[first:end].max() - depth):
            return [Leaf(self.order[first:end])]
        fork = int(self._shared[first + 1 : end].min())
        # Leaves produce every logit, so a trunk stops before the first token that is scored.
        stop = min(fork, *(len(s.prompt) + s.choices[0] - 1 for s in self._samples[first:end]))
        if self._trunks and stop - depth >= _SHORTEST_TRUNK:
            return [Trunk(self._samples[first].context[depth:stop], self.plan(first, end, stop))]
        cuts = [first + 1 + int(cut) for cut in np.flatnonzero(self._shared[first + 1 : end] == fork)]
        pieces: list[Leaf | Trunk] = []
        for cut, next_cut in zip(cuts, [*cuts[1:], end], strict=True):
            if self.size(first, next_cut, depth) > self._budget:
                pieces += self.plan(first, cut, depth)
                first = cut
        return pieces + self.plan(first, end, depth)
