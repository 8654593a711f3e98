"""Exact match, as the published results score it."""

import re
import string
from collections.abc import Iterable

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, golds: Iterable[str]) -> bool:
    return normalise(answer) in map(normalise, golds)


def first_mentioned(golds: Iterable[str], passages: Iterable[str]) -> str | None:
    """The first gold answer that a passage holds as whole words."""
    texts = [f" {normalise(passage)} " for passage in passages]
    mentioned = (gold for gold in golds if any(f" {normalise(gold)} " in text for text in texts))
    return next((gold for gold in mentioned if normalise(gold)), None)
