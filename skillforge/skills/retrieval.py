"""Which skills bear on a task: those of its type, or those whose text is nearest to its own."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from skillforge.core.protocols import Embedder
from skillforge.core.types import Task
from skillforge.skills.skill import Skill

if TYPE_CHECKING:
    from skillforge.skills.search import BM25Index

GENERAL_RELEVANCE = 0.5
DENSE_WEIGHT = 0.5
_LEAST_RELEVANCE = 0.05


class TypeRetriever:
    """Skills are known by their place in the order of adding."""

    def __init__(self) -> None:
        self._skills: list[Skill] = []
        self._fitting: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self._skills)

    def begins(self, skills: Sequence[Skill]) -> bool:
        """Whether what it holds is, in text and scope, the beginning of these skills."""
        return len(self) <= len(skills) and all(
            held.scope == skill.scope and _searchable(held) == _searchable(skill)
            for held, skill in zip(self._skills, skills, strict=False)
        )

    def add(self, skills: Sequence[Skill]) -> None:
        self._skills += skills
        self._fitting = {}

    def candidates(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """The places of the skills whose scope fits, and the relevance of each, above 0 and up to 1."""
        if task.type not in self._fitting:
            places = [place for place, skill in enumerate(self._skills) if skill.fits(task.type)]
            relevance = [1.0 if self._skills[place].scope else GENERAL_RELEVANCE for place in places]
            self._fitting[task.type] = np.array(places, dtype=np.intp), np.array(relevance)
        return self._fitting[task.type]


class TextRetriever(TypeRetriever):
    """BM25, plus embeddings if there is an embedder. Scope still binds a task that has a type."""

    def __init__(self, embedder: Embedder | None = None) -> None:
        super().__init__()
        self._embedder = embedder
        self._index: BM25Index | None = None
        self._vectors: np.ndarray | None = None
        self._scores = lru_cache(maxsize=64)(self._score)

    def add(self, skills: Sequence[Skill]) -> None:
        super().add(skills)
        self._index = None
        self._scores.cache_clear()
        if self._embedder and skills:
            vectors = self._embedder.embed([_searchable(skill) for skill in skills])
            self._vectors = vectors if self._vectors is None else np.concatenate([self._vectors, vectors])

    def candidates(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        places = super().candidates(task)[0] if task.type else np.arange(len(self._skills))
        if not len(places):
            return places, np.zeros(0)
        scores = self._scores(task.text)[places].astype(float)
        share = (scores - scores.min()) / (np.ptp(scores) or 1.0)
        return places, _LEAST_RELEVANCE + (1 - _LEAST_RELEVANCE) * share

    def _score(self, text: str) -> np.ndarray:
        # Imported here, as retrieval by type has no use for the search libraries.
        from skillforge.skills.search import BM25Index, hybrid_scores

        if self._index is None:
            self._index = BM25Index([_searchable(skill) for skill in self._skills])
        lexical = self._index.scores(text)
        if self._embedder is None or self._vectors is None:
            return lexical
        dense = self._vectors @ self._embedder.embed([text], query=True)[0]
        return hybrid_scores(lexical, dense, DENSE_WEIGHT)


def _searchable(skill: Skill) -> str:
    return " ".join([skill.name, skill.principle, skill.when_to_apply, *skill.triggers, *skill.tags])
