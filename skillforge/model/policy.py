"""The model that is trained, together with the frozen weights that its KL is measured against."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from skillforge.model import sharding
from skillforge.model.config import ModelConfig
from skillforge.model.loading import load_model, make_trainable
from skillforge.model.network import Network
from skillforge.model.samples import Sample
from skillforge.model.scoring import Batch

CPU = torch.device("cpu")


class Policy:
    def __init__(self, model: Any, config: ModelConfig, device: torch.device = CPU, *, sharded: bool = False):
        on_cpu = device.type == "cpu"
        self.model = model.eval()
        self.sharded = sharded
        self.budget = config.batch_tokens or (512 if on_cpu else 16_384)
        self._recomputing: list[torch.nn.Module] = []
        if not on_cpu if config.activation_checkpointing is None else config.activation_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
            # That hook is for reentrant checkpoints, and would send gradients through frozen layers.
            model.disable_input_require_grads()
            self._recomputing = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.network = Network(
            model.to(device), share_prefixes=config.share_prefixes, dtype=_compute_type(config, device)
        )
        if sharded:
            sharding.shard(self.network, device)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.reference: dict[str, Tensor] = {}

    @classmethod
    def load(
        cls, config: ModelConfig, device: torch.device, *, seed: int | None, sharded: bool = False
    ) -> "Policy":
        """With no `seed` the model is only played, and gets no new adapter."""
        # Weights that are updated stay in fp32: a step of 1e-6 vanishes in bf16.
        updated = seed is not None and (sharded or not config.lora_rank)
        model = load_model(config.name, torch.float32 if updated else _compute_type(config, device))
        return cls(
            model if seed is None else make_trainable(model, config, seed), config, device, sharded=sharded
        )

    def batch(self, samples: Sequence[Sample], temperature: float) -> Batch:
        # FSDP needs each forward pass to be followed by its own backward pass, which a trunk's is not.
        return Batch(self.network, samples, temperature, self.budget, trunks=not self.sharded)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Turn on activation checkpointing. Dropout stays off, or sampling and scoring would disagree."""
        for layer in self._recomputing:
            layer.training = True
        try:
            yield
        finally:
            for layer in self._recomputing:
                layer.training = False

    def freeze_reference(self, saved: Mapping[str, Tensor] | None = None) -> None:
        self.reference = {
            name: sharding.placed_like(saved[name], weight) if saved else weight.detach().clone()
            for name, weight in self.weights.items()
        }

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Only trained weights can differ, so trading them needs no second model."""
        self._trade()
        try:
            yield
        finally:
            self._trade()

    @torch.no_grad()
    def _trade(self) -> None:
        for name, weight in self.weights.items():
            held = weight.detach().clone()
            weight.copy_(self.reference[name])
            self.reference[name] = held

    def save(self, folder: Path | None, tokenizer: Any) -> None:
        """Every process calls this, to gather the shards. The one that is given a folder writes."""
        adapter = isinstance(self.model, PeftModel)
        state = gather_state(
            self.weights if adapter else dict(self.model.named_parameters()), folder is not None
        )
        if folder is None:
            return
        if adapter:
            self.model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        else:
            buffers = {name for name, _ in self.model.named_buffers()}
            state |= {name: value for name, value in self.model.state_dict().items() if name in buffers}
            self.model.save_pretrained(folder, state_dict=state)
        tokenizer.save_pretrained(folder)


def gather_state(tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    gathered = ((name, sharding.whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if keep}


def _compute_type(config: ModelConfig, device: torch.device) -> torch.dtype:
    half = config.precision == "bf16" or (config.precision == "auto" and device.type == "cuda")
    return torch.bfloat16 if half else torch.float32
