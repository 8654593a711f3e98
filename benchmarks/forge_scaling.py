"""CPU time of skill retrieval and bookkeeping, as skills and steps grow tenfold.

Run `python benchmarks/forge_scaling.py`. No model is loaded: a skill's embedding is a random vector, and the
teacher answers at once, so the figures are the forge's own.
"""

import json
import random
import time
from collections.abc import Sequence
from statistics import median
from typing import Literal

import numpy as np

from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import Episode, Task, Turn
from skillforge.forge import Forge, ForgeConfig
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill

RNG = random.Random(0)
WORDS = [f"word{number}" for number in range(3000)]
TYPES = [f"type-{number}" for number in range(6)]


def sentence(words: int) -> str:
    # Small numbers come up most, as common words do.
    return " ".join(WORDS[int(len(WORDS) * RNG.random() ** 3)] for _ in range(words))


class RandomVectors:
    name = "random"
    _rng = np.random.default_rng(0)

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        vectors = self._rng.standard_normal((len(texts), 384), dtype=np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class InstantTeacher:
    name = "instant"

    def chat(self, requests: Sequence[ChatRequest]) -> list[ChatReply | Exception]:
        drafts = [{"name": "n", "principle": sentence(30), "when_to_apply": ""} for _ in requests]
        return [ChatReply(json.dumps(draft)) for draft in drafts]


def general_skills(count: int) -> Library:
    """The worst case: each is a candidate for every task."""
    return Library(Skill(f"s{number}", sentence(3), sentence(30)) for number in range(count))


def retrieval_ms(skills: int, retrieval: Literal["type", "text"]) -> tuple[float, float]:
    forge = Forge(general_skills(skills), retrieval=retrieval, embedder=RandomVectors())
    timings = []
    for call in (lambda task: forge.assign(task, 8), forge.select):
        seconds = []
        for number in range(101):
            task = Task(str(number), sentence(15), RNG.choice(TYPES))
            start = time.process_time()
            call(task)
            seconds.append(time.process_time() - start)
        timings.append(1000 * median(seconds))
    return timings[0], timings[1]


def bookkeeping(skills: int, steps: int, turns: int, credit: Literal["paper", "lift"]) -> tuple[float, float]:
    """Milliseconds for each step of 16 groups of 8, cycles included, and the final state in megabytes."""
    config = ForgeConfig(credit=credit, max_skills=skills)
    forge = Forge(general_skills(skills), config, teacher=InstantTeacher())
    history = tuple(Turn(sentence(40), sentence(4)) for _ in range(turns))
    tasks = [Task(str(number), sentence(15), RNG.choice(TYPES)) for number in range(200)]
    start = time.process_time()
    for step in range(1, steps + 1):
        forge.record(
            Episode(task, RNG.random() < 0.55, given.ids, history, step=step, group=group)
            for group, task in enumerate(RNG.sample(tasks, 16))
            for given in forge.assign(task, 8, step=step, group=group)
        )
        if forge.due(step):
            forge.cycle(step)
    return 1000 * (time.process_time() - start) / steps, len(json.dumps(forge.state_dict())) / 1e6


def main() -> None:
    print("retrieval  skills  assign ms  select ms")
    for retrieval in ("type", "text"):
        for skills in (1000, 10_000):
            assign, select = retrieval_ms(skills, retrieval)
            print(f"{retrieval:9} {skills:7} {assign:10.2f} {select:10.2f}")
    print("\ncredit  skills  steps  turns  ms a step  state MB")
    for credit in ("paper", "lift"):
        for skills, steps, turns in (
            (100, 40, 5),
            (100, 400, 5),
            (100, 40, 50),
            (1000, 40, 5),
            (10_000, 40, 5),
        ):
            time_taken, size = bookkeeping(skills, steps, turns, credit)
            print(f"{credit:6} {skills:7} {steps:6} {turns:6} {time_taken:10.1f} {size:9.2f}")


if __name__ == "__main__":
    main()
