"""Skills for an agent with tools: what the teacher reads, and how its calls become a procedure."""

import json

import pytest

from skillforge.core.types import Episode, Task, ToolCall, Turn
from skillforge.forge import Forge, ForgeConfig
from skillforge.forge.transcripts import transcribe
from skillforge.skills.library import Library
from tests.support.forging import Teacher

TASK = Task("brew", "Brew a pot of tea.")
STEPS = ("fill_kettle", "boil_water", "pour_water")


def tool(name):
    litres = {"litres": {"description": f"How much to {name[:4]}."}}
    return {"name": name, "description": f"Does {name}.", "parameters": {"properties": litres}}


def play(skills=(), steps=STEPS, tools=None):
    """The policy makes the calls that its skills name, and is told of the last step that is missing."""
    shown = " ".join(each.principle for each in skills)
    made = [name for name in steps if name in shown] or [steps[-1]]
    missing = [name for name in steps if name not in made]
    prompt = json.dumps([{"role": "tools", "content": tools or [tool(name) for name in steps]}])
    turn = Turn(TASK.text, " ".join(made), calls=tuple(ToolCall(name, {}) for name in made), prompt=prompt)
    feedback = f"It needs {missing[-1]}." if missing else ""
    return Episode(TASK, not missing, tuple(each.id for each in skills), (turn,), feedback=feedback)


def teach(steps, write=None, cycles=6):
    def read_past_the_briefing(request):
        told = request.messages[-1]["content"].partition("Task: ")[2]
        calls = [{"tool": name, "given": ""} for name in steps if name in told]
        return json.dumps({"cause": "", "calls": calls, "name": "Tea", "principle": ""})

    teacher = Teacher(write or read_past_the_briefing)
    forge = Forge(Library(), ForgeConfig(failure_categories=()), teacher=teacher, top_k=1, retrieval="text")
    forge.record([play(steps=steps)])
    for cycle in range(1, cycles + 1):
        forge.cycle(4 * cycle, play=lambda probes: [play(each.skills, steps) for each in probes])
    return forge.library.living(), [request for batch in teacher.batches for request in batch]


def test_a_procedure_grows_by_the_error_that_each_draft_meets():
    (skill,), requests = teach(STEPS)
    assert skill.principle == "First call fill_kettle. Then call boil_water. Then call pour_water."
    assert len(requests) == 2 and "It needs fill_kettle." in requests[1].messages[-1]["content"]


def test_a_failure_that_always_meets_a_new_error_is_given_up():
    skills, requests = teach(tuple(f"step_{letter}" for letter in "abcdefghij"), cycles=9)
    assert not skills and len(requests) == 3


def test_the_teacher_reads_the_task_once_and_the_definitions_of_the_tools_that_were_called():
    _, (request,) = teach(STEPS, cycles=1)
    told = request.messages[-1]["content"]
    assert told.count(TASK.text) == 1 and "fill_kettle(litres)" in told and "Does fill_kettle" not in told
    assert "pour_water: Does pour_water. litres: How much to pour." in told
    assert list(request.schema["properties"])[:2] == ["cause", "calls"]


def test_advice_follows_the_calls_and_no_call_adds_a_line():
    calls = [{"tool": name, "given": "one\nlitre."} for name in STEPS[:2]]
    said = json.dumps({"calls": calls, "name": "Tea", "principle": "End with pour_water."})
    (skill,), _ = teach(STEPS, lambda request: said)
    first, second = skill.principle.splitlines()
    assert first == "First call fill_kettle with one litre. Then call boil_water with one litre."
    assert second == "End with pour_water."


@pytest.mark.parametrize("parameters", [None, {}, {"properties": None}, {"properties": {"litres": True}}])
def test_a_tool_with_an_odd_schema_is_still_described(parameters):
    odd = {"name": "pour_water", "description": "Pours.", "parameters": parameters}
    assert transcribe(play(tools=[odd]), 1500).tools == ("pour_water: Pours.",)
