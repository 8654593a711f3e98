"""What the teacher is asked. The stable part of each prompt comes first, so that requests share a prefix."""

_FORM = """Reply in JSON, with "name" (a few words), "principle" (what to do, in one or two sentences) and \
"when_to_apply". Give advice that holds for many tasks, and never the answer to one."""

MUTATION_FIELDS = ("name", "principle", "when_to_apply", "scope", "uses", "successes", "fitness", "failures")

MUTATION = f"""An agent was given the skill below, and still failed the episodes that follow it. \
Write a better skill, which would have prevented those failures.
{_FORM}

Skill: $name
Principle: $principle
When to apply: $when_to_apply
It is for $scope, and $successes of its $uses episodes succeeded.

$failures"""

ADDITION_FIELDS = ("scope", "known", "failures")

ADDITION = f"""An agent failed the episodes below. Write one new skill that would have prevented that.
{_FORM}

The skill is for $scope.
Skills that the agent has already: $known

$failures"""

LABEL = """The skill below was retired from an agent's library. Choose the category that best says what was \
wrong with it. Reply in JSON, with "category" one of: $categories.

Skill: $name
Principle: $principle
When to apply: $when_to_apply
Retired because $summary.

$failures"""

DISTILLATION = f"""Study the episodes of an agent below. Write one skill that tells what leads to success, \
or how to avoid a failure.
{_FORM}

The skill is for $scope.
Skills already written, which yours must not repeat: $known

$episodes"""

FAILURE_CATEGORIES = (
    "overly rigid ordering",
    "redundant with the policy",
    "factually wrong",
    "too vague to act on",
    "too narrow",
    "applied where it does not fit",
    "conflicts with another skill",
    "wastes steps",
)


def describe_scope(scope: tuple[str, ...]) -> str:
    return f"tasks of type {', '.join(scope)}" if scope else "tasks of every type"
