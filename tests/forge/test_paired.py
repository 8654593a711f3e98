import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import credit
from benchmarks.credit_world import World
from skillforge.cli.main import main
from skillforge.core.types import Episode, Task
from skillforge.forge import PAPER_SETTINGS, Forge, ForgeConfig, gate
from skillforge.forge.rules.beliefs import Contrast, fit
from skillforge.forge.transcripts import transcribe
from skillforge.skills.library import Library
from skillforge.skills.skill import State
from tests.support.forging import TURNS, Teacher, draft, kinds, library, play, skill, train

QUEUES = {"card": "cards_desk", "loan": "loans_desk", "fraud": "fraud_desk"}


def paired(**keys):
    return ForgeConfig(credit="paired", **{"every": 2, "failure_categories": ()} | keys)


def reasons(events):
    return {event.skill: event.reason for event in events if event.kind == "retired"}


def ticket(topic, number, queues=QUEUES):
    text = f"Trouble with my {topic}, case {number}."
    return Task(f"{topic}-{number}", text, answers=(queues[topic],), choices=tuple(queues.values()))


def copying_teacher():
    def write(request):
        queue = re.findall(r"answer is (\w+)", request.messages[-1]["content"])[-1]
        return draft(f"Send it to {queue}.", "Queue", "")

    return Teacher(write)


def route(forge, steps, topics=tuple(QUEUES), queues=QUEUES, unaided=None, ignored=None):
    """The policy follows its skill, except on the `ignored` topic. With none it answers `unaided`."""
    events = []

    def played(task, skills, **place):
        success = helps(skills, task) and not task.id.startswith(f"{ignored}-")
        told = f"The right answer is {task.answers[0]}."
        ids = tuple(each.id for each in skills)
        return Episode(
            task, success if skills else unaided in task.answers, ids, TURNS, feedback=told, **place
        )

    def replay(probes):
        return [played(ticket(*probe.task_id.split("-"), queues), probe.skills) for probe in probes]

    for step in steps:
        for group, topic in enumerate(topics * 4):
            task = ticket(topic, 100 * step + group, queues)
            forge.record(
                played(task, given.skills, withheld=given.withheld, step=step, group=group)
                for given in dict.fromkeys(forge.assign(task, 2, step=step, group=group))
            )
        events += forge.cycle(step, play=replay) if forge.due(step) else []
    return events


def helps(skills, task):
    return any(task.answers[0] in each.principle for each in skills)


def routed(forge, queues=QUEUES):
    return [helps(forge.select(task), task) for task in (ticket(topic, 0, queues) for topic in queues)]


def test_it_is_the_default_and_other_rules_keep_the_papers_limits():
    assert (ForgeConfig().credit, ForgeConfig().every, ForgeConfig().gate) == ("paired", 4, True)
    assert (ForgeConfig(credit="Paper").every, ForgeConfig(credit="paper").gate) == (10, True)
    with pytest.raises(ValueError, match="retire_below has no effect under credit=paired"):
        ForgeConfig(retire_below=0.3)


