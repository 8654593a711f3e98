"""The teacher's prompts, whose stable part comes first."""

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

_AIM = "An agent failed a task. Write the skill that solves every task of that kind. Reply in JSON:"
_END = """"when_to_apply": a few words.
"replaces": the numbers of any lines of its skills that yours corrects."""

LESSON = f"""{_AIM}
"name": the kind of task.
"principle": the exact rule or steps, in general terms. Leave it empty if there is nothing to teach.
{_END}"""

SOLVING = """
"solution": the reply to the last task, by your principle, that gives exactly what the feedback asks for."""

TOOL_LESSON = f"""{_AIM}
"cause": the calls that were missing or wrong, by the errors and by each part of the feedback.
"calls": every call that such a task needs, from first to last. Give an argument exactly if it is always the \
same, and otherwise say where it comes from.
"name": the kind of task.
"principle": empty, unless there is a rule that is no call.
{_END}"""

ONE_REPLY_LESSONS = (
    (
        "Task: A tank holds 40 litres and leaks 6. What is the loss?\nFeedback: The right answer is 15.0.",
        {
            "name": "Loss from a leak",
            "principle": "Loss = Amount leaked / Amount held × 100",
            "solution": "6 / 40 * 100",
            "when_to_apply": "Leaks.",
            "replaces": [],
        },
    ),
    (
        "Task: My parcel is not here yet.\nFeedback: The right answer is parcel_tracking.",
        {
            "name": "Late parcels",
            "principle": 'Answer with exactly "parcel_tracking".',
            "solution": "parcel_tracking",
            "when_to_apply": "Where an order is.",
            "replaces": [],
        },
    ),
)
"""A small teacher writes vague prose unless it is shown replies of the kind that is wanted."""

TOOL_LESSONS = (
    (
        "Its tools: find_id(name), log_in(remember), scan(parts), send(file, to)\n\n"
        'Task: Send plan.pdf to team 7.\nAction: send(file="plan.pdf", to="team 7")\n'
        "Observation: Error: log in first.\nThe episode failed.\n"
        "Feedback: It was not sent. Its text and images must be scanned.\n\n"
        "send: Sends a file. to: The id of the receiver.",
        {
            "cause": "The error asks for log_in. The feedback asks for scan. send needs an id, from find_id.",
            "calls": [
                {"tool": "log_in", "given": "remember=false"},
                {"tool": "scan", "given": 'parts=["text", "images"]'},
                {"tool": "find_id", "given": "the receiver's name"},
                {"tool": "send", "given": "the file and that id"},
            ],
            "name": "Sending a file",
            "principle": "",
            "when_to_apply": "Sending a file.",
            "replaces": [],
        },
    ),
)

SEVERAL_STEP_LESSONS = (
    (
        'Task: Send plan.pdf to team 7.\nAction: send(file="plan.pdf", to="team 7")\n'
        "Observation: Error: no such id. Use find_id.\nThe episode failed.",
        {
            "name": "Sending a file",
            "principle": "First call find_id with the name. Then call send with the file and that id.",
            "when_to_apply": "Sending a file to someone.",
            "replaces": [],
        },
    ),
)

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

$failures"""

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
