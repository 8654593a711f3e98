import importlib.util
import json
import logging
import lzma
import random
import shutil
import sys
import tarfile
from collections import Counter
from contextlib import closing

import pytest

from skillforge.bench.random_model import save_random_model
from skillforge.cli.main import main
from skillforge.core.errors import InputError
from skillforge.core.files import read_yaml
from skillforge.records.folder import open_run
from skillforge.rollout.environments import EnvConfig, make_environment
from tests.support.data import ROOT, need, shared
from tests.support.runs import command


def unpack(name, folders):
    folder = folders.mktemp("alfworld")
    with tarfile.open(shared(f"alfworld/{name}.tar.xz")) as archive:
        archive.extractall(folder, filter=lambda member, _: None if "traj_data" in member.name else member)
    return folder


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    return unpack("alfworld_games", tmp_path_factory)


@pytest.fixture(scope="module")
def legacy_games(tmp_path_factory):
    return unpack("legacy_put_grammar_6games", tmp_path_factory)


@pytest.fixture(scope="module")
def transcripts():
    with lzma.open(shared("alfworld/walkthrough_transcripts.jsonl.xz"), "rt") as lines:
        return {row["game"].removesuffix("/game.tw-pddl"): row for row in map(json.loads, lines)}


def alfworld(data_dir, **options):
    return make_environment(EnvConfig(name="alfworld", data_dir=data_dir, **options))


def test_play_reproduces_all_504_transcripts(games, transcripts, tmp_path, capsys):
    script = tmp_path / "script.jsonl"
    rows = [
        {"task": game, "actions": [s["action"] for s in row["steps"]]} for game, row in transcripts.items()
    ]
    script.write_text("\n".join(map(json.dumps, rows)))
    main(["play", "alfworld", f"env.data_dir={games}", "env.max_games=1", "--script", str(script)])
    played = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(played) == 504
    for replay, (game, row) in zip(played, transcripts.items(), strict=True):
        expected = [
            {
                "observation": step["observation"],
                "actions": step["admissible_commands"],
                "reward": float(step.get("won", False)),
                "done": step.get("won", False),
                "success": step.get("won", False),
            }
            for step in (row["reset"], *row["steps"])
        ]
        assert replay == {"task": game, "steps": expected}


def test_the_old_grammar_replays_its_recorded_episodes(legacy_games):
    environment = alfworld(legacy_games)
    tasks = environment.tasks("train")
    assert len(tasks) == 6
    for task in tasks:
        recorded = json.loads((legacy_games / "json_2.1.1" / task.id / "gt_traj.json").read_text())
        said = [message["value"] for message in recorded]
        assert environment.reset(task).observation == said[0]
        for action, observation in zip(said[1::2], said[2::2], strict=True):
            step = environment.step(action)
            arrival, _, rest = step.observation.partition(". ")
            assert (rest if arrival.startswith("You arrive at loc ") else step.observation) == observation
        assert step.success
        assert environment.solution(task) is None


def wander(native, stock, task, moves):
    """Follow the solution at times, and else pick a verb at random, so that rare moves are reached."""
    rng = random.Random(task.id)
    step = native.reset(task)
    assert step == stock.reset(task)
    planned = list(native.solution(task) or [])[:-1]
    verbs = set()
    for _ in range(moves):
        verb = rng.choice(sorted({action.split()[0] for action in step.actions} | {"dance"}))
        fitting = [action for action in step.actions if action.startswith(verb)] or ["go to moon 1"]
        action = planned.pop(0) if planned else rng.choice(fitting)
        step = native.step(action)
        assert step == stock.step(action), (task.id, action)
        verbs.add(action.split()[0])
    return verbs


def test_random_play_equals_the_textworld_engine(games, legacy_games):
    need(importlib.util.find_spec("textworld"), "the alfworld extra")
    arguments, verbs = list(sys.argv), set()
    for folder, count in ((games, 6), (legacy_games, 1)):
        native = alfworld(folder, max_games=count)
        with closing(alfworld(folder, engine="textworld")) as stock:
            for task in native.tasks("train"):
                verbs |= wander(native, stock, task, moves=14)
    assert verbs >= {"go", "open", "take", "move", "heat", "cool", "clean", "use", "look", "help", "examine"}
    assert sys.argv == arguments


def test_rare_wordings_equal_the_textworld_engine(games):
    need(importlib.util.find_spec("textworld"), "the alfworld extra")
    actions = [
        "go to countertop 1",
        "take knife 1 from countertop 1",
        "slice apple 1 with knife 1",
        "inventory",
        "move knife 1 to countertop 1",
        "take apple 1 from countertop 1",
        "examine apple 1",
        "move apple 1 to countertop 1",
        "go to stoveburner 3",
        "take pan 1 from stoveburner 3",
        "go to stoveburner 2",
        "move pan 1 to stoveburner 2",
        "look",
    ]
    native = alfworld(games)
    task = native.task(
        "train/pick_clean_then_place_in_recep-Pan-None-StoveBurner-2/trial_T20190909_041225_296350"
    )
    with closing(alfworld(games, engine="textworld")) as stock:
        ours, theirs = ([each.reset(task), *map(each.step, actions)] for each in (native, stock))
    assert ours == theirs
    assert ours[7].observation == "This is a sliced apple 1."
    assert ours[-1].observation.endswith("Next to it, you see a pan 1.")


