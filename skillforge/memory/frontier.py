"""The frontier rules, as pure functions of each skill's scores on the same questions."""

from collections.abc import Mapping, Sequence

import numpy as np

Scores = Mapping[str, np.ndarray]
"""By the skill's name. A score that could not be taken is NaN, and covers nothing."""

ROUNDING = 1e-9


def best_scores(names: Sequence[str], scores: Scores) -> np.ndarray:
    """g: for each question, the best score of any of these skills."""
    return np.nan_to_num([scores[name] for name in names]).max(axis=0)


def coverage(names: Sequence[str], scores: Scores) -> float:
    return float(best_scores(names, scores).mean())


def utility(scores: np.ndarray) -> float:
    known = scores[~np.isnan(scores)]
    return round(float(known.mean()), 9) if len(known) else 0.0


def prune(names: Sequence[str], scores: Scores) -> list[str]:
    """Φ: from the least useful up, drop each skill whose loss lowers no question's best score.

    Of two skills with equal utility, the later in `names` is the first to go. One always stays.
    """
    kept = list(dict.fromkeys(names))
    target = best_scores(kept, scores)
    for name in sorted(kept, key=lambda name: -utility(scores[name]))[::-1]:
        others = [other for other in kept if other != name]
        if others and (best_scores(others, scores) >= target).all():
            kept = others
    return kept


def accepts(change: float, size_before: int, size_after: int, gain: float, slack: float) -> bool:
    """The deploy gate: a gain of γ, or a loss of at most ξ for a frontier that is no larger."""
    return change >= gain - ROUNDING or (change >= -slack - ROUNDING and size_after <= size_before)
