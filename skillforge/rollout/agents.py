"""Whoever chooses the actions: a local model, a model behind an API, or a script."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from skillforge.core.errors import InputError, SkillForgeError
from skillforge.core.protocols import ChatModel, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.model.constraints import ActionTrie
from skillforge.model.samples import Request, Sample, Sampler, Tokens
from skillforge.rollout.parsing import parse_action, recorded_call, write_action
from skillforge.rollout.prompt import PromptBuilder, View, for_api

if TYPE_CHECKING:
    from skillforge.model.chat_format import ChatFormat


class CannotAct(SkillForgeError):
    """No further try would help, so the episode is dropped."""


@dataclass(frozen=True)
class Decision:
    action: str | ToolCall
    reply: str = ""
    valid: bool = True
    cut_off: bool = False
    sample: Sample | None = None


class Agent(Protocol):
    def act(self, views: list[View]) -> list[Decision | Exception]: ...


class Encoder:
    """Turns a view into the tokens that a local model reads."""

    def __init__(self, prompts: PromptBuilder, chat: "ChatFormat") -> None:
        self.prompts, self.chat = prompts, chat

    def request(self, view: View) -> Request | CannotAct:
        config, tools = self.prompts.config, self.prompts.environment.tools
        prompt: Tokens = ()
        for messages in self.prompts.prompts(view):
            prompt = self.chat.prompt(messages, tools)
            if len(prompt) <= config.max_prompt_tokens:
                return Request(prompt, view.seed, self._actions(view))
        return CannotAct(
            f"its shortest prompt has {len(prompt)} tokens, and rollout.max_prompt_tokens is "
            f"{config.max_prompt_tokens}. Raise that, or lower skills.top_k"
        )

    def imitation(self, view: View, action: str | ToolCall, reply: str) -> Sample | CannotAct:
        """The sample that the model would have made, had it taken this action."""
        request, environment = self.request(view), self.prompts.environment
        if isinstance(request, CannotAct):
            return request
        tags, config = environment.action_tags, self.prompts.config
        if isinstance(action, ToolCall):
            reply = self.chat.call_text(action)
        elif environment.tools or request.actions:
            reply = action
        elif not reply:
            reply = write_action(action, tags, config)
        elif parse_action(reply, view.step, tags, config) != (action, True):
            return CannotAct(f"its reply is not a well-formed way to say {action!r}")
        completion = self.chat.completion(reply)
        if not request.actions:
            return Sample(request.prompt, completion)
        for beginning in view.step.open_actions:
            if reply.startswith(beginning) and reply not in view.step.actions:
                # Tokenised whole, the text could merge across the end of the forced beginning.
                completion = self.chat.encode(beginning) + self.chat.completion(reply.removeprefix(beginning))
        allowed = request.actions.options_along(completion)
        return (
            Sample(request.prompt, completion, allowed)
            if allowed
            else CannotAct(f"{reply!r} is not admissible")
        )

    def _actions(self, view: View) -> ActionTrie | None:
        if self.prompts.config.actions == "free":
            return None
        if not (view.step.actions or view.step.open_actions):
            raise InputError(
                f"The environment lists no actions in task {view.episode.task.id}, so they cannot be "
                "constrained. Set rollout.actions=free."
            )
        return self.chat.actions(view.step.actions, view.step.open_actions)


class ModelAgent:
    def __init__(self, encoder: Encoder, sampler: Sampler, temperature: float) -> None:
        self._encoder, self._sampler, self._temperature = encoder, sampler, temperature

    def act(self, views: list[View]) -> list[Decision | Exception]:
        requests = [self._encoder.request(view) for view in views]
        samples = iter(
            self._sampler.sample([r for r in requests if isinstance(r, Request)], self._temperature)
        )
        return [
            request if isinstance(request, Exception) else self._decide(view, next(samples))
            for view, request in zip(views, requests, strict=True)
        ]

    def _decide(self, view: View, sample: Sample) -> Decision:
        chat, prompts = self._encoder.chat, self._encoder.prompts
        reply = chat.text(sample.completion)
        cut_off = not sample.completion or sample.completion[-1] not in chat.stop_tokens
        if prompts.config.actions == "constrained":
            return Decision(reply, reply, not cut_off, cut_off, sample)
        tools = prompts.environment.tools
        call = chat.tool_call(sample.prompt, sample.completion, tools) if tools else None
        return replace(_read(prompts, view, reply, call, cut_off), sample=sample)


class ApiAgent:
    """A server cannot be held to the admissible actions, so `prompts` must be built for free replies."""

    def __init__(self, prompts: PromptBuilder, model: ChatModel) -> None:
        self._prompts, self._model = prompts, model

    def act(self, views: list[View]) -> list[Decision | Exception]:
        tools = self._prompts.environment.tools
        requests = [ChatRequest(for_api(next(self._prompts.prompts(v))), v.seed, tools=tools) for v in views]
        return [
            reply
            if isinstance(reply, Exception)
            else _read(self._prompts, view, reply.text, next(iter(reply.tool_calls), None), reply.cut_off)
            for view, reply in zip(views, self._model.chat(requests), strict=True)
        ]


class ScriptAgent:
    """`script` gives a view's action and, if there is one, the whole reply. None ends the script."""

    def __init__(
        self,
        script: Callable[[View], tuple[str, str] | None],
        has_tools: bool,
        encoder: Encoder | None = None,
    ) -> None:
        self._script, self._has_tools, self._encoder = script, has_tools, encoder

    def act(self, views: list[View]) -> list[Decision | Exception]:
        return [self._decide(view) for view in views]

    def _decide(self, view: View) -> Decision | Exception:
        if (line := self._script(view)) is None:
            return CannotAct("its actions end before the episode does")
        text, reply = line
        action = (recorded_call(text) if self._has_tools else None) or text
        if not self._encoder:
            return Decision(action, reply)
        sample = self._encoder.imitation(view, action, reply)
        if isinstance(sample, CannotAct):
            return sample
        return Decision(action, self._encoder.chat.text(sample.completion), sample=sample)


def _read(prompts: PromptBuilder, view: View, reply: str, call: ToolCall | None, cut_off: bool) -> Decision:
    if call:
        return Decision(call, reply, not cut_off, cut_off)
    if prompts.environment.tools:
        action = reply.rpartition("</think>")[2].strip()
        valid = bool(action) and "<tool_call>" not in action
    else:
        action, valid = parse_action(reply, view.step, prompts.environment.action_tags, prompts.config)
    return Decision(action, reply, valid and not cut_off, cut_off)
