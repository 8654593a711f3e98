"""Against recordings of the original's own code. Run with -s to see the figures."""

import json
import re
from dataclasses import replace
from statistics import mean

import pytest

from skillforge_envs.webshop import WebShop
from skillforge_envs.webshop.catalogue import Catalogue
from skillforge_envs.webshop.goals import Goal, generated_goals
from skillforge_envs.webshop.reward import Scorer
from tests.support.benchmarks import play, play_baseline, recorded
from tests.support.data import shared


@pytest.fixture(scope="module")
def catalogue():
    return Catalogue(shared("webshop"), "small", None)


@pytest.fixture(scope="module")
def products(catalogue):
    return {product.asin: product for product in catalogue}


@pytest.fixture(scope="module")
def goals():
    return [Goal(**row) for row in recorded("webshop/goals_synthetic_seed0.jsonl.xz")]


@pytest.fixture(scope="module")
def shops():
    return {name: WebShop(shared("webshop"), goal_set=name) for name in ("synthetic", "human")}


def test_prices_and_goals_are_the_recorded_ones_in_order(catalogue, products, goals):
    prices = json.loads(shared("webshop/prices_seed0.json").read_text())
    assert {asin: product.price for asin, product in products.items()} == prices
    ours = generated_goals(catalogue, None)
    assert [ours[row] for row in range(len(ours))] == goals


def scores(scorer, products, goals):
    for case in recorded("webshop/reward_cases.jsonl.xz"):
        product = replace(products[case["asin"]], price=case["price"])
        yield scorer.score(goals[case["goal_index"]], product, case["options"].values()), case["reward"]


def test_the_reward_equals_every_case_given_the_title_nouns(products, goals):
    nouns = json.loads(shared("webshop/title_nouns_spacy.json").read_text())
    ours, theirs = zip(*scores(Scorer(nouns), products, goals), strict=True)
    assert len(ours) == 1500
    assert ours == theirs


def test_without_title_nouns_no_success_flips_and_the_error_is_small(products, goals):
    pairs = list(scores(Scorer(), products, goals))
    errors = [abs(ours - theirs) for ours, theirs in pairs]
    print(f"no nouns: {errors.count(0)} equal, mean error {mean(errors):.4f}, largest {max(errors):.2f}")
    assert all((ours == 1) == (theirs == 1) for ours, theirs in pairs)
    assert mean(errors) < 0.02


def test_the_colour_fix_lets_the_described_purchase_succeed(products, goals):
    def failures(scorer):
        return sum(scorer.score(goal, products[goal.asin], goal.option_values) < 1 for goal in goals)

    assert (failures(Scorer()), failures(Scorer(fix_colours=True))) == (458, 0)


def test_the_top_ten_overlap_with_lucene(catalogue, products):
    asins = list(products)
    overlaps = []
    for row in recorded("webshop/lucene_rankings.jsonl.xz"):
        theirs = {asin for asin, _ in row["hits"][:10]}
        ours = {asins[position] for position in catalogue.search(row["query"])[:10]}
        overlaps.append(len(ours & theirs) / len(theirs) if theirs else float(not ours))
    print(f"top-10 overlap: {mean(overlaps):.4f} over {len(overlaps)} queries")
    assert mean(overlaps) >= 0.95


def replay(shops, episode):
    shop = shops[episode["goal_set"]]
    steps = play(shop, shop.task(str(episode["goal_index"])), [step["action"] for step in episode["steps"]])
    return zip(steps, [episode["reset"], *episode["steps"]], strict=True)


def assert_same(step, original):
    assert step.observation == original["observation"]
    assert list(step.actions) == [f"click[{label}]" for label in original["clickables"]]
    assert bool(step.open_actions) == original["has_search_bar"]
    assert (step.reward, step.done) == (original.get("reward", 0), original.get("done", False))


def ranking(page):
    return re.findall(r"Total results: \d+|(?<=\[SEP\] )[A-Z0-9]{10}(?= \[SEP\])", page)


