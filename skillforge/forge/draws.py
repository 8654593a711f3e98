"""Choosing a few rows among many, in time that is linear in the many."""

import math
from collections.abc import Sequence

import numpy as np

from skillforge.core.seeding import keyed_seed


def first_by(keys: Sequence[np.ndarray], count: int) -> list[int]:
    """The first `count` indices in the order of the keys, without sorting them all."""
    remaining = np.arange(len(keys[0]))
    ahead: list[int] = []
    for key in keys:
        if not 0 < count - len(ahead) < len(remaining):
            break
        values = key[remaining]
        cut = np.partition(values, count - len(ahead) - 1)[count - len(ahead) - 1]
        ahead += remaining[values < cut].tolist()
        remaining = remaining[values == cut]
    chosen = ahead + remaining[: count - len(ahead)].tolist()
    return sorted(chosen, key=lambda index: (*(key[index] for key in keys), index))


def draw(
    rng: np.random.Generator, places: np.ndarray, weights: np.ndarray, size: int, taken: list[int]
) -> list[int]:
    """Draw by weight, without replacement, what `taken` lacks to hold `size` places."""
    if len(taken) >= size or not len(places):
        return []
    arrivals = rng.standard_exponential(len(places)) / weights
    first = np.argpartition(arrivals, size)[:size] if len(places) > size else np.arange(len(places))
    drawn = places[first[arrivals[first].argsort()]].tolist()
    return [place for place in drawn if place not in taken][: size - len(taken)]


def deal(deck: np.ndarray, size: int, group: int, key: tuple[str | int, ...]) -> list[int]:
    """Successive groups get successive hands, and the deck is shuffled anew once it is used up."""
    if not len(deck) or not size:
        return []
    lap, hand = divmod(group, math.ceil(len(deck) / size))
    shuffled = np.random.default_rng(keyed_seed(*key, lap)).permutation(deck)
    return shuffled[hand * size : (hand + 1) * size].tolist()
