"""The policy losses, and `Objective`, which weighs each token and adds the KL term and distillation.

Tensors are [turn, token], padded where `mask` is 0, but `advantages` is [turn, 1]. The ratio r is a token's
probability now over what it was before this step's updates, and `clip` is its least and its most.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skillforge.core.errors import InputError
from skillforge.model.devices import on_device, take_rows
from skillforge.model.samples import Sample
from skillforge.model.scoring import Batch
from skillforge.run.config import GrpoConfig
from skillforge.training.advantages import users_function

Scored = tuple[Sample, float]
"""A turn and its advantage or, in distillation, its weight."""
Clip = tuple[float, float]
PolicyLoss = Callable[[Tensor, Tensor, Tensor, Tensor, Clip], Tensor]


LOSSES: dict[str, PolicyLoss] = {}


def built_in(loss: PolicyLoss) -> PolicyLoss:
    """Lets `grpo.loss` name the function. It gives each token's loss, and that is all a new loss needs."""
    LOSSES[loss.__name__] = loss
    return loss


@built_in
def dapo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Tensor:
    """-min(r A, clip(r) A)"""
    return _clipped((logprobs - old_logprobs).exp(), advantages, clip)


@built_in
def gspo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Tensor:
    """-min(s A, clip(s) A), where s is the geometric mean of r over the turn."""
    mean = ((logprobs - old_logprobs) * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
    return _clipped(mean.exp(), advantages, clip).expand_as(logprobs)


@built_in
def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Tensor:
    """-min(r, most) A log p, with no gradient through r. So a clipped token still teaches."""
    return -(logprobs - old_logprobs).exp().clamp(max=clip[1]).detach() * advantages * logprobs


def find_loss(config: GrpoConfig) -> PolicyLoss:
    return LOSSES.get(config.loss) or users_function(config.loss, "grpo.loss", LOSSES)


def token_weights(loss: str, mask: Tensor, tokens: float, turns: float) -> Tensor:
    """What each token's loss counts for, in an update of so many tokens and turns in all.

    GSPO averages over turns, and the others over tokens.
    """
    return mask / (mask.sum(-1, keepdim=True) * turns if loss == "gspo" else tokens)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate, which is never negative: q/p - 1 - log(q/p), for the reference's probability q."""
    gap = reference - logprobs
    return gap.expm1() - gap


def distillation(logprobs: Tensor, weights: Tensor, tokens: float) -> Tensor:
    """-Σ c log p / N, over tokens that won, and are scored with no skills. c is each one's weight."""
    return -(weights * logprobs).sum() / tokens


def _clipped(ratio: Tensor, advantages: Tensor, clip: Clip) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(*clip) * advantages)


class Sums:
    """Totals that stay on the device until they are read."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = defaultdict(float)

    def add(self, **values: Tensor | float) -> None:
        for key, value in values.items():
            self._totals[key] += (
                value.detach().sum(dtype=torch.float64) if isinstance(value, Tensor) else value
            )

    def __getitem__(self, key: str) -> float:
        return float(self._totals[key])


@dataclass
class Objective:
    """weight · (correction · policy loss + β · KL), summed over tokens, plus distillation."""

    config: GrpoConfig
    policy_loss: PolicyLoss
    turns: Sequence[Scored]
    batch: Batch
    size: tuple[float, float]
    """The update's tokens and turns, on all processes."""
    max_correction: float | None
    """Set where other weights, or another engine, did the sampling."""
    sums: Sums
    device: torch.device
    weights: Sequence[float]
    """Of each turn. One that was drawn among ties stands for the others."""
    taught: Sequence[Scored]
    with_taught: Batch
    """`turns` and then `taught`, so that the instructions and tools which they share take one pass."""
    reference: Tensor | None = None
    old: Tensor | None = None
    """The log-probabilities before this step's first update, where this is a later one."""

    def __call__(self, indices: list[int], logprobs: Tensor, entropies: Tensor) -> Tensor:
        """The loss of some samples of `with_taught`."""
        count = len(self.turns)
        played = [index for index in indices if index < count]
        if len(played) == len(indices):
            return self._of_played(played, logprobs, entropies)
        scored = (self.turns[index] if index < count else self.taught[index - count] for index in indices)
        samples, values = zip(*scored, strict=True)
        lengths = [len(sample.choices) for sample in samples]
        is_taught = np.repeat(np.array(indices) >= count, lengths)
        loss = distillation(logprobs, self._floats(np.repeat(values, lengths) * is_taught), self.size[0])
        self.sums.add(loss=loss, distil=loss)
        if not played:
            return loss
        rows = np.flatnonzero(~is_taught)
        return loss + self._of_played(played, take_rows(logprobs, rows), take_rows(entropies, rows))

    def _of_played(self, indices: list[int], logprobs: Tensor, entropies: Tensor) -> Tensor:
        config, sums, places = self.config, self.sums, self.batch.places(indices)
        samples, clip = [self.turns[index][0] for index in indices], config.ratio_range
        old = logprobs.detach() if self.old is None else self.old[places]
        sampled = self._floats(
            [s.logprobs[c] if s.logprobs else math.nan for s in samples for c in s.choices]
        )
        gap, ratio = (old - sampled).nan_to_num(0.0), (logprobs - old).exp()
        # The correction averages 1 for any two distributions, so it is the gap that shows stale weights.
        sums.add(sampler_ratio=gap.exp(), sampler_gap=gap.abs(), entropy=entropies, choices=len(places))
        sums.add(clipped=(ratio < clip[0]) | (ratio > clip[1]))

        # A forced token has probability 1 under every policy, so it is laid out with a log-probability of 0.
        lengths = np.array([len(sample.completion) for sample in samples])
        mask = self._floats(np.arange(lengths.max()) < lengths[:, None])
        cells = [
            row * mask.shape[1] + choice for row, sample in enumerate(samples) for choice in sample.choices
        ]
        where = on_device(cells, self.device)

        def laid_out(values: Tensor) -> Tensor:
            return mask.new_zeros(mask.numel()).index_copy(0, where, values).view_as(mask)

        advantages = self._floats([[self.turns[index][1]] for index in indices])
        by_token = self.policy_loss(laid_out(logprobs), laid_out(old), advantages, mask, clip)
        if getattr(by_token, "shape", None) != mask.shape:
            raise InputError(
                f"grpo.loss={config.loss} must give a tensor with the shape of its first argument."
            )
        if self.max_correction:
            by_token = by_token * laid_out(gap).exp().clamp(max=self.max_correction)
            sums.add(sampler_capped=gap.exp() > self.max_correction)
        if self.reference is not None:
            kl = kl_divergence(logprobs, self.reference[places])
            by_token = by_token + config.kl * laid_out(kl)
            sums.add(kl=kl)
        by_token = by_token * self._floats([[self.weights[index]] for index in indices])
        loss = (by_token * token_weights(config.loss, mask, *self.size)).sum()
        sums.add(loss=loss)
        return loss

    def add_forced_turns(self) -> None:
        """A turn with no choice in it needs no pass. It adds to the loss's value, and not to its gradient."""
        if forced := [
            i for i, (sample, _) in enumerate(self.turns) if sample.completion and not sample.choices
        ]:
            self._of_played(forced, self._floats([]), self._floats([]))

    def _floats(self, values: Any) -> Tensor:
        return on_device(values, self.device, torch.float32)
