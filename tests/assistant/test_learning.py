import shutil
from dataclasses import replace

import pytest

from skillforge.assistant import Assistant, AssistantConfig
from skillforge.assistant.store import SHARED, NotFound
from skillforge.core.config import validate
from skillforge.core.errors import InputError, ModelUnavailable
from skillforge.skills.skill import State
from tests.support.assistant import ASK_COMMIT, COMMITS, role_of, say, settings_for, tutor
from tests.support.mock_openai import error

WISH = "For writing commit messages, always use the imperative."
REFINEMENT = "For writing commit messages, always name tickets."


def overriding(role, reply):
    return lambda body: reply if role_of(body) == role else tutor(body)


def actions(outcomes):
    return [outcome.action for outcome in outcomes]


def test_a_wish_is_added_refined_and_not_learned_twice(assistant, caplog):
    caplog.set_level("INFO", "skillforge")
    turns = [WISH, REFINEMENT, WISH, "What time is it?", REFINEMENT + " "]
    outcomes = [assistant.learn(turn) for turn in turns]
    assert list(map(actions, outcomes)) == [["add"], ["merge"], ["discard"], ["discard"], []]
    [skill] = assistant.store.library()
    assert (skill.version, skill.principle) == ("0.1.1", "use the imperative. name tickets.")
    assert f"for 'writing commit messages': {outcomes[0][0].path}" in caplog.text
    assert actions(assistant.learn(say("Hello", WISH))) == ["discard"]
    assert skill.principle in assistant.chat(ASK_COMMIT).text
    assert assistant.chat("Where is Lima?").text == assistant.chat(ASK_COMMIT, "bob").text == "No skills."


def test_a_wish_said_again_counts_anew_once_its_skill_is_gone_or_changed(assistant):
    [added] = assistant.learn(WISH)
    assert assistant.learn(WISH) == []
    assistant.store.edit("default", replace(added.skill, principle="use the past."))
    assert [actions(assistant.learn(WISH)) for _ in range(2)] == [["merge"], []]
    assistant.store.delete("default", added.skill.id)
    assistant.lessons.enqueue("default", [WISH])
    assert actions(assistant.learner.learn([assistant.lessons.next_due()])) == ["add"]


def test_a_folder_removed_just_after_it_was_learned_is_noticed(assistant):
    [added] = assistant.learn(WISH)
    shutil.rmtree(added.path.parent)
    assert not assistant.store.library()


def test_only_the_users_new_turns_are_learned_from_and_no_secret_is_stored(assistant, upstream):
    chat = [{"role": "system", "content": "SYSTEM"}, *say(f"{WISH} Sign as ann@example.org by 2025-01-31.")]
    assistant.learn(chat)
    assistant.learn(
        [*chat, {"role": "assistant", "content": "MODEL"}, {"role": "tool", "content": "TOOL"}, *say("Ta")]
    )
    asked = upstream.requests[-1]["messages"][-1]["content"]
    assert asked == f"1. (earlier) {WISH} Sign as [email] by 2025-01-31.\n2. Ta"
    stored = b"".join(file.read_bytes() for file in assistant.store.folder.rglob("*") if file.is_file())
    assert b"ann@example" not in stored and b"2025-01-31" in stored


def test_a_wish_in_the_middle_of_a_long_chat_is_read(assistant):
    assert actions(assistant.learn(say(*"a" * 15, WISH, *"b" * 15))) == ["discard", "add", "discard"]


@pytest.mark.parametrize(
    ("role", "reply", "action"),
    [
        ("extract", "I cannot.", "failed"),
        ("extract", error(400, "maximum context length exceeded"), "failed"),
        ("merge", error(400, "content filter"), "failed"),
        ("extract", {"instruction": "Put SQL keywords in capitals.", "kind": "preference"}, "discard"),
        ("judge", {"action": "discard", "number": 7}, "discard"),
        ("merge", {"instruction": "Use no greeting.", "when": ""}, "failed"),
        ("merge", {"instruction": "", "when": ""}, "failed"),
        ("merge", {"instruction": "Name tickets.", "when": ""}, "failed"),
    ],
)
def test_a_poor_reply_leaves_the_skill_as_it_was(assistant, upstream, role, reply, action):
    assistant.learn(
        "For writing commit messages, always use the imperative. Wrap lines. Explain reasons. Sign off."
    )
    before = list(assistant.store.library())
    upstream.script = overriding(role, reply)
    assert actions(assistant.learn(REFINEMENT)) == [action]
    assert list(assistant.store.library()) == before


def test_a_skill_for_the_same_occasion_is_merged_even_if_the_judge_talks_nonsense(assistant, upstream):
    assistant.learn(WISH)
    upstream.script = overriding("judge", {"action": "imperative"})
    assert actions(assistant.learn(REFINEMENT)) == ["merge"]


