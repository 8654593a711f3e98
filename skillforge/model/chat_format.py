"""From messages to token ids and back, through the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from skillforge.core.protocols import Message
from skillforge.core.text import well_formed
from skillforge.core.types import ToolCall
from skillforge.llm.replies import json_objects
from skillforge.model.constraints import ActionTrie
from skillforge.model.samples import Tokens

Tools = Sequence[Mapping[str, Any]]

_CALL_FORM = 'To use a tool, reply <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


class ChatFormat:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._options = dict(template_options or {})
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "$^")
        self.encode = lru_cache(maxsize=4096)(self._encode)
        user, assistant = {"role": "user", "content": "a"}, {"role": "assistant", "content": "\x1f"}
        try:
            self._has_system = "\x1e" in self._render([{"role": "system", "content": "\x1e"}, user])
        except TemplateError:
            self._has_system = False
        closing = self.encode(self._render([user, assistant], reply=False).partition("\x1f")[2])
        # Several chat models end a turn with another token than their end of text.
        closes_turn = closing and self._special.fullmatch(tokenizer.decode(closing[:1]))
        self.end_token: int = closing[0] if closes_turn else tokenizer.eos_token_id
        self.stop_tokens = {self.end_token, tokenizer.eos_token_id}

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        return self._encode(self._render(self._adapted(messages, tools), tools))

    def completion(self, text: str) -> Tokens:
        return (*self.encode(self._inert(text)), self.end_token)

    def actions(self, whole: Sequence[str], beginnings: Sequence[str]) -> ActionTrie:
        return ActionTrie(
            map(self.completion, whole), (self.encode(self._inert(text)) for text in beginnings)
        )

    def text(self, completion: Tokens) -> str:
        tokens = completion[:-1] if completion and completion[-1] in self.stop_tokens else completion
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def tool_call(self, prompt: Tokens, completion: Tokens, tools: Tools) -> ToolCall | None:
        """The first call in a reply."""
        if self._renders_tools and getattr(self.tokenizer, "response_template", None):
            from trl.chat_template_utils import parse_response

            parsed = parse_response(self.tokenizer, list(completion), list(prompt), _as_functions(tools))
            calls = [call.get("function") or {} for call in parsed.get("tool_calls") or ()]
        else:
            calls = list(json_objects(self.text(completion).rpartition("</think>")[2]))
        for call in calls:
            arguments = call.get("arguments", call.get("parameters"))
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                return ToolCall(call["name"], arguments)
        return None

    def call_text(self, call: ToolCall) -> str:
        """A call as this model would write it."""
        if not self._renders_tools:
            return _plain_call(call.name, call.arguments)
        user = {"role": "user", "content": "a"}
        function = {"name": call.name, "arguments": call.arguments}
        made = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": function}],
        }
        text = self._render([user, made], reply=False).removeprefix(self._render([user]))
        return text.rpartition(self.tokenizer.decode([self.end_token]))[0] or text

    @cached_property
    def _renders_tools(self) -> bool:
        from trl.chat_template_utils import add_response_schema, supports_tool_calling

        if not getattr(self.tokenizer, "response_template", None):
            with suppress(ValueError):  # TRL has no parser for this template, so calls are read as JSON.
                add_response_schema(self.tokenizer)
        return supports_tool_calling(self.tokenizer)

    def _adapted(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Say in plain messages what the template has no place for."""
        adapted = list(self._inert(messages))
        if tools and not self._renders_tools:
            adapted = [_without_tool_roles(message) for message in adapted]
            listing = "\n".join(["Tools:", *(json.dumps(tool) for tool in tools), _CALL_FORM])
            adapted[0] = {**adapted[0], "content": f"{adapted[0]['content']}\n{listing}".strip()}
        if adapted[0]["role"] == "system" and not self._has_system:
            adapted[:2] = [{"role": "user", "content": f"{adapted[0]['content']}\n\n{adapted[1]['content']}"}]
        return adapted

    def _inert(self, value: Any) -> Any:
        """Break up special tokens in text, so that an observation cannot end a turn or open one."""
        if isinstance(value, str):
            return self._special.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value)
        if isinstance(value, Mapping):
            return {self._inert(key): self._inert(inner) for key, inner in value.items()}
        return [self._inert(inner) for inner in value] if isinstance(value, list | tuple) else value

    def _render(self, messages: Sequence[Message], tools: Tools = (), *, reply: bool = True) -> str:
        functions = _as_functions(tools) if tools and self._renders_tools else None
        return self.tokenizer.apply_chat_template(
            list(messages), tools=functions, add_generation_prompt=reply, tokenize=False, **self._options
        )

    def _encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False))


def _as_functions(tools: Tools) -> list[Any]:
    return [{"type": "function", "function": dict(tool)} for tool in tools]


def _plain_call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def _without_tool_roles(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = "".join(_plain_call(**call["function"]) for call in message.get("tool_calls", ()))
    return {"role": message["role"], "content": message["content"] + calls}
