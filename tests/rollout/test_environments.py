import sys
from pathlib import Path

import pytest

from skillforge.core.errors import InputError
from skillforge.rollout.environments import EnvConfig, load_env_config, make_environment, runs_user_code

SOURCE = """
from __future__ import annotations
from pathlib import Path
from skillforge.core.environment import Environment

class Mine(Environment):
    def __init__(self, size: int, hard=False, label: str = "", data: Path | None = None, ids: list[int] = []):
        print("chatter")
        self.got = [size, hard, label, data, ids, 1 / size]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_own_env.py").write_text(SOURCE)
    (tmp_path / "typo.py").write_text("def (")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", ["my_own_env.py:Mine", "my_own_env:Mine"])
def test_settings_are_converted_by_the_constructors_signature(name, capsys):
    settings = ["size=4", "hard=false", "label=007", "data=~/games", "ids=1, 2", "max_turns=3"]
    environment = make_environment(load_env_config(name, [f"env.{setting}" for setting in settings]))
    assert environment.got == [4, False, "007", Path.home() / "games", [1, 2], 0.25]
    assert environment.max_turns == 3 and not capsys.readouterr().out


@pytest.mark.parametrize(
    "name, settings, cause",
    [
        ("alfwrld", [], "nearest known one is alfworld"),
        ("absent.py:Mine", [], "there is no file"),
        ("absent.module:Mine", [], "No module named 'absent'"),
        ("typo.py:Mine", [], "SyntaxError.*line 1"),
        ("my_own_env.py:Mien", [], "nearest known one is Mine"),
        ("my_own_env.py:Path", [], "not a subclass"),
        ("my_own_env.py:Mine", [], "needs the setting env.size"),
        ("my_own_env.py:Mine", ["env.sise=1"], "nearest known one is env.size"),
        ("my_own_env.py:Mine", ["env.worker=1"], "nearest known one is env.workers"),
        ("my_own_env.py:Mine", ["env.size=big"], "env.size: Input should be a valid integer"),
        ("my_own_env.py:Mine", ["env.size=0"], r"ZeroDivisionError.*my_own_env.py, line \d+"),
        ("my_own_env.py:Mine", ["size=1"], "begin with env."),
        ("courier", ["env.workers=-1"], "env.workers"),
    ],
)
def test_a_wrong_name_or_setting_is_refused_with_its_cause(name, settings, cause):
    with pytest.raises(InputError, match=cause):
        make_environment(load_env_config(name, settings))


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, False),
        ({"name": "search", "url": "http://localhost:8000"}, False),
        ({"name": "my_own_env.py:Mine"}, True),
        ({"name": "dataset", "reward": "exact_match"}, False),
        ({"name": " Dataset", "reward": "grade.py:long"}, True),
        ({"name": "gymnasium", "id": "Taxi-v4"}, False),
        ({"name": "gymnasium", "id": "games:Mine-v0"}, True),
    ],
)
def test_a_config_says_whether_it_would_run_the_users_code(settings, expected):
    assert runs_user_code(EnvConfig(**settings)) is expected