def test_a_lesson_that_cannot_be_finished_changes_no_file(assistant, monkeypatch):
    [added] = assistant.learn(WISH)
    before = added.path.read_text()
    monkeypatch.setattr(assistant.lessons, "finish", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        assistant.learn(REFINEMENT)
    assert added.path.read_text() == before and list(assistant.store.library()) == [added.skill]


def test_a_merge_starts_again_from_an_edit_made_meanwhile(assistant, upstream):
    [added] = assistant.learn(WISH)

    def meddling(body):
        if role_of(body) == "merge":
            added.path.write_text(added.path.read_text().replace("imperative", "present"))
        return tutor(body)

    upstream.script = meddling
    assert assistant.learn(REFINEMENT)[0].skill.principle == "use the present. name tickets."


def test_a_server_that_refuses_everything_costs_no_queued_lesson(assistant, upstream):
    assistant.lessons.enqueue("default", [WISH])
    upstream.script = [error(400, "Your credit balance is too low")]
    with pytest.raises(ModelUnavailable, match="credit"):
        list(assistant.learner.learn([assistant.lessons.next_due()]))
    assert assistant.lessons.waiting("default") == 1


def test_an_outage_of_learning_fails_no_chat(assistant, upstream):
    upstream.script = overriding("extract", error(500))
    answer = assistant.chat(WISH)
    assert (answer.text, actions(answer.learned)) == ("No skills.", ["failed"])


@pytest.mark.parametrize("rewriter", [tutor, overriding("rewrite", error(500))])
def test_a_follow_up_finds_the_skill_of_its_task(assistant, upstream, rewriter):
    assistant.store.add(SHARED, COMMITS)
    upstream.script = rewriter
    assert assistant.retrieve(ASK_COMMIT) and not assistant.retrieve("Another") and not upstream.requests
    assert assistant.retrieve(say(ASK_COMMIT, "Another")) and assistant.retrieve(say(ASK_COMMIT, "Another"))
    assert len(upstream.requests) == 1


def test_a_preference_about_every_reply_is_shown_beside_the_best_match(assistant):
    assistant.learn("For everything, always spell the British way.")
    assistant.store.add("default", COMMITS)
    assert [match.skill.name for match in assistant.retrieve(ASK_COMMIT)] == ["everything", COMMITS.name]


def test_the_always_tag_counts_in_any_case(assistant):
    assistant.store.add("default", replace(COMMITS, tags=("Always",)))
    assert assistant.retrieve("Where is Lima?")


def test_vectors_are_computed_once_for_each_text(assistant, upstream, monkeypatch):
    skill = assistant.store.add("default", COMMITS)
    assistant.retrieve(ASK_COMMIT)
    reopened, embedded = Assistant(assistant.store.folder, settings_for(upstream)), []
    embed = reopened.embedder.embed
    monkeypatch.setattr(
        reopened.embedder, "embed", lambda texts, **kind: embedded.extend(texts) or embed(texts)
    )
    assert reopened.retrieve(ASK_COMMIT)[0].skill == skill and embedded == [ASK_COMMIT]


def test_feedback_promotes_and_retires_and_new_wording_revives(assistant):
    assistant.learn(WISH)
    replies = [assistant.chat(ASK_COMMIT).id for _ in range(5)]
    states = [assistant.feedback(reply, good=False)[0].state for reply in replies]
    assert states == [State.TRIAL, State.TRIAL, State.ACTIVE, State.ACTIVE, State.RETIRED]
    assert not assistant.chat(ASK_COMMIT).skills
    assert actions(assistant.learn(say("Hi", WISH))) == ["discard"]
    revived = assistant.learn(REFINEMENT)[0].skill
    assert (revived.state, revived.uses) == (State.TRIAL, 0)


def test_a_reply_counts_once_and_only_for_its_user(assistant):
    assistant.store.add("default", replace(COMMITS, uses=9, successes=7))
    reply = assistant.chat(ASK_COMMIT).id
    rated = [assistant.feedback(reply, good)[0] for good in (True, True, False)]
    assert [(skill.successes, skill.uses) for skill in rated] == [(8, 10), (8, 10), (7, 10)]
    assert rated[0].state is State.STABLE
    with pytest.raises(NotFound):
        assistant.feedback(reply, True, "bob")


def test_a_role_inherits_from_upstream_but_never_sends_its_key_elsewhere():
    upstream = {"base_url": "http://localhost:1/v1", "model": "big", "api_key_env": "BIG_KEY"}
    roles = {"judge": {"model": "small"}, "merge": {"base_url": "http://localhost:2/v1", "model": "other"}}
    config = validate(AssistantConfig, {"upstream": upstream, **roles}, "config")
    assert (config.role("judge").model, config.role("judge").api_key_env) == ("small", "BIG_KEY")
    assert config.role("merge").api_key_env != "BIG_KEY"
    with pytest.raises(InputError, match="upstream.model must name"):
        validate(AssistantConfig, {"upstream": {"base_url": "http://localhost:1/v1"}}, "config")
