"""The GRPO objective for each token: TRL's `dapo` loss, before it is divided by the step's tokens."""

import torch
from torch import Tensor


def clipped_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate, which is never negative."""
    gap = reference - logprobs
    return gap.expm1() - gap
