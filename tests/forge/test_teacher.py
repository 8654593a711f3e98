from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillforge.core.errors import InputError, ModelUnavailable, RunStopped
from skillforge.core.types import Episode, Task, Turn
from skillforge.forge import Forge, ForgeConfig
from skillforge.forge.distill import distill
from skillforge.forge.gate import refusal
from skillforge.forge.transcripts import transcribe
from skillforge.llm.client import OpenAIChat
from skillforge.llm.config import ChatConfig
from skillforge.skills.skill import State
from tests.support.forging import Teacher, draft, group, kinds, library, paper, skill
from tests.support.mock_openai import completion, error, mock_openai
from tests.support.real_server import real_server


def ready(teacher, **settings):
    """A forge whose one skill is in the mutation band."""
    forge = Forge(library(skill("a", scope=("fetch",))), paper(**{"gate": True} | settings), teacher=teacher)
    for number in range(5):
        forge.record(group(number, ["a"], 4, task_type="fetch"))
    return forge


def client(server):
    return OpenAIChat(ChatConfig(model=server.model, base_url=server.base_url, retries=0))


def prompt_of(request):
    return request.messages[-1]["content"]


def test_a_server_sees_real_failures_and_its_child_is_shown():
    with mock_openai([f"<think>Hm.</think>```json\n{draft('Open the blue door.')}\n```"]) as server:
        forge = ready(client(server), failures_shown=2)
        (event,) = forge.cycle(10)
    sent = server.requests[0]["messages"]
    prompt = sent[0]["content"]
    for part in ("Follow a.", "20 of its 40", "Deliver parcel 4.", "You are in a hall.", "open the red door"):
        assert part in prompt
    assert prompt.count("The episode failed.") == 2
    assert (event.kind, event.evidence["request"], event.evidence["prompt_tokens"]) == ("mutated", sent, 7)
    child = forge.library[event.skill]
    assert (child.principle, child.state, child.parent) == ("Open the blue door.", State.TRIAL, "a")
    assert child in forge.assign(Task("t", "Go.", "fetch"), 1)[0].skills


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (error(500), "no_reply"),
        (completion("", "length"), "unusable"),
        ("I cannot help.", "unusable"),
        ({"name": "No principle", "principle": " ", "when_to_apply": ""}, "unusable"),
        (draft("follow A!"), "near_copy"),
    ],
)
def test_a_bad_reply_costs_that_child_only(reply, reason):
    with mock_openai([reply]) as server:
        forge = ready(client(server), gate=True)
        (event,) = forge.cycle(10)
    assert (event.kind, event.skill, event.reason) == ("mutation_failed", "a", reason)
    assert len(forge.library) == 1
    forge.check_teacher()


def test_three_silent_cycles_in_a_row_stop_the_run_after_their_events():
    silence = ModelUnavailable("down")
    replies = iter([silence, silence, "unusable", silence, silence, silence, draft("Wait here.")])
    forge = ready(Teacher(lambda request: next(replies)))
    for step in range(1, 7):
        forge.check_teacher()
        assert kinds(forge.cycle(step), "mutation_failed") == ["a"]
    other_process = Forge(library())
    other_process.load_state_dict(forge.state_dict())
    for each in (forge, other_process):
        with pytest.raises(RunStopped, match="3 cycles in a row"):
            each.check_teacher()

    assert kinds(forge.cycle(7), "mutated")
    forge.check_teacher()


@pytest.mark.slow
def test_a_real_server_answers_a_cycle():
    with real_server() as (base_url, model):
        teacher = OpenAIChat(ChatConfig(model=model, base_url=base_url, max_tokens=48, retries=0))
        (event,) = ready(teacher, failures_shown=1).cycle(10)
    # This server enforces no schema, and its model is too small to be sure of keeping to one.
    assert event.evidence["verdict"] in ("accepted", "unusable")
    assert event.evidence["reply"]
    assert event.evidence["prompt_tokens"] > 100


@pytest.mark.slow
def test_a_local_model_writes_a_child():
    from skillforge.engine.chat import open_chat

    teacher = open_chat(ChatConfig(model="HuggingFaceTB/SmolLM2-135M-Instruct"))
    forge = ready(teacher, failures_shown=1, max_child_chars=100, gate=False)
    (event,) = forge.cycle(10)
    assert event.kind == "mutated"
    assert 0 < len(forge.library[event.skill].principle) <= 100


def test_the_prompt_can_be_replaced_and_its_values_stay_text():
    teacher = Teacher()
    parent = skill("a", principle="Pay $failures {now}.", uses=10, successes=5)
    Forge(library(parent), paper(mutation_prompt="$$ $principle $fitness"), teacher=teacher).cycle(10)
    assert prompt_of(teacher.batches[0][0]) == "$ Pay $failures {now}. 0.50"


