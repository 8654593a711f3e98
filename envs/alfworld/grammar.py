"""A game's wording, in TextWorld's template language.

`#rule#` expands a rule's first alternative whose condition holds. `{expression | query}` repeats for each
answer to the query, and `[{...}]` joins the repeats into a list.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from skillforge_envs.alfworld.logic import World

Scope = dict[str, str]
Query = tuple[tuple[str, tuple[str, ...]], ...]

_BLOCK = re.compile(r'grammar\s*::\s*"""(.*?)"""\s*;', re.DOTALL)
_ACTION = re.compile(r'^\s*action\s+([\w/-]+)\s*\{((?:[^"}]+|"[^"]*")*+)\}', re.MULTILINE)
_FIELD = re.compile(r'(template|feedback)\s*::\s*"([^"]*)"')
_SYMBOL = re.compile(r"#([^#]+)#|(\[)?\{([^|{}]+)(?:\|([^{}]+))?\}(?(2)\])|([^#\[{]+|.)")


@dataclass(frozen=True)
class Grammar:
    rules: Mapping[str, list[Mapping[str, str]]]
    actions: Mapping[str, Mapping[str, str]]
    """Each operator's `template` and `feedback`."""

    @classmethod
    def parse(cls, text: str) -> "Grammar":
        rules: dict[str, list[Mapping[str, str]]] = {}
        for block in _BLOCK.findall(text):
            rules |= json.loads("\n".join(line for line in block.split("\n") if line.lstrip()[:1] != "#"))
        actions = _ACTION.findall(_BLOCK.sub("", text))
        return cls(rules, {name.lower(): dict(_FIELD.findall(body)) for name, body in actions})


@dataclass(frozen=True)
class Narrator:
    grammar: Grammar
    names: Mapping[str, str]
    world: World

    def say(self, template: str, scope: Scope) -> str:
        parts = []
        for rule, is_list, expression, query, literal in _symbols(template):
            if literal or rule:
                parts.append(literal or self._expand(rule, scope))
                continue
            items = [self._evaluate(expression, answer) for answer in self._answers(_query(query), scope)]
            parts.append(self._listed(items, scope) if is_list else "".join(items))
        return "".join(parts)

    def _expand(self, rule: str, scope: Scope) -> str:
        for alternative in self.grammar.rules[rule]:
            if next(self._answers(_query(alternative.get("condition", "")), scope), None) is not None:
                return self.say(alternative["rhs"], scope)
        raise ValueError(f"no alternative of the rule #{rule}# applies")

    def _listed(self, items: list[str], scope: Scope) -> str:
        if len(items) < 2:
            return items[0] if items else self._expand("list_empty", scope)
        all_but_last = self._expand("list_separator", scope).join(items[:-1])
        return all_but_last + self._expand("list_last_separator", scope) + items[-1]

    def _answers(self, query: Query, scope: Scope) -> Iterator[Scope]:
        """In the order of the ids, which is the order of every list. Two variables never share an object."""
        if not query:
            yield scope
            return
        predicate, variables = query[0]
        for row in self.world[predicate].matching([scope.get(variable) for variable in variables]):
            new = {
                variable: value
                for variable, value in zip(variables, row, strict=True)
                if variable not in scope
            }
            if not any(value in scope.values() for value in new.values()):
                yield from self._answers(query[1:], scope | new)

    def _evaluate(self, expression: str, scope: Scope) -> str:
        if expression.startswith("#"):
            return self.say(expression, scope)
        text = ""
        for variable, field in _terms(expression):
            if not variable:
                text += field
            elif field in ("name", ""):
                text += self.names[scope[variable]]
            else:
                text += {"id": scope[variable], "indefinite": "a", "definite": "the"}[field]
        return text


@lru_cache(maxsize=1024)
def _symbols(template: str) -> list[tuple[str, ...]]:
    return [
        (rule, is_list, expression.strip(), query, literal)
        for rule, is_list, expression, query, literal in _SYMBOL.findall(template.lstrip())
    ]


@lru_cache(maxsize=1024)
def _query(text: str) -> Query:
    """`holds(a:agent, o:object) & ...`, without the types, which the predicates imply."""
    return tuple(
        (predicate, tuple(argument.partition(":")[0].strip() for argument in arguments.split(",")))
        for predicate, arguments in re.findall(r"(\w+)\(([^)]*)\)", text)
    )


@lru_cache(maxsize=1024)
def _terms(expression: str) -> list[tuple[str, str]]:
    """The parts of `o.indefinite + ' ' + o.name`, as (variable, field) or ("", text)."""
    # No field is ever empty, so of `a or b` only `a` counts.
    tokens = re.findall(r"'([^']*)'|(\w+)(?:\.(\w+))?", expression.partition(" or ")[0])
    return [(variable, field or text) for text, variable, field in tokens]
