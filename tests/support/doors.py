"""An environment that a random model wins about half the time, and that can be told to break."""

import os
import time
from fnmatch import fnmatch
from pathlib import Path

from skillforge import Environment, Step, Task


class Doors(Environment):
    instructions = "Find the way out."
    max_turns = 3

    def __init__(self, fault: str = "", fault_task: str = "*", switch: Path | None = None):
        """The fault strikes the tasks that match `fault_task`, while the file `switch` exists, or always."""
        self.fault, self.fault_task, self.switch = fault, fault_task, switch

    def tasks(self, split):
        return [Task(f"{split}-{n}", f"Leave {split} room {n}.", "ab"[n % 2]) for n in range(9)]

    def reset(self, task):
        self.task, self.waits = task, 0
        return Step("Two doors.", actions=("left", "right", "pause"))

    def step(self, action):
        if (
            self.fault
            and fnmatch(self.task.id, self.fault_task)
            and (not self.switch or self.switch.exists())
        ):
            {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "die": lambda: os._exit(3)}[
                self.fault
            ]()
        if action == "pause":
            self.waits += 1
            return Step(f"You waited {self.waits} times.", actions=("left", "right", "pause"))
        won = action == "left"
        return Step("Out." if won else "A wall.", reward=float(won), done=True, success=won)

    def solution(self, task):
        return ["pause", "left"]

    def baseline(self, task, step):
        return "left" if task.type == "a" else "right"
