import pytest

from skillforge.bench.random_model import save_random_model
from skillforge.cli.main import main
from tests.support.runs import command


def test_the_rollout_benchmark_plays_every_case():
    found = command("bench", "rollout", "episodes=2", "turns=2", "slow_seconds=0.1")
    assert len(found) == 4 and all(row["slowest_alone"] >= 0.1 for row in found.values())


def test_the_decoding_benchmark_times_each_batch(tmp_path):
    sizes = ["batches=[1,3]", "prompt_tokens=8", "reply_tokens=2", "repeats=1", "threads=1"]
    found = command("bench", "decode", f"model={save_random_model(tmp_path)}", *sizes)
    assert list(found) == ["1", "3"] and all(row["skillforge"] > 0 for row in found.values())


def test_a_part_that_fails_costs_no_other_and_is_the_only_one_run_again(tmp_path, monkeypatch, capsys):
    steps, trls = [{"step_seconds": 2.0}], [{"trl_seconds": 5.0}]
    words = "bench", "gpu", "parts=[trl,step]", f"out={tmp_path / 'out'}"
    monkeypatch.setattr("skillforge.bench.gpu._free_the_gpu", lambda: None)
    monkeypatch.setattr("skillforge.bench.gpu.time_ours", lambda *_: 1 / 0)
    monkeypatch.setattr("skillforge.bench.gpu.time_trl", lambda *_: trls.pop())
    with pytest.raises(SystemExit, match="1"):
        main(words)
    assert "step: ZeroDivisionError" in capsys.readouterr().err and not trls
    monkeypatch.setattr("skillforge.bench.gpu.time_ours", lambda *_: steps.pop())
    assert command(*words)["speedup"] == 2.5


@pytest.mark.slow
def test_the_benchmark_of_everything_runs_jobs_after_those_that_they_read():
    rows = command("bench", "everything", "only=[compare]", "scales=[1]", "latency=0")
    assert [(row["job"], row["requests"] >= 100) for row in rows] == [("eval", True), ("compare", False)]
