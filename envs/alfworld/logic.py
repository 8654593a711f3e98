"""A world as a set of facts, and conditions that are solved against it like database queries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

Row = tuple[str, ...]
Fact = tuple[str, Row]


@dataclass(frozen=True, eq=False)
class Variable:
    """Equal only to itself, so an inner `?x` never meets an outer one."""

    name: str
    type: str


Term = Variable | str
Binding = dict[Variable, str]


class Relation:
    """The rows of one predicate. It never changes, so its indexes serve every world that holds it."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = frozenset(rows)
        self._indexes: dict[int, dict[str, list[Row]]] = {}

    def matching(self, pattern: Sequence[str | None]) -> list[Row]:
        """The rows that fit, sorted. None fits anything."""
        if None not in pattern:
            return [row] if (row := tuple(pattern)) in self.rows else []  # type: ignore[list-item]
        known = [(place, value) for place, value in enumerate(pattern) if value is not None]
        if not known:
            return sorted(self.rows)
        place, value = known.pop()
        if place not in self._indexes:
            self._indexes[place] = {}
            for fact in sorted(self.rows):
                self._indexes[place].setdefault(fact[place], []).append(fact)
        rows = self._indexes[place].get(value, [])
        return [fact for fact in rows if all(fact[p] == v for p, v in known)] if known else rows


_EMPTY = Relation()


@dataclass(frozen=True)
class World:
    objects: Mapping[str, frozenset[str]]
    """By type, subtypes included."""
    relations: Mapping[str, Relation]

    def __getitem__(self, predicate: str) -> Relation:
        return self.relations.get(predicate, _EMPTY)

    def changed(self, removed: Iterable[Fact], added: Iterable[Fact]) -> "World":
        """A new world, which shares the relations that stay. A fact both removed and added holds."""
        rows: dict[str, set[Row]] = {}
        for facts, change in ((removed, set.discard), (added, set.add)):
            for predicate, row in facts:
                if predicate not in rows:
                    rows[predicate] = set(self[predicate].rows)
                change(rows[predicate], row)
        return World(self.objects, {**self.relations, **{name: Relation(new) for name, new in rows.items()}})

    def ground(self, variables: Iterable[Variable], binding: Binding) -> Iterator[Binding]:
        """Every way to give the unbound variables an object of their type."""
        free = [variable for variable in variables if variable not in binding]
        for values in product(*(self.objects.get(variable.type, ()) for variable in free)):
            yield binding | dict(zip(free, values, strict=True))


class Condition:
    variables: frozenset[Variable]
    """The free ones."""

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        """The extensions of `binding` under which this holds. A variable left unbound may be anything."""
        raise NotImplementedError

    def holds(self, world: World, binding: Binding) -> bool:
        return next(self.solve(world, binding), None) is not None


class Atom(Condition):
    def __init__(self, predicate: str, terms: Sequence[Term]) -> None:
        self.predicate, self.terms = predicate, terms
        self.variables = frozenset(term for term in terms if isinstance(term, Variable))

    def fact(self, binding: Binding) -> Fact:
        return self.predicate, tuple(
            [term if isinstance(term, str) else binding[term] for term in self.terms]
        )

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        pattern = [term if isinstance(term, str) else binding.get(term) for term in self.terms]
        for row in world[self.predicate].matching(pattern):
            extended = dict(binding)
            for term, value in zip(self.terms, row, strict=True):
                if isinstance(term, Variable) and (
                    extended.setdefault(term, value) != value or value not in world.objects.get(term.type, ())
                ):
                    break
            else:
                yield extended


class Not(Condition):
    def __init__(self, inner: Condition) -> None:
        self.inner, self.variables = inner, inner.variables

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        return (full for full in world.ground(self.variables, binding) if not self.inner.holds(world, full))


class Exists(Condition):
    def __init__(self, own: Sequence[Variable], body: Condition) -> None:
        self.own, self.body = own, body
        self.variables = body.variables.difference(own)

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        if all(world.objects.get(variable.type) for variable in self.own):
            yield from self.body.solve(world, binding)


class Or(Condition):
    def __init__(self, parts: Sequence[Condition]) -> None:
        self.parts = parts
        self.variables = frozenset().union(*(part.variables for part in parts))

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        for part in self.parts:
            yield from part.solve(world, binding)


class And(Condition):
    def __init__(self, parts: Sequence[Condition], changing: frozenset[str] = frozenset()) -> None:
        """The parts are joined narrowest first. Predicates in `changing` tend to have the fewest rows."""
        self.parts: list[Condition] = []
        self.variables = frozenset()

        def breadth(part: Condition) -> tuple[bool, ...]:
            if not isinstance(part, Atom):
                return not part.variables <= self.variables, True
            anchored = any(isinstance(term, str) or term in self.variables for term in part.terms)
            return not part.variables <= self.variables, False, not anchored, part.predicate not in changing

        waiting = list(parts)
        while waiting:
            self.parts.append(min(waiting, key=breadth))
            waiting.remove(self.parts[-1])
            self.variables |= self.parts[-1].variables

    def solve(self, world: World, binding: Binding) -> Iterator[Binding]:
        bindings = [binding]
        for part in self.parts:
            bindings = [extended for partial in bindings for extended in part.solve(world, partial)]
            if not bindings:
                break
        return iter(bindings)
