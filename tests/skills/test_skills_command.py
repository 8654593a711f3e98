import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from skillforge.cli.main import main
from skillforge.core.types import Event
from skillforge.skills.library import Library
from skillforge.skills.library_file import save_library
from skillforge.skills.skill import Skill, State


@pytest.fixture
def run(tmp_path):
    parent = Skill("a", "[red]Old\x1b[2J", "Go left.", state=State.RETIRED, uses=50, successes=9)
    save_library(Library([parent, Skill("b", "New", "Go right.", parent="a")]), tmp_path / "library.json")
    events = [
        Event("mutated", "rl", 10, "b", evidence={"parent": "a", "summary": "from 3 failures"}),
        Event("promoted", "rl", 20, "b", evidence={"summary": "trial over"}),
        Event("retired", "rl", 30, "a", "low_fitness", {"summary": "fitness 0.18"}),
    ]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(asdict(e)) + "\n" for e in events) + '{"kind')
    return str(tmp_path)


def test_list_shows_names_as_text_and_gives_json(run, capsys):
    main(["skills", "list", run])
    table = capsys.readouterr().out
    assert "[red]Old" in table and "9/50" in table and "\x1b" not in table
    main(["skills", "list", run, "--json", "--living"])
    [row] = json.loads(capsys.readouterr().out)
    assert (row["id"], row["parent"], row["state"], row["scope"]) == ("b", "a", "active", [])


def test_show_tells_the_history_of_a_run_in_progress(run, capsys):
    main(["skills", "show", run, "a"])
    history = capsys.readouterr().out.partition("History")[2]
    assert (
        " ".join(history.split()) == "step 10 mutated child b: from 3 failures step 30 retired fitness 0.18"
    )


def test_an_unknown_id_exits_with_2(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["skills", "show", run, "bb"])
    assert "nearest known one is b" in capsys.readouterr().err


def test_export_warns_of_retired_skills_and_loads_no_heavy_library(run):
    heavy = "{'torch', 'numpy', 'openai'} & set(sys.modules)"
    code = f"import sys; from skillforge.cli.main import main; main(sys.argv[1:]); assert not {heavy}"
    output = subprocess.check_output(
        [sys.executable, "-c", code, "skills", "export", run, f"{run}/out"], text=True
    )
    assert "Wrote 2 skills" in output and "1 of them are retired" in output
