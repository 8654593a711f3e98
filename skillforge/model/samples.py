"""What a sampler is asked for, and the tokens that it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from skillforge.model.constraints import ActionTrie

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seed: int
    actions: ActionTrie | None = None


@dataclass(frozen=True)
class Sample:
    """One turn, exactly as it was sampled."""

    prompt: Tokens
    completion: Tokens
    allowed: tuple[Tokens, ...] = ()
    """For each completion token, the tokens that it was drawn from. Empty means the whole vocabulary."""
    logprobs: tuple[float, ...] = ()
    """The sampler's own, one for each completion token."""

    def options(self, position: int) -> Tokens:
        return self.allowed[position] if self.allowed else ()

    @cached_property
    def choices(self) -> list[int]:
        """Completion positions with more than one option. The others have probability 1 and no gradient."""
        return [position for position in range(len(self.completion)) if len(self.options(position)) != 1]

    @cached_property
    def context(self) -> Tokens:
        """All that the model must read to score every choice."""
        return self.prompt + self.completion[: self.choices[-1]]


class Sampler(Protocol):
    def sample(self, requests: list[Request], temperature: float) -> list[Sample]:
        """Temperature 0 is greedy."""
