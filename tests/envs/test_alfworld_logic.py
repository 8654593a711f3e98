"""The solver against the definition of truth, on forms that the sample games do not all use."""

from hypothesis import given
from hypothesis import strategies as st

from skillforge_envs.alfworld.pddl import parse_domain, parse_problem

OBJECTS = {"t": ["a", "b"], "u": ["c"], "none": [], "object": ["a", "b", "c"]}
terms = st.sampled_from(["?x", "?y", "a", "c"])
atoms = st.tuples(st.sampled_from(["p", "q", "="]), terms, terms)
declarations = st.tuples(st.sampled_from(["?x", "?y"]), st.just("-"), st.sampled_from(list(OBJECTS)))
conditions = st.recursive(
    atoms,
    lambda inner: (
        st.tuples(st.just("not"), inner)
        | st.tuples(st.sampled_from(["and", "or", "imply"]), inner, inner)
        | st.tuples(st.sampled_from(["exists", "forall"]), declarations, inner)
    ),
    max_leaves=8,
)
worlds = st.sets(st.tuples(st.sampled_from("pq"), st.sampled_from("abc"), st.sampled_from("abc")))


def written(tree):
    return tree if isinstance(tree, str) else f"({' '.join(map(written, tree))})"


def true(tree, facts, values):
    head, *rest = tree
    if head in ("exists", "forall"):
        (variable, _, kind), body = rest
        cases = [true(body, facts, values | {variable: value}) for value in OBJECTS[kind]]
        return any(cases) if head == "exists" else all(cases)
    if head in ("p", "q", "="):
        left, right = (values.get(term, term) for term in rest)
        return left == right if head == "=" else (head, left, right) in facts
    parts = [true(part, facts, values) for part in rest]
    return {"and": all(parts), "or": any(parts), "not": not parts[0], "imply": parts[-1] >= parts[0]}[head]


def load(precondition, effect, facts):
    action = f"(:action act :parameters (?x - t ?y) :precondition {precondition} :effect {effect})"
    domain = parse_domain(f"(define (domain d) (:types t u none) {action})")
    init = " ".join(map(written, facts))
    world, _ = parse_problem(
        f"(define (problem p) (:objects a b - t c - u) (:init {init}) (:goal (and)))", domain
    )
    return domain.operators[0], world


@given(conditions, worlds)
def test_an_operator_applies_exactly_where_its_precondition_is_true(condition, facts):
    operator, world = load(written(condition), "(done)", facts)
    found = {tuple(binding[v] for v in operator.parameters) for binding in operator.applicable(world)}
    assert found == {(x, y) for x in "ab" for y in "abc" if true(condition, facts, {"?x": x, "?y": y})}


def test_conditional_effects_all_read_the_world_before_the_move():
    flip = "(forall (?z - t) (and (when (on ?z) (not (on ?z))) (when (not (on ?z)) (on ?z))))"
    operator, world = load("()", flip, [("on", "a")])
    changes = operator.changes(world, next(operator.applicable(world)))
    assert world.changed(*changes)["on"].rows == {("b",)} and world["on"].rows == {("a",)}
