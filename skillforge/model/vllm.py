"""Sampling with vLLM, through TRL's integration."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object

from skillforge.core.errors import InputError
from skillforge.model.chat_format import ChatFormat
from skillforge.model.config import VllmConfig
from skillforge.model.samples import Request, Sample


def check_installed(config: VllmConfig) -> None:
    if config.mode != "off" and not importlib.util.find_spec("vllm"):
        raise InputError(
            f"vllm.mode={config.mode} needs a GPU and pip install 'skillforge-rl[vllm]'. "
            "Set vllm.mode=off to sample with the trainer's own weights."
        )


class VllmSampler:
    def __init__(
        self, model: Any, accelerator: Any, chat: ChatFormat, config: VllmConfig, limits: tuple[int, int]
    ) -> None:
        """`limits` are the most tokens of a prompt and of a reply."""
        from trl.generation.vllm_generation import VLLMGeneration

        # A sleeping engine syncs its weights at every call, and under FSDP that takes all processes.
        self._collective = config.mode == "server" or config.sleep
        self._engine = VLLMGeneration(
            model,
            accelerator,
            chat.tokenizer,
            mode=config.mode,
            server_base_url=config.base_url,
            gpu_memory_utilization=config.memory_share,
            enable_sleep_mode=config.sleep,
            max_model_length=sum(limits),
            max_num_seqs=256,
            max_completion_length=limits[1],
            generation_kwargs={"stop_token_ids": sorted(chat.stop_tokens)},
        )

    @contextmanager
    def synced(self, temperature: float) -> Iterator[None]:
        # The main process sends the server everyone's prompts, also when it has none of its own.
        self._engine.temperature = temperature
        self._engine.sync_weights()
        yield
        # Where calls are collective, a process whose episodes have ended keeps joining.
        while self._collective and any(gather_object([False])):
            self._engine.generate([], None, 1)

    def sample(self, requests: list[Request], temperature: float) -> list[Sample]:
        if self._collective:
            gather_object([True])
        self._engine.temperature = temperature
        _, completions, logprobs, *_ = self._engine.generate([list(r.prompt) for r in requests], None, 1)
        return [
            Sample(
                request.prompt, tuple(tokens), (), tuple(math.nan if p[0] is None else p[0] for p in scores)
            )
            for request, tokens, scores in zip(requests, completions, logprobs, strict=True)
        ]
