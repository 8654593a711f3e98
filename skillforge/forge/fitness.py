"""Fitness: the share of a skill's episodes that succeeded."""

import math

from skillforge.forge.config import ForgeConfig
from skillforge.skills.skill import Skill

# Wider than the usual 2, since the episodes of a group share a task and are far from independent.
_BOUND_Z = 3.0


def is_warm(skill: Skill, config: ForgeConfig) -> bool:
    return skill.uses >= config.warmup_uses


def fitness(skill: Skill, config: ForgeConfig) -> float:
    if config.shrinks:
        prior = config.warmup_uses
        return (skill.successes + prior * config.default_fitness) / (skill.uses + prior)
    return skill.successes / skill.uses if is_warm(skill, config) else config.default_fitness


def fitness_bounds(skill: Skill) -> tuple[float, float]:
    """Wilson's interval, which is all of 0 to 1 for an unused skill."""
    uses, wins, z = skill.uses, skill.successes, _BOUND_Z
    variance = wins * (uses - wins) / uses if uses else 0.0
    centre, margin = wins + z * z / 2, z * math.sqrt(variance + z * z / 4)
    return (centre - margin) / (uses + z * z), (centre + margin) / (uses + z * z)
