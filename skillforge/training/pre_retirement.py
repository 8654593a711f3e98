"""Stage 1: the base model plays with the seed skills, and those that fail are retired."""

from collections.abc import Sequence

from skillforge.core.types import Stage, Task
from skillforge.training.job import Job
from skillforge.training.tasks import draw


def pre_retire(job: Job) -> None:
    config, progress = job.config.pre_retirement, job.progress
    starts = range(0, config.tasks, config.batch_tasks)
    with job.terminal.stage("Pre-retirement", len(starts), progress.step):
        for first in starts[progress.step :]:
            count = min(config.batch_tasks, config.tasks - first)
            explore(job, draw(job.train_tasks, first, count, job.config.seed, "base"), "pre_retirement")
    job.decide("pre_retirement", 0, job.forge.pre_retire)


def explore(job: Job, tasks: Sequence[Task], stage: Stage) -> None:
    """Play one batch with the base model, count it, and keep its successes for the cold start."""
    config, progress = job.config.pre_retirement, job.progress
    results = job.play(tasks, config.group_size, stage, progress.step, config.temperature)
    job.forge.record(results.episodes)
    won = job.player.cluster.gather(rollout for rollout in results.own.rollouts if rollout.episode.success)
    if job.learner:
        progress.successes += sorted(won, key=lambda rollout: (rollout.episode.group, rollout.episode.index))
    progress.step += 1
    job.checkpoint()
    job.terminal.advance(f"success {len(won) / len(results.episodes):.2f}")
