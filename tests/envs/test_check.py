import pytest

from skillforge.cli.main import main

SOUND = """
import os
from skillforge.core.environment import Environment
from skillforge.core.types import Step, Task

class Sound(Environment):
    splits = ("train", "test")
    def tasks(self, split): return [Task(f"{split}-{n}", f"Count for {split}.") for n in range(2)]
    def reset(self, task):
        self.count = 0
        return Step("0", actions=("up",))
    def step(self, action):
        self.count += 1
        return Step(str(self.count), done=self.count == 3, success=self.count == 3, actions=("up",))
    def solution(self, task): return ["up"] * 3

def tool(**schema): return {"name": "t", "description": "d", "parameters": {"type": "object", **schema}}
shared = {}

class Broken(Sound):
"""
CALL = "; call = lambda self, name, arguments: Step(arguments['absent'])"
FAULTS = {
    "splits = 'train'": "`splits` must be a list",
    "max_turns = 0": "`max_turns` must be",
    "tools = [tool()]": "does not define `call`",
    "tools = [tool(properties={'a': {'type': 'str'}})]" + CALL: "not valid at properties.a.type",
    "tools = [tool(required=['a']), tool()]" + CALL: "requires a, which is not among",
    "tools = [{'type': 'function', 'function': tool()}]" + CALL: "give the inner dict",
    "tools = [tool()]" + CALL: "call failed: KeyError: 'absent'",
    "def tasks(self, split): return [Task('same', 'Count.')]": "train and test overlap",
    "def tasks(self, split): return [Task(split, 'Count.')] * 2": "2 tasks with the id",
    "def tasks(self, split): return [Task(1, 'Count.')]": "must be text",
    "def tasks(self, split): return {'train': []}[split]": "tasks('test') failed. It raised KeyError",
    "def tasks(self, split): return [Task(split, str(os.getpid()))]": "another list in another process",
    "def step(self, action): return Step(str(os.getpid()))": "give another episode",
    "count = 0; reset = lambda self, task: Step('0')": "let `reset` clear",
    "def __init__(self): self.__dict__ = shared": "Instances share state",
    "def step(self, action): return Step({'up': 'fine'}[action], actions=['up'])": "On 'xyzzy",
    "def step(self, action): return Step('', success=True)": "`success` without `done`",
    "def solution(self, task): return ['up']": "does not solve the task",
    "def solution(self, task): return ['down'] * 3": "not among the admissible",
    "max_turns = 2": "takes 3 turns",
}


def check(body, folder):
    (folder / "counting.py").write_text(f"{SOUND}    {body}\n")
    main(["check", f"{folder}/counting.py:Broken"])


@pytest.mark.parametrize("body", FAULTS)
def test_a_broken_contract_is_named(body, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        check(body, tmp_path)
    assert FAULTS[body] in capsys.readouterr().out


def test_a_sound_environment_passes(tmp_path, capsys):
    check("pass", tmp_path)
    shown = capsys.readouterr().out
    assert "keeps the contract" in shown and "Note" not in shown


def test_a_held_out_copy_of_a_training_task_is_noted(tmp_path, capsys):
    check("def tasks(self, split): return [Task(split, 'Count.')]", tmp_path)
    assert "it is not held out" in capsys.readouterr().out


def test_play_finds_the_code_beside_a_config_and_a_task_by_its_id(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(f"{SOUND}    task = None")
    (tmp_path / "c.yaml").write_text("env: {name: 'mine.py:Broken'}")
    (tmp_path / "script.jsonl").write_text('{"task": "test-1", "actions": ["up"]}')
    main(["play", str(tmp_path / "c.yaml"), "--script", str(tmp_path / "script.jsonl")])
    assert "test-1" in capsys.readouterr().out