@pytest.mark.parametrize(
    ("reply", "label"),
    [({"category": "Too Long "}, "too long"), ({"category": "other"}, None), (error(500), None)],
)
def test_a_retirement_is_labelled_from_the_users_list(reply, label):
    config = paper(failure_categories=("wrong", "too long"))
    with mock_openai([reply]) as server:
        (event,) = Forge(library(skill("a", uses=60)), config, teacher=client(server)).cycle(10)
    assert event.evidence["failure_category"] == label
    assert event.evidence["labelled_by"] == ("model:mock" if label else None)


def test_append_only_adds_for_the_weakest_type_from_fresh_failures():
    teacher = Teacher()
    forge = Forge(library(), ForgeConfig(append_only=True, max_mutations=2), teacher=teacher)
    for number, (task_type, successes) in enumerate([("easy", 7), ("hard", 1), ("fair", 4), ("solved", 8)]):
        forge.record(group(number, [], successes, task_type=task_type))
    added = [forge.library[each] for each in kinds(forge.cycle(10), "added")]
    assert [(each.scope, each.parent) for each in added] == [(("hard",), None), (("fair",), None)]
    assert "Deliver parcel 1." in prompt_of(teacher.batches[0][0])
    assert not kinds(forge.cycle(20), "added")


RULE = "For a glass parcel, always take the red door and then ring twice."


@pytest.mark.parametrize(
    ("principle", "code"),
    [
        (RULE.upper(), "near_copy"),
        (RULE.replace("always", "you must always"), "near_copy"),
        (RULE.replace("red", "blue"), None),
        (RULE.replace("ring", "never ring"), None),
        ("Go on and on. " * 30, "too_long"),
        ("door door door door door go go", "malformed"),
        ("...", "malformed"),
        ("Answer NEW-YORK when asked.", "leaks_answer"),
        ("Ask the new yorker, and say yes.", None),
        ("答案是北京", "leaks_answer"),
    ],
)
def test_the_gate(principle, code):
    retired = skill("old", principle=RULE, state=State.RETIRED)
    verdict = refusal(skill("new", principle=principle), [retired], ["New York", "yes", "", "北京"], 200)
    assert (verdict and verdict[0]) == code


def test_the_gate_knows_the_answers_of_the_failures_shown_unless_it_is_off():
    for gate, verdict in ((True, "leaks_answer"), (False, "accepted")):
        forge = ready(Teacher(lambda request: draft("Reply with Oslo.")), gate=gate)
        forge.record(
            replace(each, task=Task("q", "Which?", answers=("Oslo",))) for each in group(9, ["a"], 4)
        )
        assert forge.cycle(10)[0].evidence["verdict"] == verdict


@given(st.integers(0, 60), st.integers(0, 3000), st.integers(0, 3000), st.integers(100, 2000))
def test_a_transcript_keeps_its_limit_its_task_and_its_end(turns, width, task_width, limit):
    steps = tuple(Turn("o\n" * width, f"act {n}") for n in range(turns))
    text = transcribe(Episode(Task("t", "Find" + "x" * task_width), False, turns=steps), limit).text
    assert len(text) <= limit
    assert text.startswith("Task: Find")
    assert text.endswith(f"Action: act {turns - 1}\nThe episode failed." if turns else "failed.")


def test_distillation_writes_general_and_typed_skills_from_training_episodes():
    teacher = Teacher()
    episodes = group(0, [], 4, task_type="fetch") + group(1, [], 0, task_type="clean")
    bank = distill(
        episodes + group(2, [], 4, task_type="secret", stage="eval"), teacher, general=2, per_type=1
    )
    assert [each.scope for each in bank] == [(), (), ("clean",), ("fetch",)]
    assert {(each.state, each.generation, each.uses) for each in bank} == {(State.ACTIVE, 0, 0)}
    general, clean, fetch = map(prompt_of, teacher.batches[0])
    assert all("succeeded." in prompt and "failed." in prompt for prompt in (general, fetch))
    assert "parcel 0" not in clean
    assert "parcel 2" not in general
    assert "repeat: Better" in prompt_of(teacher.batches[1][0])


def test_distillation_drops_copies_and_says_when_nothing_is_left():
    episodes = group(0, [], 4)
    assert len(distill(episodes, Teacher(lambda request: draft("Look first.")))) == 1
    with pytest.raises(RunStopped, match="8 unusable"):
        distill(episodes, Teacher(lambda request: "No."))
    with pytest.raises(InputError, match="no training episodes"):
        distill([], Teacher())
