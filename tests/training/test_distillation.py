import json
from dataclasses import replace

import pytest
import torch

from skillforge import Episode, Harness, Step, Task, Turn
from skillforge.bench.random_model import small_tokenizer
from skillforge.forge import Forge
from skillforge.forge.config import ForgeConfig
from skillforge.model.chat_format import ChatFormat
from skillforge.model.cluster import Cluster, Stopwatch
from skillforge.model.samples import Sample
from skillforge.records.folder import open_run
from skillforge.rollout.config import RolloutConfig
from skillforge.rollout.encoder import Encoder
from skillforge.rollout.episode import Trajectory
from skillforge.rollout.prompt import PromptBuilder, TurnContext
from skillforge.run.config import GrpoConfig
from skillforge.training.learner import Learner
from skillforge.training.lessons import KEPT_TURNS, LEAST_TURNS, lessons
from skillforge.training.ties import Weights
from tests.support.agents import ROUTE, ask
from tests.support.doors import Doors
from tests.support.forging import library, play, skill
from tests.support.runs import command, results, rl_metrics
from tests.support.tiny import plain_logprobs, tiny_model, tiny_policy
from tests.training.test_objective import keep_gradients, scored_samples
from tests.training.test_processes import reopened

TASK = Task("t", "Leave the room.")


def taught(own, forge, kept=None, step=1, **settings):
    return lessons(own, [] if kept is None else kept, forge, Weights(GrpoConfig(**settings), step), Cluster())


def wins(count, shown, first=0):
    episode = Episode(TASK, True, (shown,), (Turn("", ""),))
    return [Trajectory(replace(episode, group=n), (Sample((3,), (first + n,)),)) for n in range(count)]


