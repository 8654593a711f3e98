"""The experience trie: every path that was tried, and what became of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from skillforge.memory.skill import RetrievalSkill

Fate = Literal["screened_out", "lost_on_batch", "lost_on_validation", "held_back", "deployed", "superseded"]
"""`held_back` is on the capability frontier alone. `superseded` was on a frontier, and has left both."""


class Experience(BaseModel):
    """Its rollouts are in the cache, under the skill's content hash."""

    skill: RetrievalSkill
    origin: Literal["seed", "search", "model"]
    step: int
    fate: Fate = "screened_out"
    train: float | None = None
    validation: float | None = None


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    experience: Experience | None = None


class Trie:
    def __init__(self, experiences: Iterable[Experience] = ()) -> None:
        self._root = _Node()
        self._in_order: list[Experience] = []
        for experience in experiences:
            self.add(experience)

    def __iter__(self) -> Iterator[Experience]:
        return iter(self._in_order)

    def __len__(self) -> int:
        return len(self._in_order)

    def get(self, path: Sequence[str]) -> Experience | None:
        """None for a path that is only the start of tried ones."""
        node = self._find(path)
        return node.experience if node else None

    def add(self, experience: Experience) -> Experience:
        """Returns the path's record, which is the earlier one if it was tried before."""
        node = self._root
        for step in experience.skill.path:
            node = node.children.setdefault(step, _Node())
        if node.experience is None:
            node.experience = experience
            self._in_order.append(experience)
        return node.experience

    def continuations(self, path: Sequence[str]) -> list[Experience]:
        """The tried paths that start with `path` and go further, shortest first."""
        start = self._find(path)
        nodes = list(start.children.values()) if start else []
        for node in nodes:
            nodes += node.children.values()
        return [node.experience for node in nodes if node.experience]

    def _find(self, path: Sequence[str]) -> _Node | None:
        node = self._root
        for step in path:
            if step not in node.children:
                return None
            node = node.children[step]
        return node
