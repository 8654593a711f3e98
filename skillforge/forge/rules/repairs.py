"""What cycles make of an audit: edits that are tested by the audit's own regression, and deletions.

The first cycle ends the audit. From then on the coins choose between a draft and the folder without it, and
the next cycle comes when all drafts are settled.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from skillforge.core.types import Task
from skillforge.forge import backlog, folder_lessons
from skillforge.forge.ledger import Arms, keep_latest
from skillforge.forge.lesson import Lesson
from skillforge.forge.rules.attribution import Evidence, Finding, findings
from skillforge.forge.rules.audit import AuditLedger, AuditRanking, AuditRule
from skillforge.forge.rules.base import Decision
from skillforge.forge.teacher import MutationRequest
from skillforge.forge.transcripts import Transcript, transcribe
from skillforge.skills.skill import Skill, State

TRIES = 2
"""The requests for one skill, or for one failed task."""
FAILURES_KEPT, TASKS_NAMED = 2, 12
DRAFT_OFFERS = 2, 6
FUTILE = 0.75
"""A draft is given up once its effect is a standard error under this share of a negligible one."""


class RepairLedger(AuditLedger):
    failed: dict[str, list[Transcript]] = {}
    """By task: the latest failures, each with the skills that it loaded."""
    judged: list[str] = []
    """The skills of the user's folder, once the audit has ended."""
    audited: int = 0
    since: int = 0
    """The trials of the audit, and those before the present drafts."""
    asked: list[str] = []
    """What the last cycle sought a draft for."""
    tried: list[str] = []
    reasons: dict[str, str] = {}
    """By skill: why it came or went."""

    def published(self) -> "RepairLedger":
        return super().published().model_copy(update={"failed": {}, "asked": [], "tried": []})


class RepairRanking(AuditRanking):
    _rule: "RepairRule"

    def best(self, task: Task) -> tuple[Skill, ...]:
        drafts = {draft.id for draft in self._rule.drafts}
        return tuple(skill for skill in super().best(task) if skill.id not in drafts)

    def _folder(self, task: Task, withheld: Collection[str]) -> tuple[Skill, ...]:
        rule = self._rule
        # One that is given up stays out, since its harm could hide what another adds.
        drafts = [
            draft
            for draft, doubt in zip(rule.drafts, rule.in_doubt, strict=False)
            if draft.id not in withheld and (doubt or rule.findings[draft.id].verdict == "helps")
        ]
        return (*super()._folder(task, {*withheld, *(draft.parent or "" for draft in drafts)}), *drafts)

    def foremost(self, task: Task, count: int) -> list[Skill]:
        """One at most, or the teacher could merge two of the user's skills."""
        loaded = [skill for skill in self.best(task) if self._rule.rate(task.id, skill.id) > 0.5]
        near = self._retriever.likeness([task.text, *(skill.when_to_apply for skill in loaded)])[0, 1:]
        return [loaded[int(near.argmax())]] if loaded else []


