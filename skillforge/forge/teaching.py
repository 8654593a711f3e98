"""The teacher's half of a cycle: choose failures that matter, then try each draft before it is admitted.

It plays nothing itself. It yields probes and is sent their episodes, so that any loop can drive it.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from skillforge.core.seeding import keyed_seed
from skillforge.core.types import Episode, Task
from skillforge.forge import backlog, teacher
from skillforge.forge.lesson import lesson
from skillforge.forge.rules.base import CreditRule
from skillforge.forge.teacher import Draft, Key, MutationRequest
from skillforge.forge.transcripts import Transcript, transcribe
from skillforge.skills.retrieval import adopt
from skillforge.skills.skill import Skill, State

SKILLS_SHOWN = 2
"""To the teacher, of those that the failure had."""
TASKS_COMPARED = 8
"""Of each skill's own, to tell whether a failure is of its kind."""
TRYOUT_EPISODES = 4
"""The most for one draft: the teacher's solution, two failures, and a success."""
PROBES_PER_REQUEST = TRYOUT_EPISODES + 2
MAX_DRAFTS = 3
"""For a failure that each of them moves on to another error."""


@dataclass(frozen=True)
class Probe:
    """An episode that the cycle wants played. It is no evidence, and nothing is trained on it."""

    task_id: str
    skills: tuple[Skill, ...] = ()
    reply: str | None = None
    """The teacher's own, to be graded in place of the policy's."""


Result = TypeVar("Result")
Probing = Generator[list[Probe], Sequence[Episode | None], Result]
"""None stands for an episode that a fault cost. No probes at all mean that the teacher is asked next."""


def advance(
    steps: Probing[Result], played: Sequence[Episode | None] | None = None
) -> tuple[list[Probe], Result | None]:
    """The probes that are wanted next, or else the result."""
    try:
        return next(steps) if played is None else steps.send(played), None
    except StopIteration as end:
        return [], end.value


@dataclass
class Tryout:
    request: MutationRequest
    draft: Draft
    refusal: tuple[str, str] | None = None
    checked: bool = False
    """Whether the teacher solved the task by it."""
    mended: list[Transcript] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)

    @property
    def suited(self) -> Sequence[Transcript]:
        """The failures for which it should be retrieved. Alike ones may well need another skill."""
        return self.mended or self.request.transcripts[: 1 if self.trials else None]


