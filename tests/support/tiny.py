"""Small random policies with the real architectures."""

import torch

from skillforge.bench.random_model import SHAPES, random_model
from skillforge.model.config import ModelConfig
from skillforge.model.loading import make_trainable
from skillforge.model.policy import Policy

VOCABULARY = SHAPES["tiny"][0]


def nudge(model, seed=1):
    """A new adapter is zero, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn(weight.shape, generator=generator)


def tiny_policy(architecture="qwen2", **settings):
    config = ModelConfig(**{"lora_rank": 4} | settings)
    model = make_trainable(random_model("tiny", architecture), config, 0)
    nudge(model)
    return Policy(model, config)