def test_episodes_replay_for_as_long_as_the_ranking_agrees(shops):
    whole = 0
    for episode in recorded("webshop/upstream_episodes.jsonl.xz"):
        for step, original in replay(shops, episode):
            if "Total results" in step.observation and ranking(step.observation) != ranking(
                original["observation"]
            ):
                break
            assert_same(step, original)
        else:
            whole += 1
    print(f"episodes identical with our ranking: {whole} of 160")
    assert whole >= 50


def test_every_recorded_step_replays_given_the_recorded_ranking(shops, products, monkeypatch):
    positions = {asin: position for position, asin in enumerate(products)}
    searches = []
    monkeypatch.setattr(Catalogue, "search", lambda self, query: searches.pop(0))
    compared = 0
    for episode in recorded("webshop/upstream_episodes.jsonl.xz"):
        for step in episode["steps"]:
            if page := re.search(r"Page (\d+) \(Total results: (\d+)", step["observation"]):
                if step["action"].startswith("search["):
                    searches.append([0] * int(page[2]))
                listed = [positions[asin] for asin in ranking(step["observation"])[1:]]
                start = 10 * (int(page[1]) - 1)
                searches[-1][start : start + len(listed)] = listed
        for step, original in replay(shops, episode):
            assert_same(step, original)
            compared += 1
    assert compared == 1083 + 160


def test_files_of_goals_and_prices_give_the_generated_tasks(shops):
    data = shared("webshop")
    fixed = WebShop(data, goals=data / "goals_synthetic_seed0.jsonl.xz", prices=data / "prices_seed0.json")
    assert list(fixed.tasks("test")) == list(shops["synthetic"].tasks("test"))


def test_the_published_split_is_by_row(shops):
    shop = shops["synthetic"]
    bounds = {split: (shop.tasks(split)[0].id, shop.tasks(split)[-1].id) for split in shop.splits}
    assert bounds == {"test": ("0", "499"), "validation": ("500", "1499"), "train": ("1500", "6909")}


def test_the_disjoint_split_shares_no_product():
    shop = WebShop(shared("webshop"), split_rule="disjoint")
    train, validation, test = ({task.answers for task in shop.tasks(split)} for split in shop.splits)
    assert len(train | validation | test) == len(train) + len(validation) + len(test)
    assert [len(shop.tasks(split)) for split in shop.splits] == [3610, 934, 500]


def test_task_types_are_the_published_banks(shops):
    bank = json.loads(shared("skillbanks/webshop.json").read_text())
    assert {task.type for task in shops["synthetic"].tasks("train")} == set(bank["task_specific_skills"])


@pytest.mark.parametrize(("rule", "expected"), [("published", 0.578), ("disjoint", 0.550)])
def test_buying_the_first_hit_scores_as_documented(rule, expected):
    shop = WebShop(shared("webshop"), split_rule=rule)
    ends = [play_baseline(shop, task) for task in shop.tasks("test")]
    score = mean(end.reward for end in ends)
    print(f"first hit, {rule}: score {score:.3f}, success {mean(end.success for end in ends):.3f}")
    assert score == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("goal_set", ["synthetic", "human"])
def test_solutions_use_offered_actions_and_succeed_on_both_kinds_of_page(shops, goal_set):
    shop, compact = shops[goal_set], WebShop(shared("webshop"), goal_set=goal_set, compact=True)
    tasks = shop.tasks("test")[:100]
    solved = [(task, actions) for task in tasks if (actions := shop.solution(task))]
    assert len(solved) > len(tasks) / 2
    for task, actions in solved:
        steps = play(shop, task, actions)
        assert steps[-1].success
        assert task.text.startswith(actions[0].removeprefix("search[").removesuffix("]"))
        assert all(action in step.actions for action, step in zip(actions[1:], steps[1:], strict=False))
        for long, short in zip(steps, play(compact, task, actions), strict=True):
            assert replace(short, observation=long.observation) == long
            assert len(short.observation) < len(long.observation)
