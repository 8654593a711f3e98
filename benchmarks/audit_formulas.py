"""`skillforge audit` with a real model, on a folder of finance formulas of which a third are wrong.

    python -m benchmarks.audit_formulas DATA [key=value ...]

DATA has `rows/` and `right.json`. Held-out questions then check each verdict, and the folder that is left.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.coevolution import one_third_wrong
from benchmarks.figures import Row, print_rows
from skillforge.core.files import read_json, read_text, write_json, write_text
from skillforge.core.intervals import paired_interval
from skillforge.records.folder import open_run
from skillforge.run.config import RunConfig
from skillforge.run.settings import find_config, read_config

FORMULAS, TASKS_EACH = 12, 3
_ROOT = Path(__file__).resolve().parents[1]
_GRADE = (
    "import os, sys; from skillforge_envs.rewards.arithmetic import rounds_to, value_of; "
    "sys.exit(not rounds_to(value_of(open(os.environ['AGENT_OUTPUT']).read()), {answer!r}))"
)


def _write_tasks(folder: Path, rows: list[Row]) -> None:
    for number, row in enumerate(rows):
        grade = shlex.join([sys.executable, "-c", _GRADE.format(answer=float(row["answer"]))])
        write_text(folder / f"q{number}/instruction.md", row["question"])
        write_text(folder / f"q{number}/tests/test.sh", f"{grade}\n")


def _write_skills(folder: Path, skills: dict[str, Row]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, skill in skills.items():
        front = f"name: {name}\ndescription: {json.dumps(skill['name'])}"
        write_text(folder / name / "SKILL.md", f"---\n{front}\n---\n{skill['principle']}\n")


def _agent(recipe: RunConfig, opening: Path) -> str:
    messages = [{"role": "system", "content": recipe.env.model_dump()["instructions"]}]
    for asked, said in recipe.rollout.examples:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
    write_json(opening, messages)
    script = Path(__file__).with_name("formula_agent.py")
    return shlex.join([sys.executable, "-S", str(script), str(opening), "{model}", "{prompt}"])


def _command(*words: Any) -> Any:
    command = [sys.executable, "-m", "skillforge", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--budget", type=int, default=800)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-audit"))
    args = parser.parse_args()
    out, right = args.out.absolute(), read_json(args.data / "right.json")[:FORMULAS]
    skills = {f"formula-{number:02}": skill for number, skill in enumerate(one_third_wrong(right))}

    def rows(split: str, most: int | None = None) -> list[Row]:
        found = list(map(json.loads, read_text(args.data / f"rows/{split}.jsonl").splitlines()))
        return [row for each in right for row in [r for r in found if r["formula"] == each["name"]][:most]]

    _write_tasks(out / "tasks", rows("train", TASKS_EACH))
    _write_tasks(out / "held-out", held_out := rows("validation") + rows("test"))
    _write_skills(out / "found", skills)
    recipe = read_config(find_config("formulas"), [f"env.path={args.data / 'rows'}"])
    agent, model = _agent(recipe, out / "opening.json"), [f"model.name={recipe.model.name}", *args.settings]
    flags = ["--tasks", out / "tasks", "--agent", agent, "--mount", _ROOT, "--budget", args.budget]
    flags += ["--jobs", 16, "--fail-on", "none", "--out", out / "audit", "--resume"]
    audit = _command("audit", out / "found", *model, *flags)
    verdicts = {row["id"]: row for row in audit["skills"]}
    kept = {name: skill for name, skill in skills.items() if verdicts[name]["verdict"] != "harms"}
    _write_skills(out / "audited", kept)

    def wins(name: str, *choice: str) -> list[bool]:
        if not (scored := out / f"scored-{name}").exists():
            words = [f"env.path={out / 'held-out'}", "eval.temperature=0", *choice]
            _command("eval", out / "audit/config.yaml", *words, "--split", "train", "--out", scored)
        won = {episode.task.id: episode.success for episode in open_run(scored).episodes("eval")}
        return [won[f"q{number}"] for number in range(len(held_out))]

    bare, found = wins("none", "--skills", "none"), wins("found")
    audited = wins("audited", f"skills.path={out / 'audited'}")

    def gain(skill: Row) -> float:
        return fmean(found[n] - bare[n] for n, row in enumerate(held_out) if row["formula"] == skill["name"])

    print_rows(
        [
            {"formula": skill["name"], "planted": "right" if skill in right else "wrong"}
            | {key: verdicts[name][key] for key in ("verdict", "effect")}
            | {"held_out_gain": gain(skill)}
            for name, skill in skills.items()
        ]
    )
    shares = {"no_skills": fmean(bare), "as_found": fmean(found), "audited": fmean(audited)}
    interval = paired_interval([float(new) - old for old, new in zip(found, audited, strict=True)])
    print_rows([{"runs": audit["episodes"], "held_out": len(held_out), **shares, "gain": interval}])


if __name__ == "__main__":
    main()
