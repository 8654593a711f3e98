"""Running a batch of writers on one transformers model."""

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from skillforge.core.errors import InputError, RequestRefused
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.seeding import keyed_rng
from skillforge.llm.config import ChatConfig
from skillforge.llm.replies import as_tool
from skillforge.model.chat_writer import Vocabulary, Writer, Writing

DEFAULT_TEMPERATURE = 0.7
"""For a request with a seed. One without gets the likeliest reply."""
MIN_HEAD, MAX_HEAD, KEPT_HEADS = 64, 1024, 4
"""A prompt's head is all before its last message: instructions and examples, which later calls repeat."""


def load_tokenizer(name: str) -> Any:
    try:
        AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {name}: {str(error).splitlines()[0]} "
            "For a model behind a server, set base_url too."
        ) from error
    if not tokenizer.chat_template:
        raise InputError(f"The model {name} has no chat template. Choose an instruction-tuned one.")
    return tokenizer


class Decoder:
    def __init__(self, config: ChatConfig) -> None:
        self._config = config
        self._tokenizer = load_tokenizer(config.model)
        on_gpu = torch.cuda.is_available()
        transformers.logging.disable_progress_bar()
        # Loading may draw random numbers, and a trainer in this process must not notice.
        with torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_pretrained(
                config.model, dtype="auto" if on_gpu else torch.float32, trust_remote_code=False
            )
        self._model = model.to("cuda" if on_gpu else "cpu").eval()
        text_config = model.config.get_text_config()
        self._context = getattr(text_config, "max_position_embeddings", None) or 2**20
        # Shared prefixes and ragged steps leave gaps in the cache, which only full attention can mask.
        self._batched = not any(
            layer != "full_attention" for layer in getattr(text_config, "layer_types", None) or ()
        )
        stops = model.generation_config.eos_token_id
        stops = {self._tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
        self._vocabulary = Vocabulary(self._tokenizer, text_config.vocab_size, stops)
        # A head is read by itself whether or not it is kept, so earlier calls change no bit of a reply.
        self._head_cache = lru_cache(KEPT_HEADS)(self._read_head)

    def answer(self, requests: Sequence[ChatRequest]) -> list[ChatReply | Exception]:
        answers: dict[int, ChatReply | Exception] = {}
        writers = {}
        for index, request in enumerate(requests):
            try:
                writers[index] = self._writer(request)
            except (RequestRefused, TemplateError, TypeError, ValueError, IndexError) as error:
                answers[index] = RequestRefused(f"{self._config.model}: {error}")
        by_length = sorted(writers, key=lambda index: len(writers[index].prompt))
        size = self._config.concurrency if self._batched else 1
        for start in range(0, len(by_length), size):
            batch = by_length[start : start + size]
            writing = {index: writers[index].write(requests[index].schema) for index in batch}
            answers |= self._run(writing, self._head_length(requests[batch[0]], writers[batch[0]].prompt))
        return [answers[index] for index in range(len(requests))]

    def _head_length(self, request: ChatRequest, prompt: list[int]) -> int:
        *earlier, last = request.messages
        emptied = replace(request, messages=[*earlier, {**last, "content": ""}])
        return _shared_length([prompt, self._prompt(emptied)])

    def _prompt(self, request: ChatRequest) -> list[int]:
        text = self._tokenizer.apply_chat_template(
            [dict(message) for message in request.messages],
            tools=[as_tool(tool) for tool in request.tools] or None,
            add_generation_prompt=True,
            enable_thinking=False,
            tokenize=False,
        )
        return self._vocabulary.encode(text)

    def _writer(self, request: ChatRequest) -> Writer:
        config, prompt = self._config, self._prompt(request)
        room = self._context - len(prompt)
        if room <= 0:
            raise RequestRefused(
                f"the prompt has {len(prompt)} tokens, and the context holds {self._context}"
            )
        limit = min(request.max_tokens or config.max_tokens, config.max_tokens, room)
        usual = 0.0 if request.seed is None else DEFAULT_TEMPERATURE
        temperature = usual if config.temperature is None else config.temperature
        rng = keyed_rng("chat", json.dumps(prompt) if request.seed is None else request.seed)
        return Writer(self._vocabulary, prompt, limit, temperature, rng)

    @torch.inference_mode()
    def _run(self, writing: dict[int, Writing[ChatReply]], head: int) -> dict[int, ChatReply]:
        replies: dict[int, ChatReply] = {}

        def advance(index: int, logits: Any) -> list[int] | None:
            try:
                return writing[index].send(logits)
            except StopIteration as end:
                replies[index] = end.value
                return None

        unread = {index: tokens for index in writing if (tokens := advance(index, None))}
        if not unread:
            return replies
        first = next(iter(unread.values()))
        shared = _shared_length(list(unread.values())) if self._batched else 0
        head = min(head, shared) if MIN_HEAD <= min(head, shared) <= MAX_HEAD else 0
        cache = copy.deepcopy(self._head_cache(tuple(first[:head]))) if head else self._new_cache()
        mask = torch.ones((1, head), dtype=torch.long)
        if shared > head:
            _, mask = self._read([first[head:shared]], cache, mask)
        if shared:
            cache.batch_repeat_interleave(len(unread))
            unread = {index: tokens[shared:] for index, tokens in unread.items()}
        mask = mask.expand(len(unread), -1)
        while unread:
            logits, mask = self._read(list(unread.values()), cache, mask)
            following = {index: advance(index, row) for index, row in zip(unread, logits, strict=True)}
            unread = {index: tokens for index, tokens in following.items() if tokens}
            if unread and len(unread) < len(following):
                going = torch.tensor([row for row, index in enumerate(following) if index in unread])
                cache.batch_select_indices(going.to(self._model.device))
                mask = mask[going]
        return replies

    def _new_cache(self) -> Any:
        return DynamicCache(config=self._model.config)

    def _read_head(self, tokens: tuple[int, ...]) -> Any:
        cache = self._new_cache()
        self._read([list(tokens)], cache, torch.ones((1, 0), dtype=torch.long))
        return cache

    def _read(
        self, rows: list[list[int]], cache: Any, mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Feed each row its tokens, padded on the left. Gives the next logits and the longer mask."""
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows])
        mask = torch.cat([mask, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        device = self._model.device
        output = self._model(
            input_ids=tokens.to(device),
            attention_mask=mask.to(device),
            position_ids=positions.to(device),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1].float().cpu(), mask


def _shared_length(prompts: list[list[int]]) -> int:
    """How many leading tokens all prompts share, leaving each at least one of its own."""
    most = min(map(len, prompts)) - 1
    return next((at for at in range(most) if any(prompt[at] != prompts[0][at] for prompt in prompts)), most)
