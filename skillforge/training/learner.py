"""Gradient steps: cross-entropy for the cold start, and GRPO."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from skillforge.model.packing import unique_tokens
from skillforge.model.policy import Policy, gather_state
from skillforge.model.samples import Sample
from skillforge.model.scoring import Batch, Loss
from skillforge.model.sharding import placed_like, whole
from skillforge.training.cluster import Cluster
from skillforge.training.config import GrpoConfig
from skillforge.training.loss import clipped_loss, kl_divergence
from skillforge.training.stopwatch import Stopwatch

Scored = tuple[Sample, float]
"""A turn and its advantage."""

_FILLER = Sample((0,), (0,))


class Learner:
    """Every process calls its methods with its own samples, and all take the same step."""

    def __init__(
        self, policy: Policy, cluster: Cluster, config: GrpoConfig, max_correction: float | None = None
    ):
        """With `max_correction`, samples come from another engine and are weighted for the difference."""
        self.policy, self._cluster, self._config = policy, cluster, config
        self._max_correction = max_correction
        self.optimiser = torch.optim.AdamW(policy.weights.values(), weight_decay=0.0)

    def imitate(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        choices = self._cluster.total({"choices": sum(len(sample.choices) for sample in samples)})["choices"]
        sums: Counter[str] = Counter()

        def loss(_: Tensor, logprobs: Tensor, __: Tensor) -> Tensor:
            value = -logprobs.sum() / choices
            _add(sums, loss=value)
            return value

        self._backward(self.policy.batch(samples, 1.0), loss)
        total = self._cluster.total({"loss": sums["loss"]})["loss"]
        return {"sft/loss": total, "sft/grad_norm": self._step(learning_rate, total)}

    def reinforce(
        self, parts: Sequence[Sequence[Scored]], learning_rate: float, clock: Stopwatch
    ) -> dict[str, float]:
        """One optimiser step for each part. A `grad_norm` that is not finite means that one was skipped."""
        config, policy = self._config, self.policy
        tokens = [self._cluster.total({"n": sum(len(s.completion) for s, _ in part)})["n"] for part in parts]
        # Without a KL term, and only then, a turn with no advantage has no gradient.
        parts = [[scored for scored in part if config.kl or scored[1]] for part in parts]
        batches = [policy.batch([sample for sample, _ in part], config.temperature) for part in parts]
        references: list[Tensor | None] = [None] * len(parts)
        if config.kl:
            with clock.phase("reference"), policy.as_reference():
                references = [self._logprobs(batch) for batch in batches]
        sums: Counter[str] = Counter()
        norms = []
        with clock.phase("update"):
            olds = [None, *(self._logprobs(batch) for batch in batches[1:])]
            for part, batch, old, reference, count in zip(
                parts, batches, olds, references, tokens, strict=True
            ):
                before = sums["loss"]
                self._backward(batch, self._grpo_loss(part, old, reference, count, sums))
                loss = self._cluster.total({"loss": sums["loss"] - before})["loss"]
                norms.append(self._step(learning_rate, loss))
        samples = [sample for part in parts for sample, _ in part]
        _add(
            sums, total=sum(len(s.prompt) + len(s.completion) for s in samples), unique=unique_tokens(samples)
        )
        means = ("kl", "entropy", "clipped", "sampler_ratio", "sampler_gap", "sampler_capped")
        totals = self._cluster.total(
            {key: sums[key] for key in (*means, "loss", "choices", "total", "unique")}
        )
        # With no token scored, an entropy of 0 would look like a collapse.
        known = [key for key in means if totals["choices"] or key != "entropy"]
        return {key: totals[key] / max(totals["choices"], 1) for key in known} | {
            "loss": totals["loss"] / len(parts),
            "grad_norm": sum(norms) / len(parts),
            "tokens/total": totals["total"],
            "tokens/unique": totals["unique"],
            "tokens/action": sum(tokens),
        }

    def _grpo_loss(
        self,
        part: Sequence[Scored],
        old: Tensor | None,
        reference: Tensor | None,
        tokens: float,
        sums: Counter[str],
    ) -> Loss:
        config, cap = self._config, self._max_correction
        advantages = self._tensor(advantage for sample, advantage in part for _ in sample.choices)
        sampled = self._tensor(s.logprobs[c] if s.logprobs else math.nan for s, _ in part for c in s.choices)
        # A forced token has a ratio of 1 and no KL. It adds to the loss's value, and not to its gradient.
        _add(sums, loss=-sum(a * (len(s.completion) - len(s.choices)) for s, a in part) / max(tokens, 1))

        def loss(places: Tensor, logprobs: Tensor, entropies: Tensor) -> Tensor:
            before = logprobs.detach() if old is None else old[places]
            by_token = clipped_loss(logprobs, before, advantages[places], config.clip)
            gap = (before - sampled[places]).nan_to_num(0.0)
            correction = gap.exp()
            # The ratio averages 1 for any two distributions, so it is the gap that shows stale weights.
            _add(sums, sampler_ratio=correction, sampler_gap=gap.abs())
            if cap:
                by_token = by_token * correction.clamp(max=cap)
                _add(sums, sampler_capped=correction > cap)
            if reference is not None:
                kl = kl_divergence(logprobs, reference[places])
                by_token = by_token + config.kl * kl
                _add(sums, kl=kl)
            value = by_token.sum() / tokens
            clipped = ((logprobs - before).exp() - 1).abs() > config.clip
            _add(sums, loss=value, entropy=entropies, clipped=clipped, choices=len(places))
            return value

        return loss

    def _tensor(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self._cluster.device)

    def _fillers(self, batch: Batch) -> list[Batch]:
        """Under FSDP a pass is collective, so a process with fewer passes makes empty ones."""
        if not self.policy.sharded:
            return []
        most = max(self._cluster.gather([len(batch.pieces)]))
        return [self.policy.batch([_FILLER], 1.0)] * (most - len(batch.pieces))

    def _logprobs(self, batch: Batch) -> Tensor:
        return [each.logprobs() for each in (batch, *self._fillers(batch))][0]

    def _backward(self, batch: Batch, loss: Loss) -> None:
        fillers = self._fillers(batch)
        # FSDP averages gradients over processes, and the loss is already divided by a global count.
        scale = self._cluster.size if self.policy.sharded else 1
        with self.policy.learning():
            batch.backward(lambda *scores: loss(*scores) * scale)
            for filler in fillers:
                filler.backward(lambda _, logprobs, __: logprobs.sum() * 0)

    def _step(self, learning_rate: float, loss: float) -> float:
        """Returns the gradient's norm, or NaN if the weights were left alone."""
        weights = list(self.policy.weights.values())
        gradients = []
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if not self.policy.sharded:
            # Summed once for the step, so processes need not run equal numbers of passes, as DDP's hooks ask.
            self._cluster.sum_tensors(gradients)
        norm = float(whole(torch.nn.utils.clip_grad_norm_(weights, self._config.max_grad_norm)))
        sound = math.isfinite(norm) and math.isfinite(loss)
        if sound:
            self.optimiser.param_groups[0]["lr"] = learning_rate
            self.optimiser.step()
        self.optimiser.zero_grad()
        return norm if sound else math.nan

    def optimiser_state(self) -> dict[str, Tensor]:
        """Collective. The main process gets whole tensors, so a run can resume on any number of processes."""
        state = {
            f"{name}/{key}": value
            for name, weight in self.policy.weights.items()
            for key, value in self.optimiser.state.get(weight, {}).items()
        }
        return gather_state(state, self._cluster.is_main)

    def load_optimiser_state(self, state: Mapping[str, Tensor]) -> None:
        for entry, value in state.items():
            name, key = entry.rsplit("/", 1)
            weight = self.policy.weights[name]
            self.optimiser.state[weight][key] = value.clone() if key == "step" else placed_like(value, weight)


def _add(sums: Any, **values: Tensor | float) -> None:
    for key, value in values.items():
        sums[key] += float(value.detach().sum()) if isinstance(value, Tensor) else value