def test_the_regression_finds_planted_effects_and_its_intervals_cover_them():
    rng, truth = np.random.default_rng(0), {f"s{n}": 0.03 * (n - 10) for n in range(21)}
    contrasts = []
    for time in range(600):
        first, second = [], []
        for name in rng.choice(list(truth), 6, replace=False).tolist():
            (first if rng.random() < 0.5 else second).append(name)
        signal = sum(map(truth.get, first)) - sum(map(truth.get, second))
        contrasts.append(Contrast(time // 10, tuple(first), tuple(second), signal + rng.normal(0, 0.35), 2))
    beliefs, _ = fit(contrasts)
    assert max(abs(beliefs[name].mean - effect) for name, effect in truth.items()) < 0.09
    assert sum(beliefs[name].low <= effect <= beliefs[name].high for name, effect in truth.items()) >= 18


def test_a_change_outweighs_a_longer_record_before_it():
    steady = [Contrast(time, ("steady",), (), 0.6, 2) for time in range(40)]
    turned = [Contrast(time, ("turned",), (), 0.6 if time < 32 else -0.2, 2) for time in range(40)]
    beliefs, _ = fit(sorted(steady + turned, key=lambda each: each.time))
    assert beliefs["turned"].mean < 0 < 0.55 < beliefs["steady"].mean


@pytest.mark.parametrize("unaided", [0.25, 0.75])
def test_what_harms_or_adds_nothing_retires_at_any_level_of_success(unaided):
    forge = Forge(library("good", "bad", "idle"), paired(), top_k=3)
    events = train(forge, lambda ids, step: unaided + 0.25 * (("good" in ids) - ("bad" in ids)), range(1, 61))
    assert reasons(events).keys() == {"bad", "idle"}
    assert forge.library["good"].state is State.STABLE
    assert [each.id for each in forge.select(Task("t", "Go."))] == ["good"]


@given(st.integers(1, 9), st.integers(1, 6), st.integers(2, 9), st.integers(0, 99))
def test_two_arms_share_a_prefix_and_split_the_rest(skills, top_k, episodes, number):
    forge = Forge(library(*(f"s{n}" for n in range(skills))), paired(), top_k=top_k, retrieval="type")
    given = forge.assign(Task("t", "Go."), episodes, group=number)
    first, second = given[0], given[-1]
    assert [each.arm for each in given] == [0] * (episodes - episodes // 2) + [1] * (episodes // 2)
    common = first.ids[: len(first.ids) - len(second.withheld)]
    assert (first.ids, second.ids) == (common + second.withheld, common + first.withheld)


@pytest.mark.parametrize(("stage", "cycles"), [("cold_start", True), ("eval", True), ("rl", False)])
def test_nothing_is_withheld_where_nothing_is_judged(stage, cycles):
    forge = Forge(library(*"abc"), paired(cycles=cycles), top_k=3, retrieval="type")
    assert {each.ids for each in forge.assign(Task("t", "Go."), 8, stage=stage)} == {("a", "b", "c")}


def test_a_group_that_lost_an_arm_gives_uses_but_no_effect():
    forge = Forge(library("a"), paired(), top_k=3)
    forge.record(Episode(Task("t", "Go."), True, ("a",), index=index) for index in range(4))
    forge.cycle(2)
    assert [(row["uses"], row["effect"]) for row in forge.snapshot()] == [(4, None)]


def test_intervals_cover_the_true_effects():
    truth, covered = {"good": 0.3, "bad": -0.2, "idle": 0.0}, []
    for seed in range(25):
        forge = Forge(
            library(*truth), paired(retirement=False, every=8), top_k=3, seed=seed, retrieval="type"
        )
        train(forge, lambda ids, step: 0.4 + sum(map(truth.get, ids)), range(1, 9), seed=seed)
        covered += [row["effect_low"] <= truth[row["id"]] <= row["effect_high"] for row in forge.snapshot()]
    assert np.mean(covered) >= 0.9


def story(events, skill_id):
    return [event.reason or event.kind for event in events if event.skill == skill_id]


@pytest.mark.parametrize(
    ("with_it", "without", "ending"),
    [(0.1, 0.7, {"harmful"}), (0.95, 0.95, {"learned"}), (0, 0, {"no_effect"})],
)
def test_now_harmful_is_told_from_learned_and_from_useless(with_it, without, ending):
    def chance(ids, step):
        return (0.1, 0.9)["rule" in ids] if step <= 12 else (without, with_it)["rule" in ids]

    events = train(
        Forge(library("rule"), paired(), top_k=3, retrieval="type"), chance, range(1, 41), groups=8
    )
    first, second, *rest = story(events, "rule")
    assert (first, second, {*rest}) == ("stabilised", "demoted", ending)
    assert all(event.evidence["delayed_obsolescence"] for event in events if event.kind == "retired")


@pytest.mark.parametrize(("retrieval", "top_k"), [("type", 2), ("text", 1), ("text", None)])
def test_a_learned_skill_returns_whenever_the_policy_forgets_it(retrieval, top_k):
    forge = Forge(library("rule"), paired(), top_k=top_k, retrieval=retrieval)
    events = train(forge, lambda ids, step: "rule" in ids or 10 < step % 50 <= 25, range(1, 101))
    assert [each for each in story(events, "rule") if each in ("learned", "revived")] == [
        "learned",
        "revived",
    ] * 2
    assert all(event.evidence["effect_low"] > 0 for event in events if event.kind == "revived")
    assert [each.id for each in forge.select(Task("t", "Go."))] == ["rule"]


def test_a_learned_skills_tasks_get_no_skill_about_something_else():
    seeds = [skill(topic, principle=f"Send a {topic} to {queue}.") for topic, queue in QUEUES.items()]
    forge = Forge(Library(seeds), paired(mutation=False), top_k=1, retrieval="text")
    route(forge, range(1, 7))
    assert reasons(route(forge, range(7, 15), unaided="cards_desk")) == {"card": "learned"}
    assert [[each.id for each in forge.select(ticket(topic, 0))] for topic in QUEUES] == [
        [],
        ["loan"],
        ["fraud"],
    ]


def test_a_learned_skill_that_a_full_library_gives_up_is_retired_as_learned():
    seeds = [skill(topic, principle=f"Send a {topic} to {QUEUES[topic]}.") for topic in ("card", "loan")]
    config = paired(max_skills=2, retire_seed_uses=10**6)  # So only the cap can retire it.
    forge = Forge(Library(seeds), config, top_k=1, retrieval="text", teacher=copying_teacher())
    route(forge, range(1, 7), topics=("card", "loan"))
    assert reasons(route(forge, range(7, 17), unaided="cards_desk")) == {"card": "learned"}
    assert routed(forge) == [False, True, True] and not forge.select(ticket("card", 0))


def test_in_a_long_run_a_harmful_skill_returns_once_when_the_tasks_shift():
    def chance(ids, step):
        return 0.1 + 0.8 * (("seasonal" in ids) == (step // 16 % 2 == 1))

    events = train(
        Forge(library("seasonal"), paired(), top_k=2, retrieval="type"), chance, range(1, 64), groups=8
    )
    assert story(events, "seasonal") == ["harmful", "revived", "stabilised", "demoted", "harmful"]


def test_where_evidence_is_plentiful_a_skill_that_adds_nothing_is_not_retired():
    forge = Forge(library("good", "bad", *"abc"), paired(), top_k=3, retrieval="type")
    events = train(
        forge, lambda ids, step: 0.5 + 0.3 * (("good" in ids) - ("bad" in ids)), range(1, 31), groups=8
    )
    assert reasons(events) == {"bad": "harmful"}


@pytest.mark.parametrize("scale", [1, 100, -5])
def test_partial_scores_are_evidence(scale):
    forge = Forge(library("good", "bad"), paired(), top_k=2)
    for step in range(1, 31):
        task = Task(f"t{step}", "Go.")
        arms = [given.ids for given in forge.assign(task, 2, step=step)]
        shares = [0.5 + 0.4 * (("good" in ids) - ("bad" in ids)) - (scale < 0) for ids in arms]
        played = zip(arms, shares, strict=True)
        forge.record(Episode(task, False, ids, score=abs(scale) * share, step=step) for ids, share in played)
        if forge.due(step):
            forge.cycle(step)
    assert [each.state for each in forge.library] == [State.STABLE, State.RETIRED]


def test_each_stated_reason_agrees_with_its_interval():
    seen = set()
    for seed in range(24):
        rng = np.random.default_rng(seed)
        truth = {f"s{n}": rng.choice([0, 0, 0.1, -0.1, 0.4, -0.4], 2) for n in range(5)}
        seeds = library(*(skill(name, state=(State.TRIAL, State.ACTIVE)[rng.integers(2)]) for name in truth))
        options = {"top_k": (1, 3, None)[seed % 3], "retrieval": ("type", "text")[seed % 2], "seed": seed}
        base = rng.choice([0, 0.3, 0.7])

        def chance(ids, step, base=base, truth=truth):
            return base + sum(truth[name][int(step > 8)] for name in ids)

        for event in train(Forge(seeds, paired(), **options), chance, range(1, 17), seed=seed):
            said, figures = event.evidence["summary"], event.evidence
            mean, low, high = (round(figures[f"effect{end}"], 2) for end in ("", "_low", "_high"))
            seen.add(event.reason or event.kind)
            assert f"{figures['effect']:+.2f} (" in said or event.kind == "revived"
            assert ("it harms" in said) == (high < 0) >= (event.reason == "harmful")
            assert low > 0 or not ("it helps" in said or "small" in said or event.kind == "stabilised")
            assert mean > 0 or event.kind != "promoted"
            assert event.reason != "learned" or low <= 0 <= high
            assert event.kind not in ("demoted", "retired") or "it helps" not in said
    assert seen >= {"promoted", "stabilised", "demoted", "harmful", "no_effect"}


def test_a_policy_that_never_succeeds_costs_no_skill():
    forge = Forge(library("a", "b"), paired(), top_k=2)
    events = train(forge, lambda ids, step: 0, range(1, 41))
    assert not reasons(events)
    assert sorted(kinds(events, "held")) == ["a", "b"]


def test_an_agent_at_nine_in_ten_still_gets_skills_for_its_failures():
    forge = Forge(Library(), paired(), teacher=Teacher())
    rare = [Episode(Task(f"t{n}", f"Task {n}."), n > 0, (), TURNS, step=1, group=n) for n in range(10)]
    forge.record(rare)
    (added,) = forge.cycle(2)
    assert added.kind == "added"
    assert "Task 0." in added.evidence["request"][-1]["content"]


def test_a_library_grows_from_nothing_with_one_request_for_each_queue():
    teacher = copying_teacher()
    forge = Forge(Library(), paired(), top_k=1, teacher=teacher, retrieval="text")
    route(forge, range(1, 3))
    assert routed(forge) == [False] * 3, "skills on trial are not deployed"
    route(forge, range(3, 9))
    assert routed(forge) == [True] * 3
    assert sum(map(len, teacher.batches)) == 3
    assert {each.state for each in forge.library} == {State.STABLE}


def test_a_renamed_queue_loses_its_old_skill_and_gets_a_new_one():
    forge = Forge(Library(), paired(), top_k=1, teacher=copying_teacher(), retrieval="text")
    route(forge, range(1, 9))
    renamed = QUEUES | {"loan": "team_amber"}
    events = route(forge, range(9, 25), queues=renamed)
    (retired,) = [event for event in events if event.kind == "retired"]
    assert "loans_desk" in forge.library[retired.skill].principle
    assert retired.evidence["delayed_obsolescence"]
    assert routed(forge, renamed) == [True] * 3


def test_a_skill_that_keeps_a_misleading_one_from_its_tasks_stays():
    seeds = [skill(topic, principle=f"Send a {topic} to {queue}.") for topic, queue in QUEUES.items()]
    forge = Forge(Library(seeds), paired(mutation=False), top_k=1, retrieval="text")
    route(forge, range(1, 13), unaided="cards_desk")
    assert forge.snapshot()[0]["effect"] < 0.1
    assert routed(forge) == [True] * 3


def test_a_training_task_does_not_find_a_skill_by_being_its_example():
    task = Task("t", "Zebra crossing.")
    forge = Forge(
        library(skill("own", examples=(task.text,)), skill("near", principle="Mind the crossing.")),
        paired(),
        top_k=1,
        retrieval="text",
    )
    assert forge.select(task)[0].id == "own"
    assert {name for given in forge.assign(task, 2) for name in given.ids} == {"near"}


@pytest.mark.parametrize("rule", ["paper", "paired"])
def test_text_retrieval_shows_the_nearest_and_no_stranger_on_trial(rule):
    near = [skill(f"near{n}", principle=f"Refund order {n}.") for n in range(9)]
    fit_but_far = [skill(f"far{n}", uses=90, successes=90) for n in range(3)]
    seeds = library(*near, *fit_but_far, skill("new", state=State.TRIAL))
    forge, task = Forge(seeds, ForgeConfig(credit=rule), top_k=3, retrieval="text"), Task("t", "A refund.")
    shown = {
        name for group in range(30) for given in forge.assign(task, 4, group=group) for name in given.ids
    }
    assert all(name.startswith("near") for name in [*shown, *(each.id for each in forge.select(task))])


def test_episodes_go_to_the_skills_in_doubt():
    seeds = [skill(topic, principle=f"Send a {topic} to {queue}.") for topic, queue in QUEUES.items()]
    forge = Forge(Library(seeds), paired(mutation=False), top_k=1, retrieval="text")
    route(forge, range(1, 5), topics=("card", "loan"))
    tasks = [ticket(topic, number) for topic in QUEUES for number in range(20)]
    order = list(forge.by_interest(tasks))
    assert sorted(order, key=tasks.index) == tasks
    assert all(task.id.startswith("fraud") for task in order[1:12:2])


@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_a_new_skill_is_tested_in_every_group_of_its_type(top_k):
    forge = Forge(library(*"abcdef", skill("new", state=State.TRIAL)), paired(), top_k=top_k)
    for group in range(20):
        arms = {given.ids for given in forge.assign(Task("t", "Go.", "a"), 4, step=1, group=group)}
        assert sorted("new" in ids for ids in arms) == [False, True]
        assert max(map(len, arms)) <= top_k


def test_duplicates_merge_and_a_change_that_feedback_asks_for_is_none():
    seeds = library(skill("a", principle="Look first."), skill("b", principle="look  first", uses=3))
    assert reasons(Forge(seeds, paired()).cycle(2)) == {"a": "duplicate"}
    old, new = (skill("s", principle=f"Send it straight to card payment{end}.") for end in (" fee", ""))
    assert gate.refusal(new, [old], (), 900)[0] == "near_copy"
    assert gate.refusal(new, [old], (), 900, "It is not card payment fee.") is None


def test_with_the_gate_off_a_duplicate_is_still_refused():
    teacher = Teacher(lambda request: draft("Follow a.", "Another name", ""))
    forge = Forge(library(skill("a", uses=20, successes=10)), ForgeConfig(**PAPER_SETTINGS), teacher=teacher)
    assert [(event.kind, event.reason) for event in forge.cycle(10)] == [("mutation_failed", "duplicate")]


def test_the_teacher_reads_feedback_and_only_a_free_answer_is_a_leak():
    task = ticket("loan", 1)
    for choices, refusal in ((task.choices, None), ((), "leaks_answer")):
        failed = Episode(replace(task, choices=choices), False, (), TURNS * 40, feedback="It is\nloans_desk.")
        transcript = transcribe(failed, 200)
        assert transcript.text.endswith("Feedback: It is loans_desk.") and len(transcript.text) <= 200
        found = gate.refusal(skill("new", principle="Send it to loans_desk."), [], transcript.answers, 900)
        assert (found and found[0]) == refusal


def test_a_skill_that_nearly_helps_is_rewritten_and_a_better_child_replaces_it():
    config = paired(max_mutations=3)

    def write(request):
        patch = json.dumps({"principle": "Do it well.", "replaces": [1]})
        return (
            patch
            if re.findall('skill "Name of (.*)"', request.messages[-1]["content"]) == ["weak"]
            else "No."
        )

    teacher = Teacher(write)
    forge = Forge(library("weak", "strong"), config, top_k=3, teacher=teacher, seed=1)

    def chance(ids, step):
        return 0.1 + 0.3 * ("strong" in ids) + max(0.1 * ("weak" in ids), 0.4 * ("weak-c3" in ids))

    events = train(forge, chance, range(1, 41))
    assert kinds(events, "mutated") == ["weak-c3"]
    assert reasons(events) == {"weak": "replaced"}


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 4), st.integers(6, 9), st.integers(1, 11), st.sampled_from(["type", "text"]))
def test_limits_hold_and_a_resumed_forge_equals_an_unbroken_one(top_k, cap, stop, retrieval):
    seeds = library(*(skill(f"s{n}", scope=((), ("a",), ("b",))[n % 3]) for n in range(6)))
    options = {"top_k": top_k, "teacher": Teacher(), "retrieval": retrieval}
    whole, resumed = (Forge(seeds, paired(max_skills=cap), **options) for _ in range(2))

    def chance(ids, step):
        return 0.4 + 0.4 * ("s0" in ids) - 0.4 * ("s3" in ids)

    for step in range(1, 13):
        living = {each.id for each in whole.library.living()}
        for episode in play(whole, chance, step, types="ab"):
            assert len(set(episode.skills)) == len(episode.skills) <= top_k
            assert all(
                name in living and whole.library[name].fits(episode.task.type) for name in episode.skills
            )
        play(resumed, chance, step, types="ab")
        if whole.due(step):
            assert whole.cycle(step) == resumed.cycle(step)
        assert len(whole.library.living()) <= cap
        if step == stop:
            state = json.loads(json.dumps(resumed.state_dict(), sort_keys=True, allow_nan=False))
            resumed = Forge(seeds, paired(max_skills=cap), **options)
            resumed.load_state_dict(state)
    assert resumed.state_dict() == whole.state_dict()


def test_skills_list_prints_effects(tmp_path, capsys):
    forge = Forge(library("good", skill("unused", scope=("b",))), paired(), top_k=2)
    train(forge, lambda ids, step: "good" in ids, range(1, 5), types="a")
    forge.save(tmp_path)
    for source in (tmp_path, tmp_path / "library.json"):
        main(["skills", "list", str(source)])
        title, good, unused, _ = capsys.readouterr().out.splitlines()
        assert "effect" in title and unused.split()[2] == "-"
        assert "{effect:+.2f} ({effect_low:+.2f} to ".format_map(forge.snapshot()[0]) in good


def test_a_tenth_of_the_simulated_groups_is_enough_to_find_the_harmful_skills():
    found = [credit.trial(World("main", "middle", seed), "paired", thinning=10) for seed in (0, 1)]
    assert np.mean([each["harmful"] for each in found]) >= 0.7
    assert np.mean([each["helpful"] for each in found]) < 0.1


@pytest.mark.parametrize("helpful", [True, False])
def test_the_end_promotes_an_untested_draft_only_if_the_teachers_others_help(helpful):
    forge = Forge(Library(), paired(), top_k=1, teacher=copying_teacher(), retrieval="text")
    route(forge, range(1, 9), ("card",), ignored=None if helpful else "card")
    route(forge, range(9, 11), ("card", "loan"), ignored=None if helpful else "card")
    [late] = [each.id for each in forge.library if "loans_desk" in each.principle]
    assert forge.library[late].state is State.TRIAL
    forge.end_trials(10)
    assert (forge.library[late].state is State.ACTIVE) == helpful