def test_splits_types_and_goals(games, transcripts, caplog):
    environment = alfworld(games / "json_2.1.1")
    splits = [environment.tasks(split) for split in environment.splits]
    assert [len(tasks) for tasks in splits] == [300, 70, 134]
    assert environment.tasks("valid_unseen") == splits[2]
    assert {t.id: t.text for tasks in splits for t in tasks} == {g: r["task"] for g, r in transcripts.items()}
    assert Counter(task.type for task in splits[2]) == {
        "pick_and_place": 24 + 17, "look_at_obj_in_light": 18, "clean": 31, "heat": 23, "cool": 21,
    }  # fmt: skip
    assert set(Counter(task.subset for task in splits[0]).values()) == {50}
    assert not caplog.records


def test_a_limit_is_balanced_and_nested(games):
    small, large = (alfworld(games, max_games=count).tasks("train") for count in ("6", "12"))
    assert len({task.subset for task in small}) == 6 and set(small) < set(large)
    chosen = alfworld(games, task_types="Heat,pick_and_place_simple", max_games={"valid_seen": "4"})
    assert Counter(task.type for task in chosen.tasks("validation")) == {"heat": 2, "pick_and_place": 2}
    assert len(chosen.tasks("train")) == 100


def test_episodes_of_one_game_do_not_disturb_each_other(games):
    first, second = alfworld(games, max_games=1), alfworld(games)
    (task,) = first.tasks("test")
    opening = first.reset(task)
    second.reset(task)
    assert [first.step(action).reward for action in first.solution(task)][-2:] == [0, 1]
    assert second.step("jump").actions == opening.actions
    assert first.reset(task) == opening


@pytest.fixture
def one_game(games, tmp_path, monkeypatch):
    source = min(games.glob("*/valid_unseen/pick_and_place_simple*/*/game.tw-pddl"))
    copy = tmp_path / source.relative_to(games)
    shutil.copytree(source.parent, copy.parent)
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    return copy


def test_left_out_games_are_skipped_and_a_short_unseen_split_is_flagged(one_game, caplog):
    split, game = one_game.parents[2], json.loads(one_game.read_text())
    for name, solvable in (("pick_and_place_simple-AppleSliced", True), ("pick_and_place_simple-Mug", False)):
        (split / name / "trial").mkdir(parents=True)
        (split / name / "trial/game.tw-pddl").write_text(json.dumps(game | {"solvable": solvable}))
    with caplog.at_level(logging.WARNING):
        assert len(alfworld(None).tasks("test")) == 1
    assert "1 playable games, not 134" in caplog.text
    with pytest.raises(InputError, match="alfworld-download"):
        alfworld(None).tasks("train")


def test_a_walkthrough_that_does_not_win_is_no_solution(one_game):
    game = json.loads(one_game.read_text())
    one_game.write_text(json.dumps(game | {"walkthrough": game["walkthrough"][:-1]}))
    environment = alfworld(None)
    assert environment.solution(environment.tasks("test")[0]) is None


@pytest.mark.parametrize(
    "field, damage, cause",
    [
        ("pddl_problem", lambda text: text[:5000], "unbalanced"),
        ("pddl_problem", lambda text: "(" * 100 + text, "nested deeper"),
        ("pddl_domain", lambda text: text.replace("(:functions", "(:derived"), "env.engine=textworld"),
        ("grammar", lambda text: text.replace('"intro"', '"outro"'), "intro"),
        ("grammar", lambda text: None, "grammar"),
    ],
)
def test_a_damaged_game_is_refused_by_name(one_game, field, damage, cause):
    game = json.loads(one_game.read_text())
    one_game.write_text(json.dumps(game | {field: damage(game[field])}))
    environment = alfworld(None)
    with pytest.raises(InputError, match=f"game.tw-pddl: .*{cause}"):
        environment.reset(environment.tasks("test")[0])


def test_bad_options_and_ids_are_refused(games, tmp_path):
    with pytest.raises(InputError, match="alfworld-download"):
        alfworld(tmp_path)
    with pytest.raises(InputError, match="nearest known one is heat"):
        alfworld(games, task_types=["heats"])
    with pytest.raises(InputError, match="env.max_games"):
        alfworld(games, max_games="0")
    environment = alfworld(games, max_games=1)
    real = environment.tasks("train")[0].id
    for task_id in (f"../json_2.1.1/{real}", f"{games}/json_2.1.1/{real}", "train/a/b", "a/b/" + "c" * 999):
        with pytest.raises(InputError, match="has no game"):
            environment.task(task_id)


def test_the_seed_bank_covers_each_type_in_few_words(games):
    skills = read_yaml(ROOT / "configs/skills/alfworld.yaml")["skills"]
    scopes = {scope for skill in skills for scope in skill.get("scope", [])}
    assert scopes == {task.type for task in alfworld(games, max_games=6).tasks("train")}
    assert all(len(skill["principle"].split()) < 25 for skill in skills)
    assert not any("in/on" in skill["principle"] for skill in skills)


def test_the_benchmarks_recipe_trains_a_step(games, tmp_path):
    settings = [f"model.name={save_random_model(tmp_path / 'model')}", "model.lora_layers=1"]
    settings += [
        f"env.data_dir={games}",
        "env.max_games=2",
        "env.max_turns=2",
        "grpo.steps=1",
        "grpo.tasks=2",
    ]
    settings += ["skills.embedder=null", "rollout.max_prompt_tokens=4096", f"output_dir={tmp_path / 'run'}"]
    command("train", ROOT / "benchmarks" / "alfworld_train.yaml", "model.threads=1", *settings)
    assert {len(episode.turns) for episode in open_run(tmp_path / "run").episodes("rl")} == {2}
