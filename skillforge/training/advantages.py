"""GRPO advantages: how much better each turn's episode did than the others of its group."""

import math
from collections import defaultdict
from collections.abc import Sequence

from skillforge.core.types import Episode
from skillforge.training.config import GrpoConfig

EPSILON = 1e-4


def reward(episode: Episode, config: GrpoConfig) -> float:
    return config.reward_scale * (episode.score if config.reward == "score" else episode.success)


def advantages(episodes: Sequence[Episode], config: GrpoConfig) -> list[list[float]]:
    """One value for each turn of each episode."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, episode in enumerate(episodes):
        groups[episode.group].append(index)
    found: dict[int, list[float]] = {}
    for members in groups.values():
        found |= zip(members, _group_advantages([episodes[index] for index in members], config), strict=True)
    return [found[index] for index in range(len(episodes))]


def _group_advantages(group: list[Episode], config: GrpoConfig) -> list[list[float]]:
    values = [_values(episode, config) for episode in group]
    arms: dict[int, list[float]] = defaultdict(list)
    for episode, own in zip(group, values, strict=True):
        arms[episode.arm] += own
    # Each arm has its own mean, so that the policy is not rewarded for the luck of its prompt.
    means = {arm: math.fsum(pooled) / max(len(pooled), 1) for arm, pooled in arms.items()}
    centred = [[value - means[e.arm] for value in own] for e, own in zip(group, values, strict=True)]
    freedom = max(sum(map(len, values)) - len(arms), 1)
    deviation = math.sqrt(math.fsum(value**2 for own in centred for value in own) / freedom)
    scaled = [[value / (deviation + EPSILON) for value in own] for own in centred]
    if config.normalise_over == "turns":
        return scaled
    return [own * len(episode.turns) for episode, own in zip(group, scaled, strict=True)]


def _values(episode: Episode, config: GrpoConfig) -> list[float]:
    """What the episode adds to its group's mean and deviation."""
    by_turn = [reward(episode, config) - config.invalid_penalty * (not turn.valid) for turn in episode.turns]
    if config.normalise_over == "turns" or not by_turn:
        return by_turn
    invalid_share = sum(not turn.valid for turn in episode.turns) / len(by_turn)
    return [reward(episode, config) - config.invalid_penalty * invalid_share]
