"""A prefix tree that gives each distinct (prefix, token) one slot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

ROOT = -1


@dataclass(frozen=True)
class Branch:
    """One sequence in a tree. Its last `len(tokens)` slots are the ones that it has to compute."""

    slots: np.ndarray
    tokens: Sequence[int]

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.tokens)


class PrefixTree:
    def __init__(self, reserved: int = 0) -> None:
        self._slots: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._reserved = reserved
        self.capacity = reserved

    def insert(self, tokens: Sequence[int], after: np.ndarray | None = None) -> Branch:
        """Add `tokens` below the path `after`, which is the reserved slots by default."""
        after = np.arange(self._reserved) if after is None else after
        top = int(after[-1]) if len(after) else ROOT
        slots = self._known(tokens, top)
        fresh = tokens[len(slots) :]
        for token in fresh:
            slot = self._free.pop() if self._free else self._grow()
            self._slots[slots[-1] if slots else top, token] = slot
            slots.append(slot)
        return Branch(np.concatenate([after, np.array(slots, dtype=np.int64)]), fresh)

    def keep_only(self, sequences: Iterable[Sequence[int]]) -> None:
        """Free every slot that is no prefix of one of `sequences`."""
        kept = {slot for tokens in sequences for slot in self._known(tokens, ROOT)}
        self._slots = {edge: slot for edge, slot in self._slots.items() if slot in kept}
        self._free = [slot for slot in reversed(range(self.capacity)) if slot not in kept]

    def _known(self, tokens: Sequence[int], parent: int) -> list[int]:
        slots = []
        for token in tokens:
            slot = self._slots.get((parent, token))
            if slot is None:
                break
            slots.append(parent := slot)
        return slots

    def _grow(self) -> int:
        self.capacity += 1
        return self.capacity - 1
