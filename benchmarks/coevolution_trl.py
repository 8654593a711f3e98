"""Plain GRPO by TRL's `GRPOTrainer`, on our prompts, reward and adapter, and with our matrix routines."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from skillforge.bench.trl_step import CompletionLogits
from skillforge.core.types import Episode
from skillforge.model.chat_format import ChatFormat
from skillforge.model.cluster import Cluster
from skillforge.model.linear import use_fast_linear
from skillforge.model.loading import load_model, make_trainable
from skillforge.model.policy_model import compute_type
from skillforge.rollout.environments import make_environment
from skillforge.rollout.prompt import PromptBuilder, TurnContext
from skillforge.run.config import RunConfig

MICRO_BATCH = 8


def train_with_trl(config: RunConfig, adapter: Path) -> dict[str, Any]:
    """For tasks of one turn. Saves the adapter, and gives its episodes and the processor's seconds."""
    cluster, grpo = Cluster(), config.grpo
    cluster.use_threads(config.model.threads)
    dtype = compute_type(config.model, cluster.device, trained=True)
    model = make_trainable(load_model(config.model.name, dtype, cluster.device), config.model, config.seed)
    use_fast_linear(model)
    arguments = GRPOConfig(
        str(adapter),
        max_steps=grpo.steps,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=grpo.tasks * grpo.group_size // MICRO_BATCH,
        num_generations=grpo.group_size,
        max_completion_length=config.rollout.reply_limit,
        learning_rate=grpo.learning_rate,
        lr_scheduler_type=grpo.schedule,
        beta=grpo.kl,
        router_aux_loss_coef=0.0,  # Granite 4 declares one even where it has no experts.
        temperature=grpo.temperature,
        bf16=dtype == torch.bfloat16,
        use_cpu=cluster.device.type == "cpu",
        activation_checkpointing=False,
        seed=config.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    with closing(make_environment(config.env)) as environment:
        tasks, builder = list(environment.tasks("train")), PromptBuilder(environment, config.rollout)
        contexts = (TurnContext(Episode(task, False), (), (), environment.reset(task)) for task in tasks)
        rows = {"prompt": [next(builder.prompts(each)) for each in contexts], "row": list(range(len(tasks)))}

        def reward(
            completions: list[Any], completion_ids: list[list[int]], row: list[int], **_: Any
        ) -> list[float]:
            scores = []
            for [reply], tokens, number in zip(completions, completion_ids, row, strict=True):
                environment.reset(tasks[number])
                # As in our trainer and in the evaluation, a reply that is cut off earns nothing.
                cut_off = chat.is_cut_off(tuple(tokens))
                scores.append(0.0 if cut_off else environment.step(reply["content"]).reward)
            return scores

        chat = ChatFormat.load(config.model.name)
        trainer = CompletionLogits(
            model, reward, arguments, Dataset.from_dict(rows), processing_class=chat.tokenizer
        )
        started = time.process_time()
        trainer.train()
    seconds = time.process_time() - started
    trainer.save_model()
    return {"episodes": grpo.steps * grpo.tasks * grpo.group_size, "seconds": seconds}
