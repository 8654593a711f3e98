"""Reading a game's rules and starting state: typed PDDL with quantifiers and conditional effects.

Anything else raises `ValueError`, so that a game is never played by the wrong rules.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from skillforge.core.files import MAX_DEPTH
from skillforge_envs.alfworld.logic import (
    And,
    Atom,
    Binding,
    Condition,
    Exists,
    Fact,
    Not,
    Or,
    Relation,
    Row,
    Variable,
    World,
)

Tree = list[Any]
Scope = Mapping[str, Variable]


@dataclass(frozen=True)
class Effect:
    atom: Atom
    adds: bool
    when: tuple[Condition, ...] = ()
    for_all: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: tuple[Variable, ...]
    precondition: And
    effects: tuple[Effect, ...]

    def applicable(self, world: World) -> Iterator[Binding]:
        for partial in self.precondition.solve(world, {}):
            for binding in world.ground(self.parameters, partial):
                if not self._is_futile(binding):
                    yield binding

    def _is_futile(self, binding: Binding) -> bool:
        """TextWorld's planner drops a move that could change nothing in any state: going to where one is."""
        if any(effect.when or effect.for_all for effect in self.effects):
            return False
        added = {effect.atom.fact(binding) for effect in self.effects if effect.adds}
        return all(effect.atom.fact(binding) in added for effect in self.effects) and added <= {
            part.fact(binding) for part in self.precondition.parts if isinstance(part, Atom)
        }

    def changes(self, world: World, binding: Binding) -> tuple[set[Fact], set[Fact]]:
        """The facts removed, and those added."""
        removed: set[Fact] = set()
        added: set[Fact] = set()
        for effect in self.effects:
            for full in world.ground(effect.for_all, binding):
                if all(condition.holds(world, full) for condition in effect.when):
                    (added if effect.adds else removed).add(effect.atom.fact(full))
        return removed - added, added


@dataclass(frozen=True)
class Domain:
    supertypes: Mapping[str, str]
    constants: tuple[tuple[str, str], ...]
    operators: tuple[Operator, ...]


@lru_cache(maxsize=8)
def parse_domain(text: str) -> Domain:
    sections = _sections(
        text, {":requirements", ":types", ":constants", ":predicates", ":functions", ":action"}
    )
    actions = [(s[1], dict(zip(s[2::2], s[3::2], strict=True))) for s in sections if s[0] == ":action"]
    scopes = [_declare(parts.get(":parameters", [])) for _, parts in actions]
    effects = [
        tuple(_effects(parts[":effect"], scope)) for (_, parts), scope in zip(actions, scopes, strict=True)
    ]
    changing = frozenset(effect.atom.predicate for some in effects for effect in some)
    operators = []
    for (name, parts), scope, some in zip(actions, scopes, effects, strict=True):
        condition = _condition(parts.get(":precondition", []), scope, changing)
        conjunction = condition if isinstance(condition, And) else And([condition])
        operators.append(Operator(name, tuple(scope.values()), conjunction, some))
    named = {section[0]: section[1:] for section in sections}
    supertypes, constants = _typed(named.get(":types", [])), _typed(named.get(":constants", []))
    return Domain(dict(supertypes), tuple(constants), tuple(operators))


def parse_problem(text: str, domain: Domain) -> tuple[World, Condition]:
    """The starting world and the goal."""
    sections = _sections(text, {":domain", ":requirements", ":objects", ":init", ":goal", ":metric"})
    named = {section[0]: section[1:] for section in sections}
    objects: dict[str, set[str]] = {"object": set()}
    for name, kind in (*domain.constants, *_typed(named[":objects"])):
        objects["object"].add(name)
        while name not in objects.setdefault(kind, set()):
            objects[kind].add(name)
            kind = domain.supertypes.get(kind, "object")
    rows: dict[str, list[Row]] = {}
    for predicate, *arguments in named[":init"]:
        if predicate not in ("=", "not"):
            rows.setdefault(predicate, []).append(tuple(arguments))
    rows["="] = [(name, name) for name in objects["object"]]
    world = World(
        {kind: frozenset(names) for kind, names in objects.items()},
        {predicate: Relation(some) for predicate, some in rows.items()},
    )
    return world, _condition(named[":goal"][0], {})


def _sections(text: str, supported: set[str]) -> list[Tree]:
    stack: list[Tree] = [[]]
    for token in re.sub(";.*", "", text).lower().replace("(", " ( ").replace(")", " ) ").split():
        if token == "(":
            stack.append([])
            if len(stack) > MAX_DEPTH:
                raise ValueError(f"PDDL nested deeper than the limit of {MAX_DEPTH} levels")
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
    if len(stack) != 1 or len(stack[0]) != 1:
        raise ValueError("unbalanced parentheses in its PDDL")
    sections = stack[0][0][2:]
    for section in sections:
        if section[0] not in supported:
            raise ValueError(f"the PDDL section {section[0]} needs env.engine=textworld")
    return sections


def _typed(words: list[str]) -> Iterator[tuple[str, str]]:
    """`a b - t c` declares a and b of type t, and c of type object.

    ALFWorld's rules have a stray comma, `?l - location,`. That type has no objects, which is why an object
    can be examined only while it is held. TextWorld reads it so, and so must we.
    """
    names: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "-":
            kind = next(rest, "object")
            yield from ((name, kind) for name in names)
            names = []
        else:
            names.append(word)
    yield from ((name, "object") for name in names)


def _declare(words: list[str]) -> dict[str, Variable]:
    return {name: Variable(name.removeprefix("?"), kind) for name, kind in _typed(words)}


def _atom(tree: Tree, scope: Scope) -> Atom:
    if not all(isinstance(word, str) for word in tree):
        raise ValueError(f"the PDDL form ({tree[0]} ...) needs env.engine=textworld")
    return Atom(tree[0], [scope[word] if word.startswith("?") else word for word in tree[1:]])


def _condition(tree: Tree, scope: Scope, changing: frozenset[str] = frozenset()) -> Condition:
    match tree or ["and"]:
        case ["and", *parts]:
            return And([_condition(part, scope, changing) for part in parts], changing)
        case ["or", *parts]:
            return Or([_condition(part, scope, changing) for part in parts])
        case ["not", inner]:
            return Not(_condition(inner, scope, changing))
        case ["imply", premise, conclusion]:
            return _condition(["or", ["not", premise], conclusion], scope, changing)
        case ["exists", declared, body]:
            own = _declare(declared)
            return Exists(list(own.values()), _condition(body, {**scope, **own}, changing))
        case ["forall", declared, body]:
            return _condition(["not", ["exists", declared, ["not", body]]], scope, changing)
    return _atom(tree, scope)


def _effects(
    tree: Tree, scope: Scope, when: tuple[Condition, ...] = (), for_all: tuple[Variable, ...] = ()
) -> Iterator[Effect]:
    match tree:
        case ["and", *parts]:
            for part in parts:
                yield from _effects(part, scope, when, for_all)
        case ["when", condition, body]:
            yield from _effects(body, scope, (*when, _condition(condition, scope)), for_all)
        case ["forall", declared, body]:
            own = _declare(declared)
            yield from _effects(body, {**scope, **own}, when, (*for_all, *own.values()))
        case ["increase", *_]:
            pass  # Costs matter only to a planner.
        case ["not", inner]:
            yield Effect(_atom(inner, scope), False, when, for_all)
        case _:
            yield Effect(_atom(tree, scope), True, when, for_all)
