"""What distillation learns from: turns that won, under the prompt with no skills."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from skillforge.core.boundary import scrub
from skillforge.core.seeding import keyed_rng
from skillforge.core.types import Episode, Task, Turn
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
        # An unaided win rests on no skill. It is all there is to learn where the skill is wrong or missing.
        chance = forge.chance_of_help(episode) if weighed and episode.skills else 1.0
        return config.distil * chance * (chance >= LEAST_CHANCE)

    wins = _shortest([each for each in own if each.episode.success and weight(each.episode)], weights)
    fresh = [
        (episode, sample, weight(episode) * weights.of_episode(episode))
        for episode, sample in _turns(sorted(wins, key=lambda each: -weight(each.episode)))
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


def _shortest(wins: Sequence[Trajectory], weights: Weights) -> list[Trajectory]:
    """Of each group. A longer win wandered, and would be learned all the more for its many turns."""

    def rank(win: Trajectory) -> tuple[bool, int]:
        # One that was played by luck displaces no other, or the draw among ties would bias what is learned.
        return weights.by_luck(win.episode), len(win.samples)

    best = {win.episode.group: rank(win) for win in sorted(wins, key=rank, reverse=True)}
    return [win for win in wins if rank(win) == best[win.episode.group]]


def _turns(wins: Sequence[Trajectory]) -> Iterator[tuple[Episode, Sample]]:
    seen = set()
    for win in wins:
        for sample, helped in zip(win.samples, _helped(win.episode.turns), strict=True):
            bare = _unaided(sample) if helped and sample.choices else None
            # A repeat counts once, or the tasks that are always won would crowd out the rest.
            if bare and (key := (win.episode.group, bare.prompt, bare.completion)) not in seen:
                seen.add(key)
                yield win.episode, bare


def _helped(turns: Sequence[Turn]) -> Iterator[bool]:
    """A malformed turn did not help to win, and nor did the same call again with the same result."""
    last = None
    for turn in turns:
        yield turn.valid and not (turn.results and (turn.action, turn.results) == last)
        last = turn.action, turn.results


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
