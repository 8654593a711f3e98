"""A chat model that runs in this process, and the choice between it and a server."""

import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from skillforge.core.errors import ModelUnavailable
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.llm.config import ChatConfig
from skillforge.llm.replies import json_objects

if TYPE_CHECKING:
    from skillforge.llm.client import OpenAIChat
    from skillforge.model.chat_decoding import Decoder


def open_chat(config: ChatConfig) -> "OpenAIChat | LocalChat":
    if config.base_url is None:
        return LocalChat(config)
    from skillforge.llm.client import OpenAIChat

    return OpenAIChat(config)


class LocalChat:
    """Loads at its first request. A reply depends on its own request alone, not on the rest of the batch."""

    def __init__(self, config: ChatConfig) -> None:
        self.name = config.model
        self._config = config
        self._lock = threading.Lock()

    def check(self) -> None:
        """Find a wrong model name now, without loading the weights."""
        from skillforge.model.chat_decoding import load_tokenizer

        load_tokenizer(self.name)

    @cached_property
    def _decoder(self) -> "Decoder":
        from skillforge.model.chat_decoding import Decoder

        return Decoder(self._config)

    def chat(self, requests: Sequence[ChatRequest]) -> list[ChatReply | Exception]:
        if not requests:
            return []
        with self._lock:
            try:
                answers = self._decoder.answer(requests)
            except (RuntimeError, MemoryError) as error:  # How torch reports that memory ran out.
                return [ModelUnavailable(f"{self.name}: {error}") for _ in requests]
        return [
            _with_tool_calls(answer) if request.tools and isinstance(answer, ChatReply) else answer
            for request, answer in zip(requests, answers, strict=True)
        ]


def _with_tool_calls(reply: ChatReply) -> ChatReply:
    """Reads the `<tool_call>` convention of the Qwen, SmolLM and Hermes templates."""
    block = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
    calls = tuple(
        ToolCall(call["name"], call.get("arguments", {}))
        for inside in block.findall(reply.text)
        for call in json_objects(inside)
        if isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict)
    )
    return replace(reply, text=block.sub("", reply.text).strip(), tool_calls=calls) if calls else reply
