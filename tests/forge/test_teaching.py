"""The cycle that writes skills: which failures it takes, what the teacher reads, and how a draft is tried."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skillforge.core.protocols import ChatReply
from skillforge.core.types import Episode, Task, Turn
from skillforge.forge import Forge, ForgeConfig, backlog
from skillforge.forge.lesson import NoChange, lesson
from skillforge.forge.transcripts import Transcript
from skillforge.skills.library import Library
from skillforge.skills.retrieval import TypeRetriever
from skillforge.skills.skill import State
from tests.support.forging import Teacher, kinds, library, skill

KEYS = {"gate": "brass key", "vault": "iron wheel", "hatch": "long pole"}
WORDS = {
    "gate": "swing the garden gate wide",
    "vault": "unseal our bank vault",
    "hatch": "lift that roof hatch",
}


class Doors:
    """A task is won with a skill that names its key. The teacher's solution is right if it is the key."""

    def __init__(self, write, seeds=(), told=None, **options):
        self.teacher, self.probes, self.told = Teacher(write), [], told
        config = ForgeConfig(failure_categories=(), **options.pop("config", {}))
        options = {"top_k": 1, "retrieval": "text"} | options
        self.forge = Forge(Library(seeds), config, teacher=self.teacher, **options)

    def episode(self, task_id, skills=(), reply=None, **place):
        door, number = task_id.split("-")
        shown = " ".join(each.principle for each in skills)
        reply = reply or (KEYS[door] if KEYS[door] in shown and f"never a {door}" not in shown else "a kick")
        prompt = json.dumps([{"role": "system", "content": "You open doors quietly."}])
        task, ids = Task(task_id, f"{WORDS[door]} {number}"), tuple(each.id for each in skills)
        told = self.told or f"It takes the {KEYS[door]}."
        turn = Turn("", reply, prompt=prompt)
        return Episode(task, reply == KEYS[door], ids, (turn,), feedback=told, **place)

    def play(self, *task_ids, skills=()):
        self.forge.record(self.episode(each, skills, group=n) for n, each in enumerate(task_ids))

    def cycle(self, step=4):
        def replay(probes):
            self.probes += probes
            return [self.episode(each.task_id, each.skills, each.reply) for each in probes]

        return self.forge.cycle(step, play=replay)

    @property
    def asked(self):
        return [request.messages[-1]["content"] for batch in self.teacher.batches for request in batch]


def key_of(request):
    return re.findall(r"It takes the ([\w ]+)", request.messages[-1]["content"])[-1]


def reply(principle, solution="", replaces=(), **fields):
    return json.dumps(
        {"name": "Doors", "principle": principle, "solution": solution, "replaces": replaces} | fields
    )


def sound(request):
    return reply(f"Use the {key_of(request)}.", key_of(request))


def refusals(events):
    return [event.reason for event in events if event.kind == "mutation_failed"]


def test_alike_failures_share_one_request_and_the_largest_group_comes_first():
    doors = Doors(sound, config={"max_mutations": 2})
    doors.play("hatch-1", "gate-1", "gate-2", "vault-1", "vault-2", "vault-3")
    added = kinds(doors.cycle(), "added")
    assert [doors.forge.library[each].principle for each in added] == [
        "Use the iron wheel.",
        "Use the brass key.",
    ]
    assert len(kinds(doors.cycle(8), "added")) == 1 and len(doors.asked) == 3


def test_the_teacher_reads_the_instructions_the_skills_text_and_the_nearest_success():
    old = skill("old", principle="At a gate, push.\nThen wait.")
    doors = Doors(sound, [old])
    doors.forge.record(
        [doors.episode("gate-7", reply="brass key"), doors.episode("vault-8", reply="iron wheel", group=1)]
    )
    doors.play("gate-1", skills=[old])
    doors.cycle()
    (asked,) = doors.asked
    assert "You open doors quietly." in asked and "[1] At a gate, push.\n[2] Then wait." in asked
    assert "wide 7\nAction: brass key\nThe episode succeeded" in asked and "vault" not in asked


def test_a_failure_for_want_of_a_withheld_skill_costs_no_request():
    right = skill("right", principle="At a garden gate, use the brass key.")
    doors = Doors(sound, [right])
    doors.forge.record([doors.episode("gate-1", withheld=("right",))])
    assert not doors.cycle() and not doors.asked
    assert [probe.skills[0].id for probe in doors.probes] == ["right"]


