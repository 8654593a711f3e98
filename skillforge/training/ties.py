"""Ties teach little, so only a share of them is paid for, weighted to stand for the others.

Each group is drawn or not before it is played. An undrawn group ends if its first episodes tie, and its turns
with no advantage are not scored. A drawn one makes up for both, so the expected gradient is exact.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from skillforge.core.seeding import keyed_rng
from skillforge.core.types import Episode, Task
from skillforge.run.config import GrpoConfig
from skillforge.training.advantages import penalised

NEED_AN_ADVANTAGE = ("dapo", "gspo", "cispo")
"""These are proportional to the advantage, so turns with none are skipped. Any other loss sees all turns."""


def tie_share(config: GrpoConfig) -> float:
    """A loss of the user's may learn from a tie."""
    return config.tie_share if config.loss in NEED_AN_ADVANTAGE else 1.0


def is_drawn(task: Task, step: int, config: GrpoConfig) -> bool:
    return keyed_rng("tie", step, task.id).random() < tie_share(config)


def is_first(index: int, config: GrpoConfig) -> bool:
    """The first half of each arm, and at least two of its episodes."""
    arm = -(-config.group_size // 2)
    return index % arm < max(2, arm // 2)


def is_sure(task: Task, step: int, index: int, config: GrpoConfig) -> bool:
    """Whether that episode is played whatever the results."""
    return is_first(index, config) or is_drawn(task, step, config)


def tied_groups(episodes: Sequence[Episode], config: GrpoConfig) -> frozenset[int]:
    """Those whose first episodes all ended, with one reward, and which have more to play."""
    size, rewards = sum(is_first(index, config) for index in range(config.group_size)), defaultdict(list)
    for episode in episodes:
        if is_first(episode.index, config):
            rewards[episode.group].append(penalised(episode, config))
    tied = (group for group, own in rewards.items() if own == own[:1] * size)
    return frozenset(tied if size < config.group_size else ())


@dataclass(frozen=True)
class Weights:
    config: GrpoConfig
    step: int
    tied: frozenset[int] = frozenset()

    def by_luck(self, episode: Episode) -> bool:
        """Whether it was played only because its group was drawn."""
        return episode.group in self.tied and not is_first(episode.index, self.config)

    def of_episode(self, episode: Episode) -> float:
        """How many episodes it stands for."""
        return 1 / tie_share(self.config) if self.by_luck(episode) else 1.0

    def of_turn(self, episode: Episode, advantage: float) -> float:
        """The factor of its policy loss and its KL term. With 0 it needs no pass."""
        if advantage and episode.group not in self.tied:
            return 1.0
        return is_drawn(episode.task, self.step, self.config) / tie_share(self.config)