class Teaching:
    def __init__(self, rule: CreditRule, key: Key, episodes: float) -> None:
        """`episodes` are the most that it may play."""
        self._rule, self._key, self._episodes = rule, key, 0 if rule.config.append_only else episodes
        self._config, self._library, self._ledger = rule.config, rule.library, rule.ledger
        self._backlog, self._likeness = rule.ledger.backlog, rule.retriever.likeness
        self._groups: dict[str, list[Transcript]] = {}
        """By the id of the task that a request is about: the failures that are like it."""
        self._moved: dict[str, Transcript] = {}
        """By the same id: how it failed with the draft, if that was in a new way."""

    def additions(self, limit: int) -> Probing[list[MutationRequest]]:
        """One request for each of the largest groups of failures that today's library would not mend."""
        if self._episodes:
            limit = int(min(limit, max(1, self._episodes / PROBES_PER_REQUEST)))
        waiting = self._ledger.type_failures
        known = [
            (name, each) for name, failures in waiting.items() for each in failures if self._answer(each)
        ]
        yield from self._recheck(
            known[: int(min(len(known), max(0, self._episodes - TRYOUT_EPISODES * limit)))]
        )
        found = self._in_turns()[: 2 * limit]
        heads = yield from self._recheck([(name, group[0]) for name, group in found])
        requests: list[MutationRequest] = []
        for (name, group), head in zip(found, heads, strict=True):
            if len(requests) < limit or not head:
                waiting[name] = [each for each in waiting[name] if each.id not in {one.id for one in group}]
            if head and len(requests) < limit:
                self._groups[head.id] = [head, *group[1:]]
                requests.append(self._request(name, self._groups[head.id]))
        return requests

    def _in_turns(self) -> list[tuple[str, list[Transcript]]]:
        """The task types take turns with their groups, since one skill may mend all of a type."""
        ledger, ranked = self._ledger, []
        taught = [task for skill in self._library.living() for task in skill.tasks[:TASKS_COMPARED]]
        for name, failures in sorted(ledger.type_failures.items()):
            wins, past = self._backlog.wins.get(name, []), ledger.baselines.previous.get(name)
            groups = backlog.groups(failures, self._backlog.resisted, wins, self._likeness, taught)
            for turn, group in enumerate(groups):
                ranked.append(((turn, -len(group), past.mean if past else 0), name, group))
        return [(name, group) for _, name, group in sorted(ranked, key=lambda each: each[0])]

    def rewrite(self, parent: Skill) -> MutationRequest:
        failures = self._ledger.failures.get(parent.id, [])[::-1]
        return self._lesson(failures[0].type if failures else "", failures, [parent], parent)

    def _answer(self, failure: Transcript) -> Skill | None:
        """The skill that mended a failure with the same feedback, if this one went without it."""
        known = self._backlog.answered.get(failure.feedback)
        living = known and known not in failure.skills and self._library[known].state is not State.RETIRED
        return self._library[known] if known and living else None

    def _recheck(self, failures: list[tuple[str, Transcript]]) -> Probing[list[Transcript | None]]:
        """Each as it fails with the skills that it would get now. None if it does not, or may not."""
        ranking, asked = self._rule.ranking, dict[int, tuple[Skill | None, Probe]]()
        for place, (_, failure) in enumerate(failures):
            task = _task(failure)
            likeliest = self._answer(failure) or next(iter(ranking.foremost(task, 1)), None)
            skills = ranking.with_draft(task, likeliest) if likeliest else ranking.best(task)
            had, gets = set(failure.skills), {skill.id for skill in skills}
            # The teacher would copy the steps that a far or retired skill has led to.
            misled = had - gets and not (failure.one_reply or failure.earlier)
            if (gets - had or misled) and not self._config.append_only:
                asked[place] = likeliest, Probe(failure.id, skills)
        played = dict(
            zip(asked, (yield from self._play([probe for _, probe in asked.values()])), strict=True)
        )
        current: list[Transcript | None] = []
        for place, (name, failure) in enumerate(failures):
            fresh: Transcript | None = None if place in asked else failure
            if (episode := played.get(place)) and not episode.success:
                fresh = transcribe(episode, self._config.failure_chars)
                fresh = replace(
                    fresh, earlier=failure.earlier, drafts=failure.drafts, misread=failure.misread
                )
            elif episode and (skill := asked[place][0]) and self._rule.by_text:
                adopt(self._library, skill.id, [failure.task])
            others = (fresh if each is failure else each for each in self._ledger.type_failures[name])
            self._ledger.type_failures[name] = list(filter(None, others))
            current.append(fresh)
        return current

    def _request(self, task_type: str, group: list[Transcript]) -> MutationRequest:
        config, failure = self._config, group[0]
        if template := config.addition_prompt:
            seed, limit = self._seed(failure), config.max_child_chars
            shown = group[: config.failures_shown]
            return teacher.addition(template, task_type, shown, self._library, limit, seed)
        if any(each.misread for each in group):
            # It may have copied a skill or a success that no longer holds, so it now sees neither.
            return self._lesson(task_type, group, [], unaided=True)
        had = [each for each in self._rule.ranking.foremost(_task(failure), SKILLS_SHOWN) if not each.pinned]
        return self._lesson(task_type, group, [skill for skill in had if skill.id in failure.skills])

    def _lesson(
        self,
        task_type: str,
        failures: list[Transcript],
        shown: list[Skill],
        parent: Skill | None = None,
        *,
        unaided: bool = False,
    ) -> MutationRequest:
        failures, wins = failures[: self._config.failures_shown], self._backlog.wins.get(task_type, [])
        return lesson(
            failures,
            self._near_win(failures[0]) if failures and not unaided else None,
            shown,
            self._backlog.briefings.get(task_type, ""),
            scope=(task_type,) if task_type else (),
            solves=bool(failures) and all(each.one_reply for each in (*failures, *wins)),
            max_chars=self._config.max_child_chars,
            seed=self._seed(failures[0]) if failures else keyed_seed(*self._key, parent.id if parent else ""),
            parent=parent,
            note=self._rule.note_for_teacher(parent) if parent else "",
        )

    def _seed(self, failure: Transcript) -> int:
        return keyed_seed(*self._key, failure.id)

    def _near_win(self, failure: Transcript) -> Transcript | None:
        """The nearest success, if the task is near enough to teach anything."""
        wins = self._backlog.wins.get(failure.type, [])
        return backlog.nearest(failure.task, wins, self._likeness, self._ledger.reach)

    def try_out(self, tryouts: Sequence[Tryout]) -> Probing[None]:
        """Sets each one's refusal. What a fault kept from being played counts for nothing."""
        tryouts = [each for each in tryouts if each.request.transcripts and each.request.transcripts[0].id]
        solved = [each for each in tryouts if each.draft.solution]
        probes = [Probe(each.request.transcripts[0].id, reply=each.draft.solution) for each in solved]
        for tryout, episode in zip(solved, (yield from self._play(probes)), strict=True):
            failure, solution = tryout.request.transcripts[0], tryout.draft.solution
            if episode and not _improves(episode, failure):
                tryout.refusal = "wrong_solution", f"its own solution, {solution}, was wrong"
            # To repeat the feedback shows nothing about the rule.
            tryout.checked = bool(episode) and not tryout.refusal and solution not in failure.feedback
            _note(tryout, "solution", episode)

        # A teacher slips in applying a right rule, and so does a policy. So either may vouch for it.
        replays = [(each, failure) for each in tryouts for failure in self._failures(each)[:2]]
        for (tryout, failure), episode in zip(replays, (yield from self._replay(replays)), strict=True):
            if episode and _improves(episode, failure):
                tryout.mended.append(failure)
                tryout.refusal = None
            elif episode and not (tryout.refusal or tryout.mended or tryout.checked):
                tryout.refusal = (
                    "mends_nothing",
                    f"the agent had it, and still failed, with: {_actions(episode)}",
                )
                self._note_move(failure, episode)
            _note(tryout, "failure", episode)

        wins = [(each, win) for each in tryouts if each.mended and (win := self._won_before(each))]
        for (tryout, win), episode in zip(wins, (yield from self._replay(wins)), strict=True):
            if episode and not episode.success:
                self._after_a_loss(tryout, win, episode)
            _note(tryout, "success", episode)

    def _note_move(self, failure: Transcript, episode: Episode) -> None:
        """An environment tells of one missing step at a time, so a procedure may take several drafts."""
        if failure.one_reply or failure.drafts + 1 >= MAX_DRAFTS:
            return
        fresh = transcribe(episode, self._config.failure_chars)
        if fresh.feedback != failure.feedback:
            self._moved[failure.id] = replace(fresh, skills=failure.skills, drafts=failure.drafts + 1)

    def _failures(self, tryout: Tryout) -> Sequence[Transcript]:
        return self._groups.get(tryout.request.transcripts[0].id) or tryout.request.transcripts

    def _won_before(self, tryout: Tryout) -> Transcript | None:
        """A task that the draft might spoil: one that its parent has won, or else a near one."""
        failure, parent = tryout.request.transcripts[0], tryout.draft.skill.parent
        own = [win for win in self._backlog.wins.get(failure.type, []) if parent in win.skills]
        return backlog.nearest(failure.task, own, self._likeness) if own else self._near_win(failure)

    def _after_a_loss(self, tryout: Tryout, win: Transcript, episode: Episode) -> None:
        """One loss may be chance, so it costs a draft only its claim to other tasks, or one return."""
        if alone := tryout.draft.alone:
            tryout.draft = Draft(alone)
        elif tryout.draft.skill.parent and not tryout.request.transcripts[0].earlier:
            why = f'with it, the agent failed "{win.task}", which it had solved, with: {_actions(episode)}'
            tryout.refusal = "breaks_a_success", why

    def _replay(self, pairs: Sequence[tuple[Tryout, Transcript]]) -> Probing[Sequence[Episode | None]]:
        ranking = self._rule.ranking
        probes = [
            Probe(played.id, ranking.with_draft(_task(played), each.draft.skill, each.draft.merges))
            for each, played in pairs
        ]
        return (yield from self._play(probes))

    def _play(self, probes: list[Probe]) -> Probing[Sequence[Episode | None]]:
        afforded = probes[: int(min(len(probes), max(self._episodes, 0)))]
        self._episodes -= len(afforded)
        played = (yield afforded) if afforded else ()
        return [*played, *[None] * (len(probes) - len(afforded))]

    def admitted(self, tryout: Tryout, skill_id: str) -> None:
        """The skill is retrieved for the tasks that it mended, and is judged on others."""
        seen = [*tryout.request.transcripts, *(self._failures(tryout)[:2] if tryout.trials else ())]
        self._backlog.sources[skill_id] = sorted({each.id for each in seen})
        self._backlog.answered |= {each.feedback: skill_id for each in tryout.mended if each.feedback}
        if tryout.draft.merges:
            self._backlog.mergers[skill_id] = list(tryout.draft.merges)
        if self._rule.by_text:
            parents = filter(None, (tryout.draft.skill.parent, *tryout.draft.merges))
            inherited = [example for parent in parents for example in self._library[parent].examples]
            adopt(self._library, skill_id, [*inherited, *(each.task for each in tryout.suited)])

    def refused(self, request: MutationRequest, child: Skill | None, code: str, why: str) -> None:
        """The failure goes back once, with what happened, unless that would only bring the same reply."""
        if request.parent or not request.transcripts:
            return
        group = self._groups.get(request.transcripts[0].id) or request.transcripts
        failure, *alike = (replace(each, misread=each.misread or code == "wrong_solution") for each in group)
        waiting = self._ledger.type_failures.setdefault(failure.type, [])
        if code == "mends_nothing" and (moved := self._moved.get(failure.id)):
            # Its draft is not quoted, since it would be copied. The agent's steps show it.
            had = "Your last skill took it that far. Keep the steps that worked, and add what is missing."
            waiting += [*alike, replace(moved, earlier=had)]
            return
        # A teacher stands by its solution, and by a skill that it was shown. Another task may move it.
        if (stands := bool(alike) and code in ("wrong_solution", "near_copy")) or failure.earlier:
            self._backlog.resisted = [*self._backlog.resisted, failure.task][-backlog.MAX_FAILURES :]
            waiting += alike if stands else ()
            return
        rule = f'"{child.principle.splitlines()[0]}"' if child else "reply"
        again = replace(failure, earlier=f"Your last skill, {rule}, was refused: {why}. Write another.")
        waiting += [*alike, again]


def _task(transcript: Transcript) -> Task:
    return Task(transcript.id, transcript.task, transcript.type)


def _improves(episode: Episode, failure: Transcript) -> bool:
    return episode.success or episode.score > failure.score


def _actions(episode: Episode) -> str:
    return " ".join("; ".join(turn.action or turn.reply for turn in episode.turns).split())[:300]


def _note(tryout: Tryout, kind: str, episode: Episode | None) -> None:
    if episode:
        tryout.trials.append({"kind": kind, "task": episode.task.id, "success": episode.success})
