"""Typed values from what a model wrote."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel

from skillforge.core.config import validate
from skillforge.core.errors import InputError, SkillForgeError
from skillforge.core.protocols import ChatReply

Model = TypeVar("Model", bound=BaseModel)

MAX_CANDIDATES = 200
_BACKSLASH = re.compile(r'\\\\|\\(?=(?:times|text|theta|frac|beta|boxed|right)(?![a-z])|[^"/bfnrtu])')
"""One that is meant as such. Models leave those of LaTeX unescaped, and JSON would read a tab and "imes"."""


class UnusableReply(SkillForgeError):
    """The model replied, but not with what was asked for."""


def without_thinking(text: str) -> str:
    """Some chat templates open the think block themselves, so the reply holds only its end."""
    return re.split(r"<think(?:ing)?>", re.split(r"</think(?:ing)?>", text)[-1])[0].strip()


def parse_reply(reply: ChatReply, kind: type[Model]) -> Model:
    """The last JSON object in the reply that fits `kind`, whatever prose, fences or reasoning surround it."""
    bare = reply.text.strip()
    text = bare if bare.startswith("{") and bare.endswith("}") else without_thinking(bare)
    problems = []
    for candidate in reversed(list(json_objects(_BACKSLASH.sub(r"\\\\", text)))):
        try:
            return validate(kind, candidate, "the reply does not fit")
        except InputError as error:
            problems.append(str(error))
    if reply.cut_off:
        raise UnusableReply("the reply was cut off at the token limit")
    if not text:
        raise UnusableReply("the reply is empty")
    raise UnusableReply(problems[0] if problems else "the reply holds no JSON object")


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder(strict=False)  # Models put real line breaks inside strings.
    end = 0
    for opening in islice(re.finditer(r'\{\s*["}]', text), MAX_CANDIDATES):
        if opening.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        yield value


def stop_in(text: str, stop: str | Sequence[str]) -> int | None:
    """Where the first of the stop texts begins."""
    stops = [stop] if isinstance(stop, str) else stop
    return min((text.index(each) for each in stops if each and each in text), default=None)


def as_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function in the wrapping that the chat API and chat templates expect."""
    return dict(function) if "function" in function else {"type": "function", "function": dict(function)}