def test_a_skill_that_retrieval_missed_adopts_the_task_with_no_request():
    doors = Doors(sound, [decoy := skill("decoy", principle="Swing a garden gate wide.")])
    doors.play("gate-1", skills=[decoy])
    (written,) = kinds(doors.cycle(), "added")
    missed = doors.episode("gate-2", [decoy])
    doors.forge.record([replace(missed, task=replace(missed.task, text="Free the wicket."))])
    doors.cycle(8)
    assert "Free the wicket." in doors.forge.library[written].examples and len(doors.asked) == 1


@pytest.mark.parametrize(
    ("written", "code", "returns"),
    [
        (reply("Use the long pole.", "long pole"), "wrong_solution", [False, True, False, False]),
        (reply("Push it hard.", "brass key"), "mends_nothing", [False, True] * 3),
    ],
)
def test_a_bad_draft_goes_back_once_and_a_group_that_resists_is_given_up(written, code, returns):
    doors = Doors(lambda request: written)
    won = [(door, n) for door in ("vault", "hatch") for n in range(3)]
    doors.forge.record(
        doors.episode(f"{door}-{n}", reply=KEYS[door], group=at) for at, (door, n) in enumerate(won)
    )
    for step in range(1, 9):
        doors.play(f"gate-{step}")
        assert set(refusals(doors.cycle(4 * step))) <= {code}
    assert not doors.forge.library.living() and doors.forge.settled
    assert ["was refused" in each for each in doors.asked] == returns


def test_a_wrong_solution_moves_on_to_an_alike_task():
    doors = Doors(
        lambda request: sound(request) if len(doors.asked) > 1 else reply("Kick it.", "a kick"),
        config={"max_mutations": 1, "failures_shown": 1},
    )
    doors.play("gate-1", "gate-2", "vault-1")
    assert refusals(doors.cycle()) == ["wrong_solution"]
    assert len(kinds(doors.cycle(8) + doors.cycle(12), "added")) == 2
    first, second = (each for each in doors.asked if "gate" in each)
    assert "was refused" not in second and ("wide 1" in first) != ("wide 1" in second)


def test_after_a_wrong_solution_the_teacher_sees_no_skill_or_success_to_copy():
    def copy(request):
        return reply("Kick it.", "a kick") if "a kick" in request.messages[-1]["content"] else sound(request)

    stale = skill("stale", principle="Give a garden gate a kick.")
    doors = Doors(copy, [stale])
    doors.forge.record([replace(doors.episode("gate-0", reply="a kick"), success=True)])
    doors.play("gate-1", "gate-2", skills=[stale])
    assert refusals(doors.cycle()) == ["wrong_solution"]
    assert len(kinds(doors.cycle(8), "added")) == 1


def test_a_kind_with_no_skill_comes_before_a_larger_one_that_has_one():
    failures = [Transcript("", task=f"{WORDS[door]} {n}") for n, door in enumerate(("gate", "gate", "vault"))]
    wins = [Transcript("", task=WORDS["hatch"])]

    def firsts(*taught):
        groups = backlog.groups(failures, (), wins, TypeRetriever().likeness, taught)
        return [group[0].task.split()[0] for group in groups]

    assert firsts() == ["swing", "unseal"] and firsts(f"{WORDS['gate']} 9") == ["unseal", "swing"]


@pytest.mark.parametrize(
    ("written", "told"),
    [(reply("Use the brass key.", "a kick"), None), (reply("Push it hard.", "brass key"), "Wrong.")],
)
def test_either_the_replay_or_a_solution_of_the_teachers_own_admits_a_draft(written, told):
    doors = Doors(lambda request: written, told=told)
    doors.play("gate-1")
    assert kinds(doors.cycle(), "added") and "a kick" not in doors.asked[0]


@pytest.mark.parametrize(("door", "code"), [("gate", "merged"), ("vault", "wrong_solution")])
def test_a_copys_original_takes_over_only_a_task_that_it_is_seen_to_suit(door, code):
    old, decoy = skill("old", principle="Use the brass key."), skill("decoy", principle=f"{WORDS[door]}.")
    doors = Doors(lambda request: reply(old.principle, "brass key"), [old, decoy])
    doors.play(f"{door}-1", skills=[decoy])
    assert refusals(doors.cycle()) == [code]
    assert len(doors.forge.library["old"].examples) == (code == "merged")


