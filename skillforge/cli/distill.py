"""skillforge distill"""

import argparse
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.cli.eval import add_source_arguments
from skillforge.core.errors import InputError
from skillforge.core.types import Episode, Task
from skillforge.records.terminal import Terminal

if TYPE_CHECKING:
    from skillforge.run.config import RunConfig

SOLUTIONS_PER_TYPE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("skills.json"), help="the bank to write (skills.json)"
    )
    parser.add_argument("--general", type=int, default=4, metavar="N", help="skills for all tasks (4)")
    parser.add_argument("--per-type", type=int, default=3, metavar="N", help="skills for each task type (3)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from skillforge.engine.chat import open_chat
    from skillforge.forge.distill import distill
    from skillforge.run.sources import open_source
    from skillforge.skills.library_file import save_library

    if args.out.exists() or args.out.suffix != ".json":
        raise InputError(f"--out {args.out}: name a .json file that does not exist yet.")
    if min(args.general, args.per_type) < 0 or not args.general + args.per_type:
        raise InputError("--general and --per-type must be 0 or more, and not both 0.")
    source = open_source(args.source, args.settings, trust=args.trust)
    source.refuse_foreign_server("teacher")
    config, terminal = source.config, Terminal()
    teacher = open_chat(config.teacher)
    teacher.check()
    episodes = (
        [e for e in source.run.episodes() if e.stage != "eval"] if source.run else _play(config, terminal)
    )
    wins = sum(episode.success for episode in episodes)
    terminal.say(f"{teacher.name} is studying {wins} successful and {len(episodes) - wins} failed episodes.")
    solved = []
    # A run may be someone else's, so its environment is opened only if there is nothing else to learn from.
    if not (source.run and wins) and (unsolved := _unsolved(episodes)):
        source.refuse_foreign_code()
        if solved := _solved(config, unsolved):
            terminal.say(f"It also reads {len(solved)} of the environment's solutions to failed tasks.")
    library = distill(
        [*episodes, *solved],
        teacher,
        general=args.general,
        per_type=args.per_type,
        episode_chars=config.forge.failure_chars,
        max_skill_chars=config.forge.max_child_chars,
        seed=config.seed,
    )
    save_library(library, args.out)
    for skill in library:
        terminal.say(f"  {skill.name} [{', '.join(skill.scope) or 'general'}]: {skill.principle}")
    terminal.say(f"Wrote {len(library)} skills. Train with skills.path={args.out}")
    return {"path": str(args.out), "skills": len(library), "episodes": len(episodes), "successes": wins}


def _unsolved(episodes: list[Episode]) -> list[Task]:
    """A few tasks of each type that never succeeded."""
    succeeded = {episode.task.type for episode in episodes if episode.success}
    tasks = dict.fromkeys(episode.task for episode in episodes if episode.task.type not in succeeded)
    by_type = groupby(sorted(tasks, key=attrgetter("type")), attrgetter("type"))
    return [task for _, alike in by_type for task in islice(alike, SOLUTIONS_PER_TYPE)]


def _solved(config: "RunConfig", tasks: list[Task]) -> list[Episode]:
    """The environment's own solutions, played so that the teacher sees what each action brings."""
    from skillforge.model.cluster import Cluster
    from skillforge.rollout.episode import EpisodeSpec
    from skillforge.rollout.policies import ScriptPolicy
    from skillforge.rollout.prompt import TurnContext
    from skillforge.run.collector import Collector

    with Collector(config.model_copy(update={"api": None}), Cluster()) as collector:
        scripts = dict(zip(tasks, collector.runner.pool.solutions(tasks), strict=True))

        def follow(context: TurnContext) -> tuple[str, str] | None:
            left = (scripts[context.episode.task] or ())[len(context.turns) :]
            return (left[0], "") if left else None

        episodes = [Episode(task, False, origin="reference_solution") for task in tasks if scripts[task]]
        specs = [EpisodeSpec(episode, (), 0) for episode in episodes]
        played = collector.runner.run(specs, ScriptPolicy(follow, bool(collector.environment.tools)))
    return [each.episode for each in played.trajectories if each.episode.success]


def _play(config: "RunConfig", terminal: Terminal) -> list[Episode]:
    """As many training episodes as pre-retirement would play, with no skills."""
    from skillforge.forge import Forge
    from skillforge.model.cluster import Cluster
    from skillforge.rollout.tasks import draw, split_tasks
    from skillforge.run.collector import Collector
    from skillforge.skills.library import Library
    from skillforge.training.health import Health

    cluster, base = Cluster(), config.pre_retirement
    cluster.use_threads(config.model.threads)
    with Collector(config, cluster) as collector:
        tasks = draw(
            split_tasks(collector.environment, "train"), 0, max(base.tasks, 1), config.seed, "distill"
        )
        collector.load(config.model.name, trainable=False)
        specs = collector.group_specs(Forge(Library()), tasks, base.group_size, "pre_retirement", 0)
        results = collector.collect_with_bar(specs, base.temperature, terminal, "Playing without skills")
    Health().check_play(len(results.episodes), results.causes)
    return results.episodes
