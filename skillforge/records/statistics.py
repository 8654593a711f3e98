"""Counts and obsolescence figures, derived from snapshots and events."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from skillforge.records.rows import EventRow, SkillRow
from skillforge.skills.skill import State

FITNESS_EDGES = [tenth / 10 for tenth in range(11)]


def library_counts(skills: Sequence[SkillRow], events: Iterable[EventRow]) -> dict[str, int]:
    """`created` counts every skill there has been, as the paper does: seeds and the retired too."""
    states = Counter(skill.state for skill in skills)
    kinds = Counter(event.kind for event in events)
    return {state.value: states[state] for state in State} | {
        "created": len(skills),
        "mutated": kinds["mutated"],
        "added": kinds["added"],
    }


def measured_fitness(skills: Iterable[SkillRow]) -> list[float]:
    """Of the living skills past warm-up. The others have only the default, which measures nothing."""
    return [skill.fitness for skill in skills if skill.warm and skill.state is not State.RETIRED]


def fitness_histogram(fitness: Iterable[float]) -> list[int]:
    bins = Counter(bisect_right(FITNESS_EDGES[1:-1], value) for value in fitness)
    return [bins[place] for place in range(len(FITNESS_EDGES) - 1)]


def obsolescence(events: Iterable[EventRow]) -> dict[str, float | None]:
    """Over the retirements during RL. A skill retired before it has had no time to go stale."""
    retirements = [event for event in events if event.kind == "retired"]
    during = [event.evidence for event in retirements if event.stage == "rl"]
    return {
        "pre_retired": len(retirements) - len(during),
        "retired_in_rl": len(during),
        "delayed_obsolescence": sum(evidence.delayed_obsolescence for evidence in during),
        "once_stable_share": mean(evidence.was_stable for evidence in during),
        "mean_peak_fitness": mean(evidence.peak_fitness for evidence in during),
        "mean_drop": mean(evidence.drop for evidence in during),
    }


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
