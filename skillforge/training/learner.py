"""Gradient steps: the policy gradient with distillation, and cross-entropy for the cold start.

`policy.batch(samples)` scores tokens: `logprobs()` without gradients, and `backward(loss)` with them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skillforge.core.types import Episode
from skillforge.model.cluster import Cluster, Stopwatch
from skillforge.model.frozen_layers import FrozenStates
from skillforge.model.packing import unique_tokens
from skillforge.model.policy_model import PolicyModel
from skillforge.model.samples import Sample
from skillforge.model.scoring import Batch, Loss
from skillforge.model.sharding import whole
from skillforge.rollout.episode import Trajectory
from skillforge.run.config import GrpoConfig
from skillforge.training.lessons import Lesson
from skillforge.training.losses import Objective, PolicyLoss, Scored, Sums, dapo
from skillforge.training.ties import NEED_AN_ADVANTAGE, Weights

_FILLER = Sample((0,), (0,))
_MEANS = ("kl", "entropy", "clipped", "sampler_ratio", "sampler_gap", "sampler_capped")


class Weighed(NamedTuple):
    sample: Sample
    advantage: float
    weight: float = 1.0
    """Of its loss. With 0 it is not scored."""
    stands_for: float = 1.0
    """How often it counts in the size of its update."""


def minibatches(
    own: Sequence[Trajectory], episodes: Sequence[Episode], weights: Weights
) -> list[list[Weighed]]:
    """This process's turns, dealt by group among the step's updates."""
    scored = {(episode.group, episode.index): episode for episode in episodes}
    parts: list[list[Weighed]] = [[] for _ in range(weights.config.updates)]
    for trajectory in own:
        episode = scored[trajectory.episode.group, trajectory.episode.index]
        for sample, turn in zip(trajectory.samples, episode.turns, strict=True):
            advantage = turn.advantage or 0.0
            weighed = Weighed(
                sample, advantage, weights.of_turn(episode, advantage), weights.of_episode(episode)
            )
            parts[_update_of(episode.group, weights.config)].append(weighed)
    return parts


def _update_of(group: int, config: GrpoConfig) -> int:
    return group * config.updates // config.tasks


class Learner:
    """Every process calls its methods with its own samples, and all take the same step."""

    def __init__(
        self,
        policy: PolicyModel,
        cluster: Cluster,
        config: GrpoConfig,
        policy_loss: PolicyLoss = dapo,
        max_correction: float | None = None,
    ) -> None:
        """With `max_correction`, samples are stale or another engine's, and are weighted for that."""
        self.policy, self._cluster, self._config = policy, cluster, config
        self._policy_loss, self._max_correction = policy_loss, max_correction
        self.optimiser = torch.optim.AdamW(policy.weights.values(), weight_decay=0.0)

    def update(
        self,
        own: Sequence[Trajectory],
        episodes: Sequence[Episode],
        step: int,
        clock: Stopwatch,
        lessons: Sequence[Lesson] = (),
        tied: frozenset[int] = frozenset(),
    ) -> dict[str, float]:
        """One step of RL, on this process's trajectories. `episodes` hold their turns' advantages."""
        config = self._config
        rate = config.learning_rate * (1 - (step - 1) / config.steps if config.schedule == "linear" else 1)
        parts = minibatches(own, episodes, Weights(config, step, tied))
        return {"learning_rate": rate} | self.policy_step(parts, rate, clock, lessons)

    def policy_step(
        self,
        parts: Sequence[Sequence[Scored | Weighed]],
        learning_rate: float,
        clock: Stopwatch,
        lessons: Sequence[Lesson] = (),
    ) -> dict[str, float]:
        """One optimiser step for each part. A `grad_norm` that is not finite means that one was skipped."""
        sums, norms = Sums(), []
        for sample, *_ in (scored for part in parts for scored in part):
            sums.add(turns=1, staleness=self.policy.version - sample.version)
        with clock.phase("reference"):
            objectives = []
            for number, part in enumerate(parts):
                taught = [lesson[1:] for lesson in lessons if _update_of(lesson[0], self._config) == number]
                objectives.append(self._objective([Weighed(*turn) for turn in part], taught, sums))
            if self._config.kl:
                with self.policy.as_reference():
                    for objective in objectives:
                        objective.reference = self._logprobs(objective.batch)
        with clock.phase("update"):
            for objective in objectives[1:]:
                objective.old = self._logprobs(objective.batch)
            for objective in objectives:
                before = sums["loss"]
                objective.add_forced_turns()
                self._backward(objective.with_taught, objective)
                norms.append(self._step(learning_rate, self._total(sums["loss"] - before)))
        return self._metrics(objectives, sums) | {"grad_norm": sum(norms) / len(parts)}

    def sft_step(
        self, samples: Sequence[Sample], learning_rate: float, frozen: FrozenStates | None = None
    ) -> dict[str, float]:
        choices, sums = self._total(sum(len(sample.choices) for sample in samples)), Sums()

        def loss(_: list[int], logprobs: Tensor, __: Tensor) -> Tensor:
            value = -logprobs.sum() / choices
            sums.add(loss=value)
            return value

        self._backward(self.policy.batch(samples, 1.0, frozen), loss)
        total = self._total(sums["loss"])
        return {"sft/loss": total, "sft/grad_norm": self._step(learning_rate, total)}

    def _objective(self, part: Sequence[Weighed], taught: Sequence[Scored], sums: Sums) -> Objective:
        config, policy = self._config, self.policy
        tokens = sum(turn.stands_for * len(turn.sample.completion) for turn in part)
        size = self._total(tokens), self._total(sum(turn.stands_for for turn in part))
        # With no KL term, these losses give no gradient to a turn with no advantage.
        all_teach = config.kl or config.loss not in NEED_AN_ADVANTAGE
        kept = [turn for turn in part if turn.weight and (turn.advantage or all_teach)]
        turns, weights = [turn[:2] for turn in kept], [turn.weight for turn in kept]
        samples = [turn.sample for turn in kept]
        every = [*samples, *(sample for sample, _ in taught)]
        frozen = policy.frozen_states(every) if config.kl else None
        batch = policy.batch(samples, config.temperature, frozen)
        both = policy.batch(every, config.temperature, frozen) if taught else batch
        correction, device = self._max_correction, policy.network.device
        sums.add(taught=len(taught))
        return Objective(
            config, self._policy_loss, turns, batch, size, correction, sums, device, weights, taught, both
        )

    def _metrics(self, objectives: Sequence[Objective], sums: Sums) -> dict[str, float]:
        samples = [sample for objective in objectives for sample, _ in objective.turns]
        sums.add(total=sum(len(s.prompt) + len(s.completion) for s in samples), unique=unique_tokens(samples))
        keys = (*_MEANS, "loss", "choices", "total", "unique", "turns", "staleness", "taught", "distil")
        totals = self._cluster.total({key: sums[key] for key in keys})
        # With no token scored, a 0 would look like a collapse of entropy, or like a faithful sampler.
        return {key: totals[key] / totals["choices"] for key in _MEANS if totals["choices"]} | {
            "loss": totals["loss"] / len(objectives),
            "distil/loss": totals["distil"] / len(objectives),
            "distil/turns": totals["taught"],
            "staleness": totals["staleness"] / max(totals["turns"], 1),
            "tokens/total": totals["total"],
            "tokens/unique": totals["unique"],
            "tokens/action": sum(objective.size[0] for objective in objectives),
        }

    def _total(self, value: float) -> float:
        return sum(self._cluster.gather([value]))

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
            self.policy.version += 1
        self.optimiser.zero_grad()
        return norm if sound else math.nan
