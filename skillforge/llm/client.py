"""A chat model behind any OpenAI-compatible server."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import openai

from skillforge.core.config import unknown
from skillforge.core.errors import InputError, ModelUnavailable, RequestRefused
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.llm.config import ChatConfig
from skillforge.llm.replies import as_tool, without_thinking

log = logging.getLogger(__name__)

REPLY_RETRIES = 2
"""Further tries after an empty or cut-off reply. Each is paid for, unlike a try that met an error."""
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)


class OpenAIChat:
    def __init__(self, config: ChatConfig) -> None:
        self.name = config.model
        self._config = config
        self._key = config.api_key()
        # The SDK retries timeouts, 429 and 5xx with backoff, and honours Retry-After.
        self._client = openai.OpenAI(
            base_url=config.base_url,
            api_key=self._key or "none",
            timeout=config.timeout,
            max_retries=config.retries,
        )
        self._refused: set[str] = set()

    def check(self) -> None:
        """Find a wrong address, key or model name now, with one short request."""
        config = self._config
        try:
            self._ping()
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            cause = "was refused" if self._key else "is not set"
            raise InputError(f"The key in {config.api_key_env} {cause}. {self._describe(error)}") from None
        except (openai.NotFoundError, *REFUSALS) as error:
            raise InputError(f"{self._describe(error)}{self._hint()}") from None
        except (openai.APITimeoutError, openai.APIStatusError) as error:
            log.warning("Could not check the model. %s", self._describe(error))
        except (openai.APIError, ModelUnavailable) as error:
            raise InputError(f"{self._describe(error)} Check base_url, and that the server is up.") from None

    def _ping(self) -> None:
        self._complete(
            ChatRequest([{"role": "user", "content": "Say OK."}]), min(self._config.max_tokens, 16)
        )

    def _takes_others(self) -> bool:
        """Some servers also answer 400 when the credit is spent, which is no fault of the request."""
        try:
            self._ping()
        except Exception:
            return False
        return True

    def _hint(self) -> str:
        try:
            served = [model.id for model in self._client.with_options(max_retries=0).models.list()]
        except (openai.APIError, AttributeError, TypeError, ValueError):
            return " Check model, and base_url, which usually ends in /v1."
        return "" if self.name in served else f" Check model: {unknown('model', self.name, served)}."

    def chat(self, requests: Sequence[ChatRequest]) -> list[ChatReply | Exception]:
        return self.chat_reporting(requests, lambda index, reply: None)

    def chat_reporting(
        self, requests: Sequence[ChatRequest], arrived: Callable[[int, ChatReply], None]
    ) -> list[ChatReply | Exception]:
        """`arrived` hears of each reply at once, while others are still on their way."""
        answers: dict[int, ChatReply | Exception] = {}
        waiting = list(enumerate(requests))[::-1]

        def work() -> None:
            while True:
                try:
                    index, request = waiting.pop()
                except IndexError:
                    return
                try:
                    answers[index] = reply = self._answer(request)
                except REFUSALS as error:
                    kind = RequestRefused if self._takes_others() else ModelUnavailable
                    answers[index] = kind(self._describe(error))
                except Exception as error:
                    answers[index] = ModelUnavailable(self._describe(error))
                else:
                    arrived(index, reply)

        # Daemon threads, because an executor would hold up Ctrl-C until its requests time out.
        count = min(self._config.concurrency, len(requests))
        workers = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        finally:
            waiting.clear()
        return [answers[index] for index in range(len(requests))]

    def _answer(self, request: ChatRequest) -> ChatReply:
        ceiling = self._config.max_tokens
        limit = min(request.max_tokens or ceiling, ceiling)
        reply = self._complete(request, limit)
        for attempt in range(1, min(self._config.retries, REPLY_RETRIES) + 1):
            empty = not without_thinking(reply.text) and not reply.tool_calls
            # Prose that reaches the caller's own limit is what the caller asked for.
            wanted = request.max_tokens is not None and request.schema is None
            if not empty and (not reply.cut_off or wanted):
                break
            # A reasoning model spends a low limit on thinking, so the next try gets the whole of it.
            seed = None if request.seed is None else request.seed + attempt
            try:
                again = self._complete(replace(request, seed=seed), ceiling)
            except (openai.APIError, ModelUnavailable):
                break
            reply = replace(
                again,
                prompt_tokens=reply.prompt_tokens + again.prompt_tokens,
                completion_tokens=reply.completion_tokens + again.completion_tokens,
            )
        return reply

    def _complete(self, request: ChatRequest, limit: int) -> ChatReply:
        """One completion. A server that refuses an optional field is not sent it again."""
        without = set(self._refused)
        while True:
            body = self._body(request, limit, without)
            try:
                response = self._client.chat.completions.with_raw_response.create(**body)
            except REFUSALS as error:
                if "seed" in body and "seed" in error.message:
                    without.add("seed")
                elif "response_format" in body:
                    without.add("response_format")
                else:
                    raise
            else:
                self._refused |= without
                return _read_completion(response.http_response.text)

    def _body(self, request: ChatRequest, limit: int, without: set[str]) -> dict[str, Any]:
        config = self._config
        messages = [dict(message) for message in request.messages]
        body: dict[str, Any] = {"model": config.model, "messages": messages, config.max_tokens_field: limit}
        if config.temperature is not None:
            body["temperature"] = config.temperature
        if request.seed is not None and "seed" not in without:
            body["seed"] = request.seed
        if request.tools:
            body["tools"] = [as_tool(tool) for tool in request.tools]
        if request.schema and "response_format" not in without:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": request.schema},
            }
        elif request.schema:
            wish = f"Reply with one JSON object that fits this schema: {json.dumps(request.schema)}"
            if messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
                wish = f"{messages.pop()['content']}\n\n{wish}"
            messages.append({"role": "user", "content": wish})
        return body | {"extra_body": config.extra_body}

    def _describe(self, error: Exception) -> str:
        """Servers repeat a wrong key in their message, and this text goes to logs."""
        text = str(error).replace(self._key, "[key]") if self._key else str(error)
        text = "".join(character for character in " ".join(text.split()) if character.isprintable())
        return f"{self.name} at {self._client.base_url}: {text[:400].rstrip('.')}."


def _read_completion(text: str) -> ChatReply:
    try:
        completion = json.loads(text)
        choice = completion["choices"][0]
        message, usage = choice["message"], completion.get("usage") or {}
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
        calls = [_read_call(call["function"]) for call in message.get("tool_calls") or ()]
        return ChatReply(
            text=str(content),
            cut_off=choice.get("finish_reason") == "length",
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            completion_tokens=int(usage.get("completion_tokens") or 0),
            tool_calls=tuple(call for call in calls if call),
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelUnavailable(f"the answer is not a chat completion: {text[:2000]}") from None


def _read_call(function: dict[str, Any]) -> ToolCall | None:
    """Broken arguments are the model's mistake and not the server's, so they leave a reply with no call."""
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None
    return ToolCall(function["name"], arguments) if isinstance(arguments, dict) else None
