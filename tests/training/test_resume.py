import json
import os
import random
import shutil
import signal
import time
from functools import partial

import pytest

from skillforge.cli.main import main
from skillforge.run.checkpoints import Checkpoints
from tests.support.held import held, is_held
from tests.support.mock_openai import mock_openai
from tests.support.runs import command, results, start, teach

# The temperature keeps it failing now and then, so that the teacher has work.
FULL_AND_PAIRED = "model.lora_rank=0", "grpo.learning_rate=1e-5", "forge.credit=paired", "grpo.temperature=2"


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.001)


def paid_requests(teacher):
    """All but the few words that check the key at each start."""
    return sum("response_format" in body for body in teacher.requests)


def last_checkpoint(run):
    """Its serial number and its phase."""
    serial, phase, _ = ([path.name for path in Checkpoints(run).all()] or ["0-start-0"])[-1].split("-")
    return int(serial), phase


@pytest.mark.parametrize(
    ("kills", "settings"),
    [(20, ()), (4, (*FULL_AND_PAIRED, "env.workers=1"))],
)
def test_a_run_killed_at_random_moments_ends_bit_for_bit_like_an_unbroken_one(
    config, tmp_path, kills, settings
):
    whole, broken, rng = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    with mock_openai(teach) as teacher:
        words = [
            "train",
            config,
            f"teacher.base_url={teacher.base_url}",
            "grpo.steps=12",
            *settings,
        ]
        words += ["pre_retirement.tasks=20", "cold_start.min_episodes=50", "cold_start.extra_tasks=16"]
        words += ["cold_start.solutions=2"]
        start(*words, f"output_dir={whole}").join()
        asked, total = paid_requests(teacher), last_checkpoint(whole)[0]
        assert total >= kills
        phases, torn = set(), 0
        for kill in range(kills):
            serial = total * kill // kills
            target = partial(held, f"{serial + 1:06d}-*")
            process = start(*words, f"output_dir={broken}", "--resume", target=target)
            wait_for(
                lambda s=serial: (broken / "metrics.jsonl").exists() and last_checkpoint(broken)[0] >= s,
                process,
            )
            if kill % 3 == 2:
                wait_for(lambda: is_held(broken), process)
            else:
                time.sleep(rng.uniform(0, 0.04))
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
            phases.add(last_checkpoint(broken)[1])
            torn += (broken / "checkpoints/.partial").exists()
        start(*words, f"output_dir={broken}", "--resume").join()
    assert results(broken) == results(whole)
    # A reply is asked for again only if a kill came while it was on its way.
    assert asked > 4 and paid_requests(teacher) - 2 * asked < asked / 2
    if kills == 20:
        assert asked > 6
        assert {"pre_retirement", "collect", "cold_start", "rl"} <= phases and torn


def stuck_in_a_kernel(words):
    import torch

    from skillforge.training.learner import Learner

    def never_returns(*_):
        matrix = torch.eye(3000)
        torch.linalg.multi_dot([matrix] * 200)

    Learner.policy_step = never_returns
    main(words)


@pytest.mark.parametrize(
    ("number", "target", "after"),
    [
        (signal.SIGINT, partial(held, "*-rl-4"), "*-rl-1"),
        (signal.SIGTERM, partial(held, "*-rl-4"), "*-rl-1"),
        (signal.SIGTERM, stuck_in_a_kernel, "*-rl-0"),
    ],
)
def test_a_signal_stops_the_run_and_loses_nothing(config, run, finished, number, target, after):
    process = start("train", config, f"output_dir={run}", target=target)
    wait_for(lambda: any(run.glob(f"checkpoints/{after}")), process)
    time.sleep(1 if target is stuck_in_a_kernel else 0)
    os.kill(process.pid, number)
    process.join(30)
    assert process.exitcode == 128 + number
    command("train", run, "--resume")
    assert results(run) == results(finished)


@pytest.fixture(scope="module")
def stopped(config, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    process = start("train", config, f"output_dir={run}", target=partial(held, "*-rl-4"))
    wait_for(lambda: is_held(run), process)
    process.kill()
    process.join()
    return run


@pytest.fixture
def unfinished(stopped, run):
    return shutil.copytree(stopped, run)


@pytest.mark.parametrize(
    "name", ["optimiser.safetensors", "policy/adapter_model.safetensors", "manifest.json"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unfinished, finished, name, caplog):
    file = Checkpoints(unfinished).all()[-1] / name
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    command("train", unfinished, "--resume")
    assert "is damaged" in caplog.text
    assert results(unfinished) == results(finished)


def test_the_reference_is_written_once_and_made_again_if_damaged(unfinished, finished, caplog):
    (file,) = unfinished.rglob("reference.safetensors")
    written = file.read_bytes()
    file.write_bytes(written[:-9] + bytes(9))
    command("train", unfinished, "--resume")
    assert "reference.safetensors is missing or has changed" in caplog.text
    assert file.read_bytes() == written and results(unfinished) == results(finished)


def test_with_no_sound_checkpoint_nothing_is_overwritten(unfinished, refused):
    for folder in Checkpoints(unfinished).all():
        (folder / "progress.json").unlink()
    before = (unfinished / "events.jsonl").read_bytes()
    assert "no older checkpoint is sound" in refused("train", unfinished, "--resume")
    assert (unfinished / "events.jsonl").read_bytes() == before


def test_a_resume_names_the_keys_that_may_not_change(config, unfinished, refused):
    words = ["train", config, f"output_dir={unfinished}", "grpo.steps=5"]
    assert "--resume" in refused(*words)
    message = refused(*words, "seed=1", "grpo.group_size=6", "--resume")
    assert "seed (was 0, now 1)" in message and "grpo.group_size (was 4, now 6)" in message
    assert "grpo.steps" not in message
    command(*words, "--resume")
    assert Checkpoints(unfinished).all()[-1].name.endswith("rl-5")


def test_a_finished_or_foreign_folder_is_never_overwritten(config, finished, tmp_path, refused):
    before = results(finished)
    assert "finished run" in refused("train", config, f"output_dir={finished}")
    assert command("train", finished, "--resume") == json.loads((finished / "summary.json").read_text())
    assert results(finished) == before
    (tmp_path / "thesis.tex").write_text("")
    assert "not a SkillForge run" in refused("train", config, f"output_dir={tmp_path}", "--resume")


def test_a_second_process_is_refused(config, run, refused):
    process = start("train", config, f"output_dir={run}", "grpo.steps=1000")
    try:
        wait_for((run / "config.yaml").exists, process)
        assert "another process" in refused("train", run, "--resume")
    finally:
        process.kill()


def test_the_last_the_best_and_the_cold_start_checkpoints_are_kept(config, run):
    summary = command("train", config, f"output_dir={run}", "grpo.steps=8", "eval.every=1")
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    best = max(
        (row for row in rows if "validation/success" in row), key=lambda row: row["validation/success"]
    )
    assert summary["best_checkpoint"].endswith(f"rl-{best['step']}")
    assert {path.name.split("-")[2] for path in Checkpoints(run).all()} == {"0", str(best["step"]), "7", "8"}
