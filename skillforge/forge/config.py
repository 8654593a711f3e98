"""The `forge` section of a config. docs/forge.md maps its keys to the paper's symbols."""

from string import Template
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from skillforge.core.config import Section
from skillforge.forge.prompts import ADDITION, ADDITION_FIELDS, FAILURE_CATEGORIES, MUTATION, MUTATION_FIELDS

Share = Annotated[float, Field(ge=0, le=1)]

PAPER_SETTINGS = {"credit": "paper", "guard": False, "gate": False, "shrinkage": False, "append_only": False}
"""Turns off all that this project adds to the method. Every threshold's default is the paper's."""


class ForgeConfig(Section):
    enabled: bool = True
    """Off, there is no pre-retirement and no cycle. Skills are still shown and counted."""
    pre_retirement: bool = True
    cycles: bool = True
    retirement: bool = True
    """Off, cycles retire nothing, and the cap is lifted."""
    mutation: bool = True
    append_only: bool = False
    """The teacher adds skills from failures, and nothing is retired or rewritten."""
    guard: bool = True
    """While the policy is weak, retire only the skills that do clearly worse than their absence."""
    credit: Literal["paper", "lift"] = "paper"
    gate: bool | None = None
    """Refuse children that are too long, near copies, or carry an answer. Unset, on under lift."""
    shrinkage: bool | None = None
    """Shrink fitness towards its default, and evict by confidence bound. Unset, on under lift."""

    every: PositiveInt = 10
    warmup_uses: PositiveInt = 5
    default_fitness: Share = 0.5
    pre_retire_below: Share = 0.3
    pre_retire_uses: PositiveInt = 3
    promote_uses: PositiveInt = 10
    demote_below: Share = 0.5
    retire_below: Share = 0.4
    retire_seed_uses: PositiveInt = 50
    retire_child_uses: PositiveInt = 20
    max_retirements: NonNegativeInt = 3
    stable_from: Share = 0.7
    stable_uses: PositiveInt = 30
    mutate_from: Share = 0.4
    mutate_up_to: Share = 0.7
    mutate_uses: PositiveInt = 10
    max_mutations: NonNegativeInt = 5
    max_skills: PositiveInt = 100

    half_life: PositiveFloat = 50
    """Under lift, the steps after which evidence counts half."""
    revival_share: Share = 0.04
    """Under lift, the share of groups that try a retired skill in one arm."""

    failures_shown: NonNegativeInt = 3
    failure_chars: int = Field(default=1500, ge=100)
    max_child_chars: int = Field(default=900, ge=50)
    mutation_prompt: str = MUTATION
    addition_prompt: str = ADDITION
    failure_categories: tuple[Annotated[str, Field(min_length=1)], ...] = FAILURE_CATEGORIES

    @field_validator("mutation_prompt", "addition_prompt")
    @classmethod
    def _check_template(cls, text: str, info: ValidationInfo) -> str:
        template = Template(text)
        fields = MUTATION_FIELDS if info.field_name == "mutation_prompt" else ADDITION_FIELDS
        if not template.is_valid():
            raise ValueError("has a $ that starts no field. Write $$ for a dollar sign.")
        if strangers := [name for name in template.get_identifiers() if name not in fields]:
            raise ValueError(f"${strangers[0]} is not one of the fields ${', $'.join(fields)}.")
        return text

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if not self.retire_below < self.demote_below < self.stable_from:
            raise ValueError(
                f"retire_below ({self.retire_below}) < demote_below ({self.demote_below}) < stable_from "
                f"({self.stable_from}) must hold, or a skill could swing between states at every cycle."
            )
        if self.mutate_from > self.mutate_up_to:
            raise ValueError(
                f"mutate_from ({self.mutate_from}) is above mutate_up_to ({self.mutate_up_to}), so no skill "
                "could be a parent. To turn mutation off, set forge.mutation=false."
            )
        return self

    @property
    def lift(self) -> bool:
        return self.credit == "lift"

    @property
    def gates(self) -> bool:
        return self.lift if self.gate is None else self.gate

    @property
    def shrinks(self) -> bool:
        return self.lift if self.shrinkage is None else self.shrinkage

    @property
    def pre_retires(self) -> bool:
        return self.enabled and self.pre_retirement and not self.append_only

    @property
    def runs_cycles(self) -> bool:
        return self.enabled and self.cycles

    @property
    def retires(self) -> bool:
        return self.retirement and not self.append_only