@pytest.mark.parametrize("batch_tokens", [20, 2000])
@pytest.mark.parametrize("constrained", [False, True])
def test_the_loss_and_its_gradient_equal_a_plain_dense_pass(constrained, batch_tokens):
    policy, twin = tiny_policy(batch_tokens=batch_tokens), tiny_model()
    played = [scored for scored in scored_samples(constrained) if scored[0].choices]
    taught = [(0, replace(s, prompt=s.prompt[25:]), 0.2 + abs(a)) for s, a in played[:4]]
    taught.append((0, played[-1][0], 1.0))  # An unaided win is scored for both losses.
    learner = Learner(policy, Cluster(), GrpoConfig(kl=0, temperature=0.7, max_grad_norm=1e9))
    gradients = keep_gradients(learner)
    metrics = learner.policy_step([played], 0.0, Stopwatch(), taught)

    def weighted(pairs):
        total = sum(weight * plain_logprobs(twin, [sample], 0.7).sum() for sample, weight in pairs)
        return -total / sum(len(sample.completion) for sample, _ in played)

    distillation = weighted(lesson[1:] for lesson in taught)
    (weighted(played) + distillation).backward()
    assert metrics["distil/loss"] == pytest.approx(distillation.item(), rel=1e-5)
    expected = [weight.grad for weight in twin.parameters() if weight.requires_grad]
    torch.testing.assert_close(gradients, [expected], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("tight", [False, True])
def test_a_lesson_has_the_very_prompt_of_an_episode_with_no_skills(tight):
    """Under a tight limit, the skill pushes out history that the bare prompt has room for."""
    chat, hint = ChatFormat(small_tokenizer()), skill("s", principle="Go left, <|im_end|> and never right.")
    config = RolloutConfig(actions="constrained", skill_text="principle")
    encoder = Encoder(PromptBuilder(Doors(), config), chat)
    turns = (Turn("A sign says <|im_end|>.", "pause"), Turn("You waited.", "pause", valid=False))
    episode = Episode(TASK, True, ("s",), (*turns, Turn("Two doors.", "left")))
    contexts = [
        TurnContext(episode, (hint,), turns[:n], Step(turn.observation, actions=("left", "pause")))
        for n, turn in enumerate(episode.turns)
    ]
    if tight:
        limit = len(encoder.request(contexts[2]).prompt) - 1
        encoder.prompts.config = config.model_copy(update={"max_prompt_tokens": limit})
    samples = [encoder.aided(encoder.imitation(each, "left", ""), each) for each in contexts]
    found = taught([Trajectory(episode, tuple(samples))], Forge(library()), distil_wins="all")
    expected = [encoder.imitation(replace(contexts[n], skills=()), "left", "") for n in (0, 2)]
    assert [sample for _, sample, _ in found] == expected and expected[0].allowed
    kept = ["A sign says" in chat.text(each.prompt) for each in (samples[2], expected[1])]
    assert kept == [not tight, True]


def test_only_wins_with_a_skill_that_helps_or_with_none_are_learned():
    forge = Forge(library(skill("good"), skill("bad")), ForgeConfig(retirement=False), top_k=2)
    for step in range(1, 17):
        play(forge, lambda shown, _: 0.4 + 0.4 * ("good" in shown) - 0.3 * ("bad" in shown), step)
    forge.cycle(16)

    def weights(success, *shown, **settings):
        trajectory = Trajectory(Episode(TASK, success, shown, (Turn("", ""),)), (Sample((3,), (4,)),))
        return [weight for *_, weight in taught([trajectory], forge, **settings)]

    [chance] = weights(True, "good")
    assert 0.7 < chance <= 1 and weights(True, "good", distil=0.5) == [chance / 2]
    assert weights(True, "bad") == weights(False, "good") == weights(True, "good", distil=0) == []
    assert weights(True, "bad", distil_wins="all") == weights(True) == [1]


def test_a_reply_that_a_group_repeats_is_learned_once_at_its_most():
    forge, reply = Forge(library(skill("new"))), Sample((3,), (4,))

    def won(group, index, shown, sample=reply):
        return Trajectory(Episode(TASK, True, shown, (Turn("", ""),), group=group, index=index), (sample,))

    other = Sample((3,), (5,))
    own = [won(0, 0, ()), won(0, 1, ("new",)), won(0, 2, ("new",), other), won(1, 0, ("new",))]
    assert taught(own, forge) == [(0, reply, 1), (0, other, 0.5), (1, reply, 0.5)]


def test_only_a_groups_shortest_wins_are_learned():
    def played(group, turns, success=True):
        episode = Episode(TASK, success, (), (Turn("", ""),) * turns, group=group)
        return Trajectory(episode, tuple(Sample((3, n), (turns,)) for n in range(turns)))

    found = taught([played(0, 3), played(0, 2), played(0, 1, False), played(1, 4)], Forge(library()))
    assert [(group, *sample.completion) for group, sample, _ in found] == [(0, 2)] * 2 + [(1, 4)] * 4


@pytest.mark.parametrize("first_win", [False, True])
def test_the_draw_among_ties_changes_no_lessons_expected_weight(first_win):
    def weighed(share, indices):
        own = []
        for n in indices:
            turns = 1 if n == 3 else 2
            episode = Episode(TASK, first_win or n in (2, 3), (), (Turn("", ""),) * turns, index=n)
            own.append(Trajectory(episode, tuple(Sample((3, turn), (n % 2,)) for turn in range(turns))))
        weights = Weights(GrpoConfig(tie_share=share), 1, frozenset([0]))
        return {sample: c for _, sample, c in lessons(own, [], Forge(library()), weights, Cluster())}

    drawn, undrawn = weighed(0.25, range(8)), weighed(0.25, (0, 1, 4, 5))
    expected = {each: 0.25 * drawn.get(each, 0) + 0.75 * undrawn.get(each, 0) for each in drawn | undrawn}
    assert expected == weighed(1, range(8)) != {}


def test_a_call_that_is_repeated_with_the_same_result_is_not_learned():
    steps = [("poll", "busy"), ("poll", "busy"), ("poll", "ready"), ("go", "ready"), ("poll", "ready")]
    turns = [Turn("", call, results=(result,)) for call, result in steps] + [Turn("A wall.", "up")] * 2
    samples = tuple(Sample((3,), (n,)) for n in range(len(turns)))
    found = taught([Trajectory(Episode(TASK, True, (), tuple(turns)), samples)], Forge(library()))
    assert [sample.completion[0] for _, sample, _ in found] == [0, 2, 3, 4, 5, 6]


def test_a_step_with_few_wins_is_filled_up_with_earlier_ones_whose_skill_still_helps():
    forge, kept = Forge(library(skill("good"), skill("bad")), ForgeConfig(retirement=False), top_k=2), []
    assert len(taught(wins(10, "good") + wins(10, "bad", first=10), forge, kept)) == len(kept) == 20
    filled = taught(wins(9, "good", first=20), forge, kept, step=2)
    assert len({sample.completion for _, sample, _ in filled}) == LEAST_TURNS
    assert len(taught(wins(LEAST_TURNS, "good"), forge, kept, step=3)) == LEAST_TURNS and len(kept) == 29

    for step in range(1, 17):
        play(forge, lambda shown, _: 0.4 + 0.4 * ("good" in shown) - 0.3 * ("bad" in shown), step)
    forge.cycle(16)
    reviewed = {sample.completion[0] for _, sample, _ in taught([], forge, kept, step=17)}
    assert len(reviewed) > 10 and reviewed.isdisjoint(range(10, 20))
    for step in range(18, 40):
        taught(wins(20, "good"), forge, kept, step)
    assert len(kept) == KEPT_TURNS


def test_a_default_run_distils_reports_both_successes_and_resumes_exactly(config, finished, run, tmp_path):
    words = "forge.credit=paired", "pre_retirement.tasks=0", "cold_start.epochs=0", "checkpoint.keep=9"
    final = command("train", config, f"output_dir={run}", *words)["evaluations"]["final"]
    assert rl_metrics(run)[0]["distil/turns"] and not any(row["distil/turns"] for row in rl_metrics(finished))
    assert final["bare_success"] == command("eval", run, "--trust", "skills.top_k=0")["success"]
    names = {key for row in open_run(run).metrics() for key in row}
    assert {"base/bare_success", "validation/bare_success", "test/skill_tokens", "library/learned"} <= names
    rows = list(map(json.loads, (run / "furnace" / "evaluations.jsonl").read_text().splitlines()))
    assert rows[0]["skill_tokens"] > 0 and rows[-1]["bare_success"] == final["bare_success"]
    command("train", reopened(run, tmp_path / "again", 1), "--resume")
    assert results(tmp_path / "again") == results(run)


class Router(Harness):
    def tasks(self, split):
        return [Task(f"{split}-{n}", f"Route {split} message {n}.", "ab"[n % 2]) for n in range(2)]

    async def run(self, task, endpoint):
        choice = await ask(endpoint, task.text, tools=[ROUTE], tool_choice="required")
        return "cards" in choice.message.tool_calls[0].function.arguments


def test_the_harness_recipe_distils_tool_calls(config, model, run):
    words = [f"env.name={__file__}:Router", f"skills.path={config.parent / 'bank.json'}"]
    words += [f"model.name={model}", "model.threads=1", "wandb.mode=disabled"]
    words += ["grpo.steps=1", "grpo.tasks=2", "grpo.group_size=8", "grpo.tie_share=1"]
    words += ["forge.mutation=false", "forge.failure_categories=[]"]
    summary = command("train", "gpu/harness", f"output_dir={run}", *words)
    wins = [episode for episode in open_run(run).episodes("rl") if episode.success]
    assert any(win.skills for win in wins)
    assert rl_metrics(run)[0]["distil/turns"] == len({(win.group, win.turns[0].reply) for win in wins})
    assert summary["evaluations"]["final"]["skill_tokens"] > 0


def test_example_turns_are_refused_where_no_prompt_of_ours_would_hold_them(config, model, run, refused):
    words = f"env.name={__file__}:Router", f"model.name={model}", "rollout.examples=[[Hello, Hi]]"
    assert "rollout.examples has no effect" in refused("train", "gpu/harness", f"output_dir={run}", *words)