class RepairRule(AuditRule):
    ledger: RepairLedger
    ledger_type, ranking_type = RepairLedger, RepairRanking
    defaults = {**AuditRule.defaults, "failure_chars": 4000, "max_skills": 10_000, "max_retirements": 10_000}
    idle_keys = (*AuditRule.idle_keys, "mutation_prompt", "addition_prompt")
    tries_drafts = writes_from_nothing = True
    closing = False
    """Whether the next cycle is the last, and so must settle what is open."""

    # Evidence.

    def keep_failures(self, arms: Arms, *, has_teacher: bool) -> None:
        """Also with no teacher, since an audit may be resumed with one."""
        for episode in (each for arm in arms for each in arm if self.config.failures_shown):
            if not episode.success:
                loaded = episode.skills if episode.loaded is None else episode.loaded
                failure = replace(transcribe(episode, self.config.failure_chars), skills=loaded)
                keep_latest(self.ledger.failed, episode.task.id, failure, FAILURES_KEPT)

    @property
    def drafts(self) -> list[Skill]:
        judged = self.ledger.judged
        return [skill for skill in self.in_state(State.TRIAL) if skill.id not in judged] if judged else []

    @property
    def finished(self) -> bool:
        return bool(self.ledger.judged) and not (self.drafts or self.ledger.asked)

    @cached_property
    def audit(self) -> Evidence:
        """On the folder as the user gave it."""
        ledger = self.ledger
        if not ledger.judged:
            return self.evidence
        return Evidence(ledger.trials[: ledger.audited], ledger.judged, ledger.tasks)

    @cached_property
    def verdicts(self) -> dict[str, Finding]:
        return findings(self.audit) if self.ledger.judged else self.findings

    @cached_property
    def history(self) -> Evidence:
        trials = self.ledger.trials[: self.ledger.since]
        return Evidence(trials, [skill.id for skill in self.library], self.ledger.tasks)

    def rate(self, task_id: str, skill_id: str | None) -> float:
        """How often the task loaded the skill before the present drafts."""
        history = self.history
        return history.rates[history.tasks.index(task_id), history.skills.index(skill_id)] if skill_id else 0

    def _weigh(self) -> Evidence:
        ledger, drafts = self.ledger, self.drafts
        if not ledger.judged:
            return super()._weigh()
        # An edit of lines is opened where its parent was, so no other task need be played.
        anywhere = any(
            not d.parent or d.when_to_apply != self.library[d.parent].when_to_apply for d in drafts
        )
        tasks = [
            task
            for task, playable in zip(ledger.tasks, self.history.playable, strict=False)
            if playable and (anywhere or any(self.rate(task, draft.parent) for draft in drafts))
        ]
        evidence = Evidence(
            ledger.trials[ledger.since :], [draft.id for draft in drafts], tasks, DRAFT_OFFERS
        )
        for n, draft in enumerate(drafts):
            # It matters where its parent was loaded, too. The task that it was written from proves nothing.
            before = [self.rate(task, draft.parent) for task in evidence.tasks]
            other = [task not in ledger.backlog.sources.get(draft.id, ()) for task in evidence.tasks]
            evidence.rates[:, n] = np.maximum(evidence.rates[:, n], before) * other
        return evidence

    def _doubts(self) -> np.ndarray:
        if not self.ledger.judged:
            return super()._doubts()
        bar, found = FUTILE * self.audit.margin, self.findings.values()
        return super()._doubts() & np.array([(each.effect or 0) + each.error >= bar for each in found], bool)

    def _suspects(self) -> np.ndarray:
        return super()._suspects() & (not self.ledger.judged)

    def forget_findings(self) -> None:
        super().forget_findings()
        for name in ("audit", "verdicts", "history"):
            vars(self).pop(name, None)

    def finding(self, skill: Skill) -> Finding:
        return self.verdicts.get(skill.id) or super().finding(skill)

    # Verdicts.

    def before_judging(self) -> None:
        ledger = self.ledger
        if not ledger.judged:
            ledger.judged = self.evidence.skills
            ledger.audited = ledger.since = len(ledger.trials)
            self.forget_findings()
        ledger.tried += [] if ledger.silent_cycles else ledger.asked
        ledger.asked = []

    def promote(self) -> list[Decision]:
        decisions = []
        for draft, doubt in zip(self.drafts, self.in_doubt, strict=True):
            found = self.findings[draft.id]
            if found.verdict == "helps":
                decisions.append(Decision(draft.id, "promoted", f"the change adds {_measure(found)}"))
                if draft.parent:
                    decisions.append(Decision(draft.parent, "retired", f"{draft.id} does better", "replaced"))
            elif doubt and self.closing:
                decisions.append(
                    Decision(draft.id, "retired", "the budget ended before its test", "unproven")
                )
            else:
                why = "no task that could test it loaded it"
                why = f"the change adds only {_measure(found)}" if found.interval else why
                decisions.append(Decision(draft.id, "retired", why, "no_effect"))
        return decisions

    def retire(self) -> list[Decision]:
        """A harmful skill goes once the teacher has failed to mend it."""
        decisions = []
        for skill in self._culprits():
            if self.closing or self.ledger.tried.count(skill.id) >= TRIES:
                found = self.verdicts[skill.id]
                beside = "".join(f", beside {self.library[other].name}" for other in found.clashes)
                why = f"it adds {_measure(found)}{beside}, and no edit was shown to mend it"
                decisions.append(Decision(skill.id, "retired", why, "harmful"))
        return decisions

    def applied(self, decision: Decision) -> None:
        if decision.reason != "replaced":
            self.ledger.reasons[decision.skill] = decision.summary

    def eviction_order(self) -> list[Decision]:
        return []

    def _culprits(self) -> list[Skill]:
        """Of skills that harm beside each other, only the worst."""
        chosen: list[str] = []
        for skill_id, found in sorted(self.verdicts.items(), key=lambda item: item[1].effect or 0):
            if found.verdict == "harms" and not (
                self.library[skill_id].pinned or {*found.clashes} & {*chosen}
            ):
                chosen.append(skill_id)
        return [self.library[each] for each in chosen if self.library[each].state is not State.RETIRED]

    # Writing.

    def parent_weights(self) -> dict[str, float]:
        # A skill that is passed over matters only where a task fails.
        unloaded = (
            skill
            for skill in self.library.living()
            if skill.id in self.verdicts and not (self.verdicts[skill.id].loaded or skill.pinned)
        )
        parents = [*self._culprits(), *(unloaded if self._failures() else ())]
        return {skill.id: 1.0 for skill in parents if self.ledger.tried.count(skill.id) < TRIES}

    def before_writing(self) -> None:
        """New advice waits for the repairs, and comes singly, since two like drafts hide each other."""
        ledger = self.ledger
        ledger.since = len(ledger.trials)
        self.forget_findings()
        returned = [each for waiting in ledger.type_failures.values() for each in waiting]
        ledger.type_failures = {}
        if self.closing or self.parent_weights():
            return
        again = [each for each in returned if ledger.tried.count(_key(each)) < TRIES]
        fresh = [each for each in self._failures() if _key(each) not in ledger.tried and self._fails(each.id)]
        for failure, *_ in backlog.groups(again or fresh, [], [], self.retriever.likeness)[:1]:
            ledger.type_failures, ledger.asked = {failure.type: [failure]}, [_key(failure)]

    def recast(self, request: MutationRequest) -> MutationRequest:
        assert isinstance(request, Lesson)
        parent, seed, limit = request.parent, request.chat.seed or 0, self.config.max_child_chars
        if not parent:
            return folder_lessons.edit(request, request.transcripts, "", limit, seed)
        self.ledger.asked.append(parent.id)
        note = " ".join(self._earlier(parent))
        if self.verdicts[parent.id].loaded:
            return folder_lessons.edit(request, self._harmed(parent), note, limit, seed)
        tasks = [each.task for each in self._failures()]
        near = self.retriever.likeness([f"{parent.name} {parent.principle}", *tasks])[0, 1:]
        nearest = [tasks[n] for n in np.argsort(-near, kind="stable")[:TASKS_NAMED]]
        return folder_lessons.description(parent, nearest, note, seed)

    def _failures(self) -> list[Transcript]:
        return [self.ledger.failed[task][-1] for task in self.ledger.tasks if task in self.ledger.failed]

    def _fails(self, task_id: str) -> bool:
        """As often as not, in the runs that had just those of the task's skills that the folder has now."""
        history, row = self.history, self.history.tasks.index(task_id)
        living = np.array([skill.state is not State.RETIRED for skill in self.library])
        alike = (history.shown == living)[:, history.rates[row] > 0.5].all(axis=1)
        scores = history.score[alike & history.played & (history.task == row)]
        return bool(history.playable[row] and 2 * (scores >= 1).sum() <= len(scores))

    def _harmed(self, skill: Skill) -> list[Transcript]:
        """Failures on the tasks that it costs the most."""
        audit, n = self.audit, self.audit.skills.index(skill.id)
        means = [
            (audit.by_task(np.nan_to_num(audit.score) * side) + 0.5) / (audit.by_task(side * 1.0) + 1)
            for side in (audit.played & audit.shown[:, n], audit.played & ~audit.shown[:, n])
        ]
        harm = dict(zip(audit.tasks, (means[1] - means[0]) * audit.rates[:, n], strict=True))
        tasks = sorted((task for task in self.ledger.tasks if harm[task] > 0), key=lambda task: -harm[task])
        failures = {
            t: each for t in tasks for each in self.ledger.failed.get(t, ()) if skill.id in each.skills
        }
        # Without its id it is not replayed. Bad luck there could have a skill deleted that was mended.
        return [replace(each, id="") for each in failures.values()][: self.config.failures_shown]

    def _earlier(self, parent: Skill) -> Iterator[str]:
        for child in (skill for skill in self.library if skill.parent == parent.id):
            lines = [
                line for line in child.principle.splitlines() if line not in parent.principle.splitlines()
            ]
            said = " ".join(lines) if child.when_to_apply == parent.when_to_apply else child.when_to_apply
            yield f'Your earlier change, "{said}", did not help. Make another.'


def _key(failure: Transcript) -> str:
    return f"task {failure.id}"


def _measure(found: Finding) -> str:
    assert found.interval
    low, high = found.interval
    return f"{found.effect:+.2f} where it is loaded (95% interval {low:+.2f} to {high:+.2f})"
