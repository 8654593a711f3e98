"""A seed bank, written by the teacher from successful and failed episodes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest

from skillforge.core.errors import InputError, RunStopped
from skillforge.core.protocols import ChatModel
from skillforge.core.seeding import keyed_rng, keyed_seed
from skillforge.core.types import Episode
from skillforge.forge import gate, prompts
from skillforge.forge.teacher import addition
from skillforge.forge.transcripts import transcribe
from skillforge.llm.replies import UnusableReply
from skillforge.skills.library import Library
from skillforge.skills.skill import State

log = logging.getLogger(__name__)

ATTEMPTS_PER_SKILL = 2


def distill(
    episodes: Iterable[Episode],
    teacher: ChatModel,
    *,
    general: int = 4,
    per_type: int = 3,
    episodes_shown: int = 4,
    episode_chars: int = 1500,
    max_skill_chars: int = 900,
    seed: int = 0,
) -> Library:
    """Write up to `general` skills for all tasks, and `per_type` for each task type.

    Each round asks for one skill of every scope, and names those already written. Evaluation episodes are
    left out. Every skill passes the gate, so a weak teacher gives fewer than were asked for.
    """
    training = [episode for episode in episodes if episode.stage != "eval"]
    if not training:
        raise InputError("There are no training episodes to distill. Evaluation episodes are never used.")
    if not any(episode.success or episode.feedback for episode in training):
        raise InputError(
            f"All {len(training)} episodes failed, and none has feedback, so a teacher could only guess what "
            "works. Give the environment a solution() or feedback, or distill from a stronger policy."
        )
    pools = {"": training}
    for episode in training:
        if episode.task.type:
            pools.setdefault(episode.task.type, []).append(episode)
    wanted = {task_type: per_type if task_type else general for task_type in sorted(pools)}

    library = Library()
    written: Counter[str] = Counter()
    refused: Counter[str] = Counter()
    for attempt in range(ATTEMPTS_PER_SKILL * max(wanted.values())):
        requests = {}
        for task_type, count in wanted.items():
            if written[task_type] < count and attempt < ATTEMPTS_PER_SKILL * count:
                key = (seed, "distill", task_type, attempt)
                shown = _contrasting(pools[task_type], episodes_shown, key)
                transcripts = [transcribe(episode, episode_chars) for episode in shown]
                requests[task_type] = addition(
                    prompts.DISTILLATION, task_type, transcripts, library, max_skill_chars, keyed_seed(*key)
                )
        if not requests:
            break
        replies = teacher.chat([request.chat for request in requests.values()])
        for (task_type, request), reply in zip(requests.items(), replies, strict=True):
            if isinstance(reply, Exception):
                refused[f"no reply ({reply})"] += 1
                continue
            try:
                skill = request.draft(reply, library).skill
            except UnusableReply:
                refused["unusable"] += 1
                continue
            if refusal := gate.refusal(skill, library, request.answers, max_skill_chars, request.feedback):
                refused[refusal[0]] += 1
                continue
            written[task_type] += 1
            library.add(replace(skill, id=f"seed-{len(library) + 1:03}", state=State.ACTIVE))

    losses = ", ".join(f"{count} {why}" for why, count in refused.most_common())
    if refused and not len(library):
        raise RunStopped(f"The teacher {teacher.name} wrote no usable skill: {losses}.")
    if len(library) < sum(wanted.values()):
        log.warning(
            "The teacher wrote %d of %d skills. Lost: %s.", len(library), sum(wanted.values()), losses
        )
    return Library(sorted(library, key=lambda skill: skill.scope))


def _contrasting(episodes: list[Episode], count: int, key: tuple[str | int, ...]) -> list[Episode]:
    """A success and a failure of one task teach the most. After those, the two kinds alternate."""
    by_task: dict[str, dict[bool, Episode]] = defaultdict(dict)
    for episode in keyed_rng(*key).sample(episodes, len(episodes)):
        by_task[episode.task.id].setdefault(episode.success, episode)
    paired = [(each[True], each[False]) for each in by_task.values() if len(each) == 2]
    lone = [[each[won] for each in by_task.values() if list(each) == [won]] for won in (True, False)]
    return [episode for pair in (*paired, *zip_longest(*lone)) for episode in pair if episode][:count]