def test_task_types_take_turns():
    doors = Doors(lambda request: reply(""), told="Wrong.", config={"max_mutations": 3}, retrieval="type")
    played = (
        doors.episode(f"{door}-{n}", group=3 * at + n) for at, door in enumerate(KEYS) for n in range(3)
    )
    doors.forge.record(replace(each, task=replace(each.task, type=each.task.id[:4])) for each in played)
    doors.cycle()
    assert all(WORDS[door] in " ".join(doors.asked) for door in KEYS)


def test_a_patch_keeps_the_other_lines_and_the_files():
    lines = [f"Step {n} at a garden gate is to check hinge {n}." for n in range(30)]
    old = skill("old", principle="\n".join(lines), files=(("references/keys.md", b"All keys."),))
    doors = Doors(lambda request: reply("Use the brass key.", "brass key", [12]), [old])
    doors.play("gate-1", skills=[old])
    (child,) = (doors.forge.library[each] for each in kinds(doors.cycle(), "mutated"))
    assert child.principle.splitlines() == [*lines[:11], "Use the brass key.", *lines[12:]]
    assert (child.parent, child.name, child.files) == ("old", old.name, old.files)


def test_a_patch_that_spoils_its_parents_task_becomes_a_skill_of_its_own():
    old = skill("old", principle="At a gate or a vault, use the iron wheel.")
    doors = Doors(lambda request: reply("Use the brass key.", "brass key", [1]), [old])
    doors.play("vault-1", "gate-1", skills=[old])
    (event,) = doors.cycle()
    assert (event.kind, doors.forge.library[event.skill].parent) == ("added", None)
    assert [each["success"] for each in event.evidence["trials"]] == [True, True, False]


def test_a_merger_retires_its_parents_only_once_it_is_proven():
    seeds = [skill("a", principle="At a gate, pull."), skill("b", principle="At a garden gate, lift.")]
    doors = Doors(lambda request: reply("Use the brass key.", "brass key", [1, 2]), seeds, top_k=2)
    doors.play("gate-1", skills=seeds)
    (child,) = kinds(doors.cycle(), "mutated")
    assert not kinds(doors.cycle(8), "retired")
    doors.forge.library.update(replace(doors.forge.library[child], state=State.STABLE))
    assert kinds(doors.cycle(12), "retired") == list({"a", "b"} - {doors.forge.library[child].parent})


@pytest.mark.parametrize(("task", "counts"), [("gate-1", False), ("gate-9", True)])
def test_the_task_that_a_skill_came_from_is_no_evidence_for_it(task, counts):
    doors = Doors(sound)
    doors.play("gate-1")
    (written,) = (doors.forge.library[each] for each in kinds(doors.cycle(), "added"))
    doors.forge.record([doors.episode(task, [written]), doors.episode(task, withheld=(written.id,), arm=1)])
    doors.cycle(8)
    assert (doors.forge.rule.effect(written) is not None) == counts


def test_failures_with_no_telling_feedback_are_still_grouped_by_their_text():
    doors = Doors(lambda request: reply(""), told="Wrong.")
    doors.play(*(f"{door}-{n}" for door in KEYS for n in range(3)))
    assert refusals(doors.cycle()) == ["no_change"] * 3


