"""What distillation learns from: turns that won with skills, under the prompt with none."""

from collections.abc import Sequence
from dataclasses import replace

from skillforge.core.boundary import scrub
from skillforge.core.seeding import keyed_rng
from skillforge.core.types import Episode, Task
from skillforge.forge import Forge
from skillforge.model.cluster import Cluster
from skillforge.model.samples import Sample
from skillforge.rollout.encoder import AidedSample
from skillforge.rollout.episode import Trajectory
from skillforge.training.ties import Weights

LEAST_CHANCE = 0.5
"""A skill that is more likely useless than not is not worth a pass."""
LEAST_TURNS, KEPT_TURNS = 24, 256
"""A step with fewer turns to learn from is filled up from so many of the latest."""

Lesson = tuple[int, Sample, float]
"""A turn's group, its reply under the prompt with no skills, and its weight."""


def lessons(
    own: Sequence[Trajectory], kept: list[Trajectory], forge: Forge, weights: Weights, cluster: Cluster
) -> list[Lesson]:
    """Collective. This process's, from a step's trajectories and the earlier turns in `kept`, which grows."""
    config = weights.config
    weighed = config.distil_wins == "helped"
    # With no cycle, no skill is ever shown to help.
    if not config.distil or (weighed and not forge.config.runs_cycles):
        return []

    def weight(episode: Episode) -> float:
        chance = forge.chance_of_help(episode) if weighed else 1.0
        return config.distil * chance * (chance >= LEAST_CHANCE)

    # A malformed turn did not help to win.
    fresh = [
        (each.episode, bare, worth * weights.of_episode(each.episode))
        for each in own
        if each.episode.success and (worth := weight(each.episode))
        for turn, sample in zip(each.episode.turns, each.samples, strict=True)
        if turn.valid and sample.choices and (bare := _unaided(sample))
    ]
    found = [(episode.group, sample, worth) for episode, sample, worth in fresh]
    if (lack := LEAST_TURNS - sum(cluster.gather([len(found)]))) <= 0:
        return found
    # Weighed anew, since a skill may have been learned meanwhile, or found useless.
    drawn = keyed_rng(forge.seed, "review", weights.step).sample(kept, min(lack, len(kept)))
    reviewed = [(n % config.tasks, each.samples[0], weight(each.episode)) for n, each in enumerate(drawn)]
    new = cluster.gather(Trajectory(_stripped(episode), (sample,)) for episode, sample, _ in fresh)
    new.sort(key=lambda each: (each.episode.group, each.episode.index))
    kept[:] = [*kept, *new][-KEPT_TURNS:]
    return found + cluster.share([lesson for lesson in reviewed if lesson[2]])


def _stripped(episode: Episode) -> Episode:
    """All that its weight depends on."""
    task = Task(episode.task.id, scrub(episode.task.text), episode.task.type)
    return Episode(task, True, episode.skills, group=episode.group, index=episode.index)


def _unaided(sample: Sample) -> Sample | None:
    """The reply keeps its tokens, and the options that each was drawn from. Skills change neither."""
    if not isinstance(sample, AidedSample):
        return replace(sample, logprobs=())
    prompt = sample.bare_prompt()
    return None if prompt is None else Sample(prompt, sample.completion, sample.allowed)
