"""Typed edges between atoms."""

from array import array
from collections.abc import Collection, Iterator
from typing import Literal, get_args

import numpy as np
from scipy import sparse

Structural = Literal["next", "previous", "reply"]
"""These follow from the order of the turns. A reply is the turn after one that asks something."""
Semantic = Literal["cause", "reason", "result", "detail", "update"]
"""These need a model. The target is the cause, reason, ... of the source."""
Relation = Literal[Structural, Semantic]
RELATIONS: tuple[Relation, ...] = get_args(Relation)

UNPREFERRED_WEIGHT = 0.5


class RelationGraph:
    def __init__(self) -> None:
        self._edges = {kind: (array("i"), array("i")) for kind in RELATIONS}
        self._matrices: dict[tuple[frozenset[Relation], int], sparse.csr_array] = {}

    def link(self, source: int, kind: Relation, target: int) -> None:
        self._edges[kind][0].append(source)
        self._edges[kind][1].append(target)
        self._matrices.clear()

    def __iter__(self) -> Iterator[tuple[int, Relation, int]]:
        for kind, (sources, targets) in self._edges.items():
            yield from ((source, kind, target) for source, target in zip(sources, targets, strict=True))

    def spread(self, scores: np.ndarray, prefer: Collection[Relation]) -> np.ndarray:
        """What each atom receives when every atom passes its score along its edges."""
        key = (frozenset(prefer), len(scores))
        if key not in self._matrices:
            weights, sources, targets = [], [], []
            for kind, (starts, ends) in self._edges.items():
                weight = UNPREFERRED_WEIGHT if prefer and kind not in prefer else 1
                weights.append(np.full(len(starts), weight, dtype=np.float32))
                sources.append(np.array(starts))
                targets.append(np.array(ends))
            places = (np.concatenate(targets), np.concatenate(sources))
            self._matrices[key] = sparse.csr_array((np.concatenate(weights), places), shape=key[1:] * 2)
        return self._matrices[key] @ scores