class ByDoor:
    def embed(self, texts, query=False):
        vectors = np.array([[door in text for door in KEYS] + [0.1] for text in texts], dtype=np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_a_task_that_no_written_skill_reaches_gets_none():
    doors = Doors(sound, embedder=ByDoor(), config={"max_mutations": 1})
    doors.play("gate-1", "gate-2", "vault-1", "hatch-1")
    (written,) = kinds(doors.cycle(), "added")
    doors.forge.library.update(replace(doors.forge.library[written], state=State.ACTIVE))
    doors.forge.cycle(8, write=False)
    assert [len(doors.forge.select(doors.episode(f"{door}-5").task)) for door in KEYS] == [1, 0, 0]


def test_a_failure_beyond_a_skills_reach_is_not_used_to_rewrite_it():
    doors = Doors(sound, embedder=ByDoor(), config={"max_mutations": 1})
    doors.play("gate-1", "gate-2", "vault-1", "hatch-1")
    (written,) = kinds(doors.cycle(), "added")
    doors.forge.cycle(8, write=False)
    shown = [doors.forge.library[written]]
    doors.forge.record(doors.episode(f"{door}-3", shown, "a kick", group=n) for n, door in enumerate(KEYS))
    assert [each["id"] for each in doors.forge.state_dict()["ledger"]["failures"][written]] == ["gate-3"]


@pytest.mark.parametrize(("door", "state"), [("vault", State.TRIAL), ("gate", State.RETIRED)])
def test_steps_that_a_far_or_retired_skill_led_to_are_played_again_without_it(door, state):
    doors = Doors(sound, embedder=ByDoor(), config={"max_mutations": 1})
    doors.play("gate-1", "gate-2", "vault-1", "hatch-1")
    (written,) = kinds(doors.cycle(), "added")
    doors.forge.cycle(8, write=False)
    misled = [doors.episode(f"{door}-{n}", [doors.forge.library[written]], "a rattle") for n in (1, 2)]
    doors.forge.record(replace(each, turns=each.turns * 2, group=n) for n, each in enumerate(misled))
    doors.forge.library.update(replace(doors.forge.library[written], state=state))
    doors.probes.clear()
    doors.cycle(12)
    assert doors.probes[0].task_id.startswith(door) and not doors.probes[0].skills


def test_reach_grows_where_a_skill_helps_from_afar():
    tasks, likeness = list(WORDS.values()), TypeRetriever().likeness
    narrow = backlog.reach([(0.05, 0.0)] * 30, tasks, likeness)
    assert backlog.reach([(0.05, 0.5)] * 30, tasks, likeness) <= 0.05 < narrow


@pytest.mark.parametrize("most", [0, 1, 3, 7])
def test_a_cycle_plays_no_more_than_it_may(most):
    doors = Doors(sound)
    doors.play("gate-1", "gate-2", "vault-1", "vault-2", "hatch-1")
    steps, played, count = doors.forge.cycle_steps(4, write=True, episodes=most), None, 0
    with pytest.raises(StopIteration) as end:
        while True:
            played = [doors.episode(each.task_id, each.skills, each.reply) for each in steps.send(played)]
            count += len(played)
    assert count <= most and kinds(end.value.value, "added")


def test_a_fault_in_a_replay_refuses_nothing():
    doors = Doors(sound)
    doors.play("gate-1")
    assert kinds(doors.forge.cycle(4, play=lambda probes: [None] * len(probes)), "added")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([*WORDS.values(), ""]), st.sampled_from("ab "))))
def test_every_failure_is_in_one_group(told):
    failures = [
        Transcript("", task=task, feedback=said.strip(), id=str(n)) for n, (task, said) in enumerate(told)
    ]
    groups = backlog.groups(failures, [], [], TypeRetriever().likeness)
    assert sorted(int(each.id) for group in groups for each in group) == list(range(len(told)))
    assert list(map(len, groups)) == sorted(map(len, groups), reverse=True)


def test_a_sentence_that_the_teacher_repeats_is_kept_once_and_code_is_kept_whole():
    old = "Use the key.\n```\nls\n```"
    known = library(skill("old", principle=old))
    request = lesson(
        [], None, [known["old"]], "", scope=(), solves=False, max_chars=900, seed=0, parent=known["old"]
    )
    with pytest.raises(NoChange):
        request.draft(ChatReply(reply("Use the key.")), known)
    child = request.draft(ChatReply(reply("use the key.\n```\npwd\n```")), known).skill
    assert child.principle == f"{old}\n```\npwd\n```"


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(-1, 8), max_size=7), st.sampled_from(["", "New one.", "New one.\nNew two."]))
def test_a_reply_loses_only_the_lines_that_it_names(numbers, text):
    lines = [f"Line {n}." for n in range(1, 7)]
    known = library(skill("old", principle="\n".join(lines)))
    request = lesson(
        [], None, [known["old"]], "", scope=(), solves=False, max_chars=900, seed=0, parent=known["old"]
    )
    kept = [line for n, line in enumerate(lines, 1) if n not in numbers]
    if not text and len(kept) in (0, 6):
        with pytest.raises(NoChange):
            request.draft(ChatReply(reply(text, replaces=numbers)), known)
        return
    child = request.draft(ChatReply(reply(text, replaces=numbers)), known).skill
    assert [
        line for line in child.principle.splitlines() if line in lines
    ] == kept and text in child.principle
