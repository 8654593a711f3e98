"""The same step on TRL's `GRPOTrainer`, changed only in which rows it reads and what it draws."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import LogitsProcessor, PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

from skillforge.model.cluster import Cluster, Stopwatch, peak_memory_gb
from skillforge.model.linear import use_fast_linear
from skillforge.model.loading import load_model, load_tokenizer, make_trainable
from skillforge.model.policy_model import compute_type
from skillforge.model.samples import Sample
from skillforge.rollout.episode import Trajectory
from skillforge.run.config import RunConfig


class _Force(LogitsProcessor):
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._completions, self._position = [sample.completion for sample in samples], 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        wanted = [tokens[min(self._position, len(tokens) - 1)] for tokens in self._completions]
        self._position += 1
        column = torch.tensor(wanted, device=scores.device)[:, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, column, 0.0)


class _Stock(GRPOTrainer):
    samples: list[Sample]
    episodes: int
    clock: Stopwatch
    generates = True

    def _get_train_sampler(self, dataset: Any = None) -> list[int]:
        # Each row is one turn. TRL's own sampler would repeat it for a whole group.
        return list(range(len(self.samples))) * self.args.steps_per_generation

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[Any, None, dict[str, Any]]:
        return [list(self.samples[int(place)].prompt) for place in prompts], None, {}

    def _generate_single_turn(self, prompt_ids: Any, *_: Any, **__: Any) -> tuple[Any, None, None]:
        """A turn's prompts exist only once the turn before it is played, so each turn is one batch."""
        assert [tuple(ids) for ids in prompt_ids] == [sample.prompt for sample in self.samples]
        generate = self.model.generate
        with self.clock.phase("sampling"):
            for first in range(0, len(self.samples) * self.generates, self.episodes):
                turn = self.samples[first : first + self.episodes]
                self.model.generate = lambda turn=turn, **given: generate(
                    **given, logits_processor=[_Force(turn)]
                )
                prompts = prompt_ids[first : first + self.episodes]
                drawn, *_ = super()._generate_single_turn(prompts, None, {}, self.num_generations)
                assert [tuple(ids) for ids in drawn] == [sample.completion for sample in turn]
        return [list(sample.completion) for sample in self.samples], None, None

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with self.clock.phase("sampling_and_reference"):
            return super()._generate_and_score_completions(inputs)


class CompletionLogits(GRPOTrainer):
    """On a CPU the stock trainer also computes the prompts' logits, which it does not on a GPU."""

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int = 0,
        **_: Any,
    ) -> tuple[Tensor, Tensor, None]:
        logprobs, entropies, size = [], [], batch_size or len(input_ids)
        for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):
            # TRL pads to the longest prompt of the step, and dropping that is no merit of sharing.
            first = int(mask.any(0).int().argmax())
            inputs = {"input_ids": ids[:, first:], "attention_mask": mask[:, first:]}
            with self.accelerator.autocast():
                logits = model(**inputs, use_cache=False, logits_to_keep=logits_to_keep + 1).logits
            logits = logits[:, :-1] / self.temperature
            logprobs.append(selective_log_softmax(logits, ids[:, -logits_to_keep:]))
            entropies.append(entropy_from_logits(logits.detach()) if logits.requires_grad else logprobs[-1])
        return torch.cat(logprobs), torch.cat(entropies), None


class _CompletionLogits(_Stock, CompletionLogits):
    pass


def trl_step(
    config: RunConfig,
    rollouts: list[Trajectory],
    batch_size: int,
    *,
    completion_logits: bool,
    generates: bool = True,
    fast_linear: bool = False,
) -> dict[str, Any]:
    """With `fast_linear`, TRL's model gets our matrix routines.

    Without `generates`, the recorded completions are handed over and sampling takes no time.
    """
    cluster = Cluster()
    cluster.use_threads(config.model.threads)
    half = compute_type(config.model, cluster.device, trained=True) == torch.bfloat16
    stored = torch.bfloat16 if half and config.model.lora_rank else torch.float32
    model = make_trainable(load_model(config.model.name, stored, cluster.device), config.model, config.seed)
    if fast_linear:
        use_fast_linear(model)
    tokenizer = load_tokenizer(config.model.name)
    samples = [sample for turn in by_turn(rollouts) for sample in turn]
    scores = [rollout.episode.score for rollout in rollouts] * len(rollouts[0].samples)
    rows = {
        "prompt": list(map(str, range(len(samples)))),
        "score": list(map(float, scores)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        trainer = (_CompletionLogits if completion_logits else _Stock)(
            model,
            reward_funcs=lambda score, **_: score,
            args=_arguments(config, samples, batch_size, scratch, half),
            train_dataset=Dataset.from_dict(rows),
            processing_class=tokenizer,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.samples, trainer.episodes, trainer.generates = samples, len(rollouts), generates
        clock = trainer.clock = Stopwatch()
        with clock.phase("all"):
            trainer.train()
    seconds = clock.seconds
    return {
        "sampling": seconds["sampling"],
        "reference": seconds["sampling_and_reference"] - seconds["sampling"],
        "update": seconds["all"] - seconds["sampling_and_reference"],
        "seconds": seconds["all"],
        "peak_memory_gb": peak_memory_gb(),
        "grad_norm": trainer.state.log_history[0]["grad_norm"],
        "batch_size": batch_size,
    }


def _arguments(
    config: RunConfig, samples: Sequence[Sample], batch_size: int, scratch: str, half: bool
) -> GRPOConfig:
    on_gpu, recompute = torch.cuda.is_available(), config.model.activation_checkpointing
    arguments = GRPOConfig(
        scratch,
        max_steps=1,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=len(samples) // batch_size,
        num_generations=min(config.grpo.group_size, len(samples)),
        max_completion_length=max(len(sample.completion) for sample in samples),
        learning_rate=config.grpo.learning_rate,
        beta=config.grpo.kl,
        epsilon=config.grpo.clip,
        temperature=config.grpo.temperature,
        loss_type="dapo",
        use_bias_correction_kl=False,
        bf16=half,
        use_cpu=not on_gpu,
        activation_checkpointing=on_gpu if recompute is None else recompute,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Given more, it would try DataParallel, and refuse that.
    return arguments


def by_turn(rollouts: Sequence[Trajectory]) -> list[list[Sample]]:
    return [list(samples) for samples in zip(*(rollout.samples for rollout in rollouts), strict=True)]
