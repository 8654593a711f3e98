"""What the forge remembers for its teacher, and which failures are worth a request."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from skillforge.forge.transcripts import Transcript

MAX_FAILURES, MAX_WINS = 200, 100
"""For each task type."""
ALIKE = 0.5
"""Two tasks are alike if they are nearer than this share of the way from an average pair to equality."""
FIRST_REACH, STIFFNESS = 0.35, 8
"""Such a share is the first guess at a skill's reach. To move it all the way takes so many more wins."""
GIVE_UP_AFTER = 3
"""The tasks of a group for which the teacher has written in vain."""

Likeness = Callable[[Sequence[str]], np.ndarray]
"""Of each of some texts to each, up to 1."""


@dataclass
class Backlog:
    """It holds the text of tasks, so none of it is published."""

    briefings: dict[str, str] = field(default_factory=dict)
    """By task type: the agent's instructions and tools."""
    wins: dict[str, list[Transcript]] = field(default_factory=dict)
    """By task type: the latest successes."""
    resisted: list[str] = field(default_factory=list)
    sources: dict[str, list[str]] = field(default_factory=dict)
    """By skill: the ids of the tasks that it was written from or tried on, which are no evidence for it."""
    answered: dict[str, str] = field(default_factory=dict)
    """By feedback: the skill that mended a failure with it."""
    mergers: dict[str, list[str]] = field(default_factory=dict)
    """By skill: those that it takes the place of once it is proven, besides its parent."""
    reach_tests: list[tuple[float, float]] = field(default_factory=list)
    """The latest tests of one skill alone: its nearness to the task, and what it added."""
    idle_cycles: int = 0
    """In a row, those that changed nothing."""


def groups(
    failures: Sequence[Transcript],
    resisted: Sequence[str],
    wins: Sequence[Transcript],
    likeness: Likeness,
    taught: Sequence[str] = (),
) -> list[list[Transcript]]:
    """Failures that one skill might mend, the largest group first. Its first is the one to solve.

    One that is like the `taught` tasks, which have a skill, comes last: the policy has often just slipped.
    The wins show how near any two tasks are, since the failures may all be of one kind.
    """
    count = len(failures)
    if not count:
        return []
    texts = [*(each.task for each in failures), *resisted, *(each.task for each in wins)]
    near = likeness([*texts, *taught])
    usual = _usual(near[: len(texts), : len(texts)])
    alike = near[:count] >= usual + ALIKE * (1 - usual) + 1e-6
    covered = np.count_nonzero(alike[:, len(texts) :], axis=1) > 0
    open_ = alike[:, count : count + len(resisted)].sum(axis=1) < GIVE_UP_AFTER
    feedback = np.array(_telling([failure.feedback for failure in failures]), dtype=object)
    same = (feedback[:, None] == feedback) & (feedback != "")
    alike = alike[:, :count] | same | np.eye(count, dtype=bool)
    # A draft that has gone back comes first, and then the latest failure.
    claim = np.array([bool(failure.earlier) for failure in failures]) / 2 + np.arange(count) / (2 * count)
    found = []
    while open_.any():
        first = int(np.argmax(np.where(open_, alike[:, open_].sum(axis=1) + claim, -1)))
        members = np.flatnonzero(alike[first] & open_).tolist()
        members.sort(key=lambda each: (*_urgency(failures[each]), each != first, -near[first, each]))
        open_[members] = False
        found.append(members)
    found.sort(key=lambda members: (covered[members].mean() > 0.5, *_urgency(failures[members[0]])))
    return [[failures[each] for each in members] for members in found]


def _urgency(failure: Transcript) -> tuple[int, bool]:
    return -failure.drafts, not failure.earlier


def _telling(feedback: list[str]) -> list[str]:
    """What most failures were told, such as "Wrong.", does not tell them apart."""
    counts = Counter(feedback)
    return [text if 2 * counts[text] <= max(len(feedback), 4) else "" for text in feedback]


def nearest(
    task: str, others: Sequence[Transcript], likeness: Likeness, least: float | None = None
) -> Transcript | None:
    others = [other for other in others if other.task != task]
    if not others:
        return None
    near = likeness([task, *(other.task for other in others)])[0, 1:]
    return others[int(np.argmax(near))] if least is None or near.max() >= least else None


def reach(tests: Sequence[tuple[float, float]], tasks: Sequence[str], likeness: Likeness) -> float | None:
    """The nearness from which a skill is worth showing, by what skills added in `tests` at each nearness."""
    if len(tasks) < 3:
        return None
    usual = _usual(likeness(tasks))
    guess = usual + FIRST_REACH * (1 - usual)
    nearness, leads = np.array([*tests, (guess, 0.0), (-1.0, 0.0)]).T
    gains = (nearness >= nearness[:, None]) @ leads - STIFFNESS * abs(nearness - guess) / (1.001 - usual)
    return float(nearness[np.argmax(gains)])


def _usual(near: np.ndarray) -> float:
    pairs = near[~np.eye(len(near), dtype=bool)]
    return float(pairs.mean()) if len(pairs) > 2 else 0.0
