"""Scores between 0 and 1 that need no model."""

import math
import string
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

import Stemmer

from skillforge.memory.atoms import Atom, Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_DROPPED = ("a", "an", "the", "and")


def evidence_recall(question: Question, atoms: Iterable[Atom]) -> float | None:
    """The share of the marked evidence among `atoms`. None where no evidence is marked."""
    if not question.evidence:
        return None
    found = {key for atom in atoms for key in (atom.id, atom.session)}
    return len(found.intersection(question.evidence)) / len(question.evidence)


def f1(question: Question, answer: str) -> float | None:
    """LoCoMo's token F1. A multi-hop answer is a list, and each gold item gets its best match."""
    if (gold := _gold(question)) is None:
        return None
    if question.category != "multi-hop":
        return _token_f1(answer, gold)
    return fmean(max(_token_f1(part, item) for part in answer.split(",")) for item in gold.split(","))


def bleu1(question: Question, answer: str) -> float | None:
    """Clipped unigram precision, times the penalty for an answer shorter than the gold one."""
    if (gold := _gold(question)) is None:
        return None
    given, wanted = _words(answer), _words(gold)
    if not given:
        return 0.0
    return _overlap(given, wanted) / len(given) * math.exp(min(0, 1 - len(wanted) / len(given)))


def mean(scores: Iterable[float | None]) -> float | None:
    """Of the scores that could be taken."""
    known = [score for score in scores if score is not None and not math.isnan(score)]
    return fmean(known) if known else None


def _gold(question: Question) -> str | None:
    if question.answer and question.category == "open-domain":
        return question.answer.partition(";")[0]
    return question.answer


def _words(text: str) -> list[str]:
    return [word for word in text.lower().translate(_NO_PUNCTUATION).split() if word not in _DROPPED]


def _overlap(given: list[str], wanted: list[str]) -> int:
    return (Counter(given) & Counter(wanted)).total()


def _token_f1(answer: str, gold: str) -> float:
    stemmer = Stemmer.Stemmer("porter", 0)
    given, wanted = stemmer.stemWords(_words(answer)), stemmer.stemWords(_words(gold))
    shared = _overlap(given, wanted)
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0
