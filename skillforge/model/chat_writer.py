"""One reply being written, token by token.

Small models cannot write JSON unaided. Given a schema, the writer types the braces, keys and quotes
itself, and the model chooses only the values.
"""

import json
import random
import re
from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch

from skillforge.core.protocols import ChatReply

Result = TypeVar("Result")
Writing = Generator[list[int], torch.Tensor, Result]
"""Yields the tokens that the model has yet to read, and is sent the logits that follow them."""

TOP_K = 40
DEFAULT_MAX_ITEMS = 8
MAX_INTEGER_CHOICES = 101
OPENINGS = {"string": '"', "array": "[", "object": '{"'}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, stops: set[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.stops = stops

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @cached_property
    def pieces(self) -> list[str]:
        known = min(len(self.tokenizer), self.size)
        pieces = self.tokenizer.batch_decode([[token] for token in range(known)], skip_special_tokens=True)
        return [*pieces, *[""] * (self.size - known)]

    def _matching(self, pattern: str) -> torch.Tensor:
        matches = re.compile(pattern).fullmatch
        return torch.tensor([bool(matches(piece)) for piece in self.pieces])

    @cached_property
    def inside_string(self) -> torch.Tensor:
        return self._matching(r'[^"\\\x00-\x1f]+')

    @cached_property
    def opening_string(self) -> torch.Tensor:
        return self.inside_string & self._matching(r"\s*[^\s{}\[\],:].*")

    @cached_property
    def inside_or_closing(self) -> torch.Tensor:
        # A quote after a space opens a quotation, so it is no way to end the string.
        return self.inside_string | self._matching(r'[^"\\\s\x00-\x1f]*"[\s,\]}]*')


class _OutOfTokens(Exception):
    pass


class Writer:
    def __init__(
        self, vocabulary: Vocabulary, prompt: list[int], limit: int, temperature: float, rng: random.Random
    ) -> None:
        self.prompt = prompt
        self._vocabulary = vocabulary
        self._limit = limit
        self._temperature = temperature
        self._rng = rng
        self._written: list[int] = []
        self._unread = list(prompt)
        self._logits = torch.empty(0)
        self._typed = ""
        """Scaffolding is encoded as late as it can be, so that it falls into the tokens the model knows."""

    def write(self, schema: Mapping[str, Any] | None) -> Writing[ChatReply]:
        shape = enforceable(schema) if schema else None
        cut_off = False
        try:
            if shape:
                text = json.dumps((yield from self._value(shape, "")), ensure_ascii=False)
            else:
                while (token := (yield from self._next())) not in self._vocabulary.stops:
                    self._append([token])
                text = self._vocabulary.decode(self._written)
        except _OutOfTokens:
            text, cut_off = self._vocabulary.decode(self._written), True
        return ChatReply(text, cut_off, len(self.prompt), len(self._written))

    def _append(self, tokens: Sequence[int]) -> None:
        self._written += tokens
        self._unread += tokens

    def _next(self, allowed: torch.Tensor | None = None) -> Writing[int]:
        if self._typed:
            self._append(self._vocabulary.encode(self._typed))
            self._typed = ""
        if len(self._written) >= self._limit:
            raise _OutOfTokens
        if self._unread:
            unread, self._unread = self._unread, []
            self._logits = yield unread
        logits = self._logits if allowed is None else self._logits.masked_fill(~allowed, -torch.inf)
        if self._temperature == 0:
            return int(logits.argmax())
        best, tokens = logits.topk(min(TOP_K, len(logits)))
        weights = (best / self._temperature).softmax(0)
        return self._rng.choices(tokens.tolist(), weights.tolist())[0]

    def _value(self, shape: Mapping[str, Any], after: str) -> Writing[Any]:
        """Write a value, and then the punctuation `after`, which often shares a token with its end."""
        if "enum" in shape:
            options = [json.dumps(option, ensure_ascii=False) + after for option in shape["enum"]]
            return shape["enum"][(yield from self._choose(options))]
        self._typed += OPENINGS[shape["type"]]
        return (yield from self._opened(shape, after))

    def _opened(self, shape: Mapping[str, Any], after: str) -> Writing[Any]:
        if shape["type"] == "array":
            return (yield from self._array(shape, after))
        if shape["type"] == "string":
            text = yield from self._string(shape)
            self._typed += '"' + after
            return text
        fields: dict[str, Any] = {}
        for key, inner in shape["properties"].items():
            self._typed += f"{json.dumps(key)[0 if fields else 1 :]}: "
            last = len(fields) + 1 == len(shape["properties"])
            fields[key] = yield from self._value(inner, "}" + after if last else ", ")
        return fields

    def _array(self, shape: Mapping[str, Any], after: str) -> Writing[list[Any]]:
        items: list[Any] = []
        inner, fewest = shape["items"], shape.get("minItems", 0)
        while len(items) < shape.get("maxItems", max(DEFAULT_MAX_ITEMS, fewest)):
            separator = ", " if items else ""
            ending = ["]" + after] if len(items) >= fewest else []
            if "enum" in inner:
                openings = [json.dumps(option, ensure_ascii=False) for option in inner["enum"]]
            else:
                openings = [OPENINGS[inner["type"]]]
            chosen = yield from self._choose([separator + opening for opening in openings] + ending)
            if chosen == len(openings):
                return items
            items.append(inner["enum"][chosen] if "enum" in inner else (yield from self._opened(inner, "")))
        self._typed += "]" + after
        return items

    def _choose(self, options: Sequence[str]) -> Writing[int]:
        """The model picks among texts, a token at a time, until one is left. That one is then typed out."""
        typed, self._typed = self._typed, ""
        # A space at the end belongs to the token that follows it.
        left = {n: self._vocabulary.encode((typed + text).rstrip()) for n, text in enumerate(options)}
        depth = 0
        while len(left) > 1 and all(len(tokens) > depth for tokens in left.values()):
            following = list({tokens[depth] for tokens in left.values()})
            token = following[0]
            if len(following) > 1:
                allowed = torch.zeros(self._vocabulary.size, dtype=torch.bool)
                allowed[following] = True
                token = yield from self._next(allowed)
            self._append([token])
            left = {n: tokens for n, tokens in left.items() if tokens[depth] == token}
            depth += 1
        chosen = min(left, key=lambda n: len(left[n]))
        self._append(left[chosen][depth:])
        self._typed = " " if options[chosen].endswith(" ") else ""
        return chosen

    def _string(self, shape: Mapping[str, Any]) -> Writing[str]:
        vocabulary = self._vocabulary
        shortest, longest = max(shape.get("minLength", 0), 1), shape.get("maxLength", float("inf"))
        tokens: list[int] = []
        text = ""
        while len(text) <= longest:
            allowed = vocabulary.inside_or_closing if len(text) >= shortest else vocabulary.inside_string
            token = yield from self._next(allowed if tokens else vocabulary.opening_string)
            last, quote, _ = vocabulary.pieces[token].partition('"')
            if quote:
                self._typed += last
                text += last
                break
            tokens.append(token)
            self._append([token])
            text = vocabulary.decode(tokens).strip()
        return text if len(text) <= longest else _shorten(text, shortest, int(longest))


def _shorten(text: str, shortest: int, longest: int) -> str:
    """Cut at the last whole sentence, or failing that the last whole word."""
    for boundary in (r"(?<=[.!?])\s", r"\s+"):
        ends = [match.start() for match in re.finditer(boundary, text[: longest + 1])]
        if ends and ends[-1] >= max(shortest, longest // 4):
            return text[: ends[-1]]
    return text[:longest]


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema reduced to objects, arrays, strings and enums. None if it holds anything else."""

    def reduce(part: Mapping[str, Any]) -> dict[str, Any]:
        if "$ref" in part:
            return reduce(schema["$defs"][part["$ref"].rpartition("/")[2]])
        if "anyOf" in part:
            return reduce([option for option in part["anyOf"] if option.get("type") != "null"][0])
        if "enum" in part or "const" in part:
            return {"enum": list(part.get("enum") or [part["const"]])}
        match part["type"]:
            case "string":
                return dict(part)
            case "boolean":
                return {"enum": [True, False]}
            case "integer" if 0 <= part["maximum"] - part["minimum"] < MAX_INTEGER_CHOICES:
                return {"enum": list(range(int(part["minimum"]), int(part["maximum"]) + 1))}
            case "array":
                return {**part, "items": reduce(part["items"])}
            case "object" if part["properties"]:
                return {"type": "object", "properties": {k: reduce(v) for k, v in part["properties"].items()}}
        raise KeyError(part["type"])

    try:
        return reduce(schema)
    except (LookupError, RecursionError):
        return None
