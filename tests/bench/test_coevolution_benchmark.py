import json

from benchmarks.coevolution import one_third_wrong
from skillforge.bench.random_model import save_random_model
from tests.support.runs import command

SKILLS = [{"name": f"Rule {n}", "principle": f"A-{n} = (B - C) / {n}"} for n in range(6)]


def test_a_third_of_the_formulas_get_one_wrong_operator():
    changed = [new["principle"] for new in one_third_wrong(SKILLS) if new not in SKILLS]
    assert len(changed) == 2 and all(text[1] == "-" and "(B + C) /" in text for text in changed)


def test_every_seed_counts_although_the_forge_replayed_more_in_one(tmp_path):
    (tmp_path / "test").mkdir()
    runs = {"untrained-seed0": (0, "0000"), "written-seed0": (990, "1000"), "written-seed1": (1010, "1110")}
    for name, (episodes, wins) in runs.items():
        point = {"episodes": episodes, "seconds": 1, "bare": wins, "aided": wins}
        (tmp_path / "test" / f"{name}.json").write_text(json.dumps({"points": [point]}))
    _, written = command("bench", "coevolution", f"out={tmp_path}")
    assert written["gain"][0] == 0.5 and written["no_skills"] == ["0.500 at 1010"]


def test_another_recipe_starts_from_the_named_skills_and_its_control_from_none(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(SKILLS))
    words = [
        "bench",
        "coevolution",
        "recipe=demo",
        f"skills={tmp_path}/own.json",
        f"out={tmp_path}",
        "seeds=0",
    ]
    words += [f"model.name={save_random_model(tmp_path / 'model')}", "model.lora_layers=1", "model.threads=1"]
    words += [
        "pre_retirement.tasks=0",
        "cold_start.epochs=0",
        "grpo.tasks=1",
        "rollout.max_prompt_tokens=4096",
    ]
    command(*words, "methods=ours,grpo", "stop=1", "rows=2")
    seeds = {
        name: (tmp_path / f"test2/{name}-seed0/seed_library.json").read_text() for name in ("ours", "grpo")
    }
    assert "Rule 5" in seeds["ours"] and "principle" not in seeds["grpo"]


def test_methods_are_scored_at_equal_episodes_and_drawn(tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "right.json").write_text(json.dumps(SKILLS))
    for split in ("train", "test"):
        rows = (json.dumps({"question": f"In {split}, use rule {n}.", "answer": n}) for n in range(4))
        (tmp_path / "rows" / f"{split}.jsonl").write_text("\n".join(rows))
    words = ["bench", "coevolution", f"data={tmp_path}", f"out={tmp_path / 'out'}", "seeds=0"]
    words += [f"model.name={save_random_model(tmp_path / 'model')}", "model.lora_layers=1", "model.threads=1"]
    words += ["skills.embedder=null", "rollout.max_reply_tokens=2"]
    command(*words, "methods=trl", "grpo.steps=1")
    rows = command(*words, "methods=untrained,ours,grpo", "stop=2", "curve=1", f"picture={tmp_path}/a.png")
    episodes = {row["method"]: [point.split()[-1] for point in row["no_skills"]] for row in rows}
    assert episodes == {"grpo": ["32", "64"], "ours": ["32", "64"], "trl": ["32"], "untrained": ["0"]}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
