import random
import re
from importlib.util import find_spec

import pytest

from benchmarks.forge import difference
from tests.support.data import need
from tests.support.mock_openai import mock_openai
from tests.support.routing import QUEUES, copy_the_feedback, write_routing
from tests.support.runs import command


def teach(body):
    prompt, schema = body["messages"][-1]["content"], str(body.get("response_format"))
    if "Write the new notes" in prompt:
        return f"```\n{' '.join(QUEUES.values())}\n```"
    if "key_insight" in schema:
        topic = re.findall(r"Task: My (\w+)", prompt)[-1]
        return {"correct_approach": "", "key_insight": f"A {topic} is for {QUEUES[topic]}.", "skill_tags": []}
    if "operations" in schema:
        return {"operations": [{"type": "ADD", "content": prompt.rpartition("Insight: ")[2]}]}
    return copy_the_feedback(body)


def answer(body):
    """The queue that its skills name or, if they name all, the right one."""
    skills, _, task = body["messages"][-1]["content"].rpartition("Task: ")
    named = re.findall(r"\w+_desk|team_\w+", skills) or ["cards_desk"]
    return QUEUES[re.findall(r"My (\w+)", task)[0]] if len(set(named)) == 3 else named[-1]


def test_each_method_is_scored_and_a_second_run_asks_nothing(tmp_path, monkeypatch):
    need(find_spec("ace"), "pip install --no-deps ace-framework==0.7.1")
    monkeypatch.setattr("skillforge.training.launch._write_report", lambda *_: None)
    data = write_routing(tmp_path / "data", train=60)
    with mock_openai(answer) as api, mock_openai(teach) as teacher:
        settings = ["task=banking", f"data={data}", f"out={tmp_path}", "seeds=0", "skills.embedder=null"]
        settings += [f"api.base_url={api.base_url}", f"teacher.base_url={teacher.base_url}"]
        settings += ["api.model=mock", "teacher.model=mock", "forge.budget=60", "grpo.tasks=1"]
        rows = command("bench", "forge", *settings, "methods=none,true,nearest,lookup,gepa,ace,append_only")
        asked = len(api.requests), len(teacher.requests)
        assert command("bench", "forge", *settings, "methods=ace,append_only") == rows
        assert (len(api.requests), len(teacher.requests)) == asked
    table = {row["method"]: row for row in rows}
    # The nearest example can only repeat what the policy got right by itself.
    assert table.pop("none")["success"] == table.pop("nearest")["success"] == pytest.approx(1 / 3)
    for name, row in table.items():
        assert (name, row["success"]) == (name, 1)
        assert row["gain"][1] > 0
        assert row["episodes"] <= 60
        assert (row["teacher_tokens"] > 0) == (name in ("gepa", "ace", "append_only"))
    assert [point["success"] for point in table["gepa"]["curve"]] == pytest.approx([1 / 3, 1 / 3, 1])


@pytest.mark.parametrize(("method", "played"), [("no_check", "failure"), ("no_replay", "solution")])
def test_an_ablation_plays_only_the_other_kind_of_trial(tmp_path, monkeypatch, method, played):
    monkeypatch.setattr("skillforge.training.launch._write_report", lambda *_: None)
    settings = ["task=banking", f"data={write_routing(tmp_path / 'data', train=60)}", f"out={tmp_path}"]
    with mock_openai(answer) as api, mock_openai(lambda body: teach(body) | {"solution": "a"}) as teacher:
        settings += [f"api.base_url={api.base_url}", f"teacher.base_url={teacher.base_url}", "seeds=0"]
        settings += ["api.model=mock", "teacher.model=mock", "forge.budget=60", "skills.embedder=null"]
        command("bench", "forge", *settings, f"methods={method}", "curve=[]")
    (events,) = tmp_path.glob("runs/banking/*/events.jsonl")
    assert set(re.findall(r'"kind": ?"(solution|failure)"', events.read_text())) == {played}


def test_intervals_cover_the_truth_where_seeds_differ():
    rng, covered = random.Random(0), 0
    for _ in range(200):
        rates = [rng.gauss(0.6, 0.08) for _ in range(3)]
        hardness = [rng.random() for _ in range(100)]
        seeds = [[each < rate for each in hardness] for rate in rates]
        _, low, high = difference([[each < 0.4 for each in hardness]], seeds)
        covered += low <= 0.2 <= high
    assert 180 <= covered < 200
