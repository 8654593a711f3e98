"""Play the same random episodes on both ALFWorld engines, require equal steps, and compare CPU time.

python benchmarks/alfworld.py [DATA_DIR] [--games 12] [--moves 50]
"""

import argparse
import random
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil

from skillforge.core.types import Step
from skillforge_envs.alfworld import ALFWorld


def random_action(step: Step, rng: random.Random) -> str:
    """Always admissible, since any other action is free. The verb comes first, or most would be `go to`."""
    verb = rng.choice(sorted({action.split()[0] for action in step.actions}))
    return rng.choice([action for action in step.actions if action.startswith(verb)])


def compare(data_dir: Path | None, split: str, games: int, moves: int) -> None:
    seconds: Counter[tuple[str, str]] = Counter()
    native = ALFWorld(data_dir, max_games=games)
    tasks = native.tasks(split)
    with closing(ALFWorld(data_dir, engine="textworld")) as stock:

        def on_both(method: str, argument: object) -> Step:
            steps = []
            for name, environment in (("native", native), ("textworld", stock)):
                started = time.process_time()
                steps.append(getattr(environment, method)(argument))
                seconds[method, name] += time.process_time() - started
            if steps[0] != steps[1]:
                raise SystemExit(f"The engines differ in {task.id}, on {argument}:\n{steps[0]}\n{steps[1]}")
            return steps[0]

        for task in tasks:
            rng = random.Random(task.id)
            step = on_both("reset", task)
            planned = native.solution(task) or []
            planned = planned[: rng.randint(0, len(planned))]
            for _ in range(moves):
                step = on_both("step", planned.pop(0) if planned else random_action(step, rng))
    print(f"{len(tasks)} games and {len(tasks) * moves} steps were equal on both engines.")
    for method, label, count in (
        ("reset", "load and reset", len(tasks)),
        ("step", "step", len(tasks) * moves),
    ):
        ours, theirs = (1000 * seconds[method, name] / count for name in ("native", "textworld"))
        print(f"{label}: native {ours:.2f} ms, textworld {theirs:.0f} ms, {theirs / ours:.0f} times faster")


def watch_memory(data_dir: Path | None, split: str, loads: int) -> None:
    slots = [ALFWorld(data_dir) for _ in range(128)]
    tasks = slots[0].tasks(split)
    rng = random.Random(0)
    for count in range(1, loads + 1):
        environment = slots[count % len(slots)]
        environment.step(random_action(environment.reset(tasks[count % len(tasks)]), rng))
        if count % 500 == 0:
            print(f"{count} games loaded, 128 open: {psutil.Process().memory_info().rss / 2**20:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", nargs="?", type=Path)
    parser.add_argument("--split", default="train")
    parser.add_argument("--games", type=int, default=12)
    parser.add_argument("--moves", type=int, default=50)
    parser.add_argument(
        "--memory", type=int, metavar="LOADS", help="instead, watch memory over this many games"
    )
    args = parser.parse_args()
    if args.memory:
        watch_memory(args.data_dir, args.split, args.memory)
    else:
        compare(args.data_dir, args.split, args.games, args.moves)
