from importlib.util import find_spec

import pytest

from benchmarks.bfcl import APIS, Bfcl
from skillforge import Task
from skillforge.bench.random_model import save_random_model
from skillforge.core.environment import Endpoint
from skillforge.records.folder import open_run
from tests.support.data import ROOT, need
from tests.support.mock_openai import mock_openai, tool_call
from tests.support.runs import command


@pytest.fixture(autouse=True)
def _package():
    need(find_spec("bfcl_eval"), "pip install --no-deps bfcl-eval")


def play(harness, key, calls, skills=""):
    with mock_openai([*(tool_call(*call) for call in calls), "Done."]) as server:
        return harness.run(Task(key, ""), Endpoint(server.base_url, "key", skills, "mock")), server.requests


@pytest.mark.parametrize("api", APIS)
def test_no_conversation_is_in_two_splits_and_the_true_calls_win(api):
    harness = Bfcl(api)
    splits = [{task.id.partition("-")[0] for task in harness.tasks(split)} for split in harness.splits]
    assert sum(map(len, splits)) == len(set.union(*splits)) >= 48
    assert sum(len(harness.tasks(split)) for split in harness.splits) == len(harness.turns)
    longest = max(harness.turns, key=lambda key: len(harness.turns[key].calls))
    latest = max(harness.turns, key=lambda key: len(harness.turns[key].earlier))
    for key in (longest, latest):
        step, _ = play(harness, key, harness.turns[key].calls)
        assert (step.reward, step.success, step.feedback) == (1, True, "")


def test_a_loss_gets_the_errors_and_the_state_but_not_the_true_calls():
    harness = Bfcl("vehicle")
    calls = [("startEngine", {"ignitionMode": "START"}), ("_load_scenario", {"scenario": {}})]
    step, _ = play(harness, "55-0", calls)
    assert (step.reward, step.success) == (0, False)
    for said in ("doors must be locked", "no tool _load_scenario", "fuelLevel is 7.5, and should be 22.5"):
        assert said in step.feedback
    assert "lockDoors" not in step.feedback
    assert "did not get the right frontLeft" in play(harness, "55-1", [("get_current_speed", {})])[0].feedback
    assert not play(harness, "55-1", [])[0].success


def test_skills_leave_the_start_of_the_prompt_as_it_was():
    (bare,), (taught,) = (play(Bfcl(), "55-1", [], skills)[1] for skills in ("", "Skill: Look."))
    *start, request = taught["messages"]
    assert start == bare["messages"][:-1]
    assert request["content"] == bare["messages"][-1]["content"] + "\n\nSkill: Look."
    assert "running" in start[-2]["content"]


def test_the_config_plays():
    with mock_openai(["Done."]) as server:
        settings = f"api.base_url={server.base_url}", "api.model=mock", "skills.embedder=null", "eval.tasks=2"
        summary = command("eval", ROOT / "benchmarks" / "bfcl.yaml", "env.api=trading", *settings)
    assert (summary["tasks"], summary["success"]) == (2, 0)


def test_the_recipe_trains_with_a_skill_in_one_arm(tmp_path):
    settings = [
        f"model.name={save_random_model(tmp_path / 'model')}",
        "model.lora_layers=1",
        "model.threads=1",
    ]
    settings += ["grpo.steps=1", "grpo.tasks=2", "eval.tasks=1", "rollout.max_reply_tokens=2"]
    settings += ["skills.embedder=null", "rollout.max_prompt_tokens=30000", f"output_dir={tmp_path / 'run'}"]
    command("train", ROOT / "benchmarks" / "bfcl_train.yaml", *settings)
    played = list(open_run(tmp_path / "run").episodes("rl"))
    assert len(played) == 4 and {len(episode.skills) for episode in played} == {0, 1}
