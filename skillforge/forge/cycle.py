"""One pass of the lifecycle: ask the rule, call the teacher, change the library, write the events."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from skillforge.core.protocols import ChatModel, ChatReply
from skillforge.core.seeding import keyed_seed
from skillforge.core.types import Event, Stage
from skillforge.forge import gate, teacher
from skillforge.forge.lesson import NoChange
from skillforge.forge.rules.base import CreditRule, Decision
from skillforge.forge.teacher import MutationRequest
from skillforge.forge.teaching import Probing, Teaching, Tryout
from skillforge.llm.replies import UnusableReply
from skillforge.skills.retrieval import adopt
from skillforge.skills.skill import Skill, State

Refusal = tuple[str, str]
"""A code, and a clause that says why."""

MAX_LABELS = 50
"""In one cycle. A large seed library can lose thousands of skills to the cap at once."""

_COPIES = "near_copy", "duplicate"
_STATE_AFTER = {
    "promoted": State.ACTIVE,
    "demoted": State.ACTIVE,
    "revived": State.ACTIVE,
    "stabilised": State.STABLE,
    "retired": State.RETIRED,
}


def measures(skill: Skill, rule: CreditRule) -> dict[str, float | None]:
    mean, low, high = rule.effect(skill) or (None, None, None)
    return {"fitness": rule.config.fitness(skill), "effect": mean, "effect_low": low, "effect_high": high}


class Cycle:
    def __init__(
        self,
        rule: CreditRule,
        chat: ChatModel | None,
        seed: int,
        stage: Stage,
        step: int,
        episodes: float = 0,
    ) -> None:
        self.rule, self.config, self.library, self.ledger = rule, rule.config, rule.library, rule.ledger
        self.teacher, self.stage, self.step = chat, stage, step
        self.events: list[Event] = []
        self._key = seed, "teacher", stage, step
        self._teaching = Teaching(rule, self._key, episodes if rule.tries_drafts else 0)

    def announce(self) -> list[Event]:
        for skill in self.library.living():
            self._log("seeded", skill, "it is in the seed library")
        return self.events

    def pre_retire(self) -> list[Event]:
        self.rule.close_period(self.step)
        self._apply(self._unpinned(self.rule.pre_retire()))
        next(self._consult([], [], None), None)  # With no request, it has nothing to play.
        return self.events

    def end_trials(self) -> list[Event]:
        self._apply(self.rule.end_trials())
        return self.events

    def run(self, most_requests: int | None) -> Probing[list[Event]]:
        config, rule = self.config, self.rule
        rule.close_period(self.step)
        for skill in self.library.living():
            self._note_peak(skill)

        rule.before_judging()
        if config.retires:
            self._apply(self._unpinned([*rule.merge(), *self._merged()]))
        self._apply(rule.promote())
        self._apply(rule.demote())
        if config.retires:
            self._retire(self._unpinned(rule.retire()))
        self._apply(rule.stabilise())
        if config.retires:
            self._apply(rule.revive())

        rule.before_writing()
        rule.ranking.rebuild()
        requests = list(map(rule.recast, (yield from self._requests(most_requests))))
        yield []
        excess = len(self.library.living()) + len(requests) - config.max_skills
        yield from self._consult(requests, self._evictable()[: max(0, excess)], most_requests)
        if any(event.kind not in ("held", "mutation_failed") for event in self.events):
            self.ledger.backlog.idle_cycles = 0
        elif most_requests != 0:  # With no room to write, it could not have found anything.
            self.ledger.backlog.idle_cycles += 1
        return self.events

    def _merged(self) -> list[Decision]:
        """A merger's other parents go once it is proven."""
        library, mergers = self.library, self.ledger.backlog.mergers
        proven = [child for child in mergers if library[child].state is State.STABLE]
        return [
            Decision(other, "retired", f"it was merged into {child}", "replaced")
            for child in proven
            for other in mergers.pop(child)
            if library[other].state is not State.RETIRED
        ]

    def _unpinned(self, decisions: Iterable[Decision]) -> list[Decision]:
        return [decision for decision in decisions if not self.library[decision.skill].pinned]

    def _retire(self, verdicts: list[Decision]) -> None:
        held = {verdict.skill: verdict for verdict in verdicts if verdict.kind == "held"}
        retired = [verdict for verdict in verdicts if verdict.kind == "retired"]
        self._apply([*retired[: self.config.max_retirements], *held.values()])
        for skill_id, history in self.ledger.histories.items():
            history.held = skill_id in held

    def _apply(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            skill, history = self.library[decision.skill], self.ledger.history(decision.skill)
            if decision.kind == "held":
                # Once for each spell, or a weak policy would bury the log.
                if not history.held:
                    self._log("held", skill, decision.summary, decision.reason)
                history.held = True
                continue
            self.library.update(replace(skill, state=_STATE_AFTER[decision.kind]))
            self.rule.applied(decision)
            if decision.kind == "revived" or decision.reason in ("replaced", "duplicate"):
                history.may_return = False
            details = self._obituary(skill, decision) if decision.kind == "retired" else {}
            self._log(decision.kind, skill, decision.summary, decision.reason, **details)
            history.was_stable |= decision.kind == "stabilised"

    def _note_peak(self, skill: Skill) -> None:
        history = self.ledger.history(skill.id)
        history.was_stable |= skill.state is State.STABLE
        if self.config.is_warm(skill):
            history.peak_fitness = max(history.peak_fitness or 0.0, self.config.fitness(skill))

    def _obituary(self, skill: Skill, decision: Decision) -> dict[str, Any]:
        self._note_peak(skill)
        history = self.ledger.history(skill.id)
        peak, now = history.peak_fitness, self.config.fitness(skill)
        return {
            "peak_fitness": peak,
            "drop": None if peak is None else peak - now,
            "was_stable": history.was_stable,
            "delayed_obsolescence": self.rule.is_delayed_obsolescence(decision),
            "failure_category": None,
            "labelled_by": None,
        }

    def _requests(self, most: int | None) -> Probing[list[MutationRequest]]:
        config, library = self.config, self.library
        if self.teacher is None or not config.mutation or most == 0:
            return []
        limit = min(config.max_mutations, most or config.max_mutations)
        if config.retires:
            limit = min(limit, max(0, config.max_skills - len(library.living()) + len(self._evictable())))
        weights = {
            parent: w for parent, w in self.rule.parent_weights().items() if not library[parent].pinned
        }
        parents = [library[parent] for parent in teacher.draw_parents(weights, self._key)]
        # Where failures wait for a skill, rewrites get a third of the requests.
        new = yield from self._teaching.additions(limit - min(len(parents), limit // 3))
        plain = config.mutation_prompt or not self.rule.tries_drafts
        return [
            teacher.mutation(parent, self.ledger.failures.get(parent.id, []), config, self._key)
            if plain
            else self._teaching.rewrite(parent)
            for parent in parents[: limit - len(new)]
        ] + new

    def _evictable(self) -> list[Decision]:
        return self._unpinned(self.rule.eviction_order()) if self.config.retires else []

    def _consult(
        self, requests: Sequence[MutationRequest], evictions: Sequence[Decision], most: int | None
    ) -> Probing[None]:
        """One batch asks for the children and for labels, also of the skills that children would evict."""
        ledger, categories = self.ledger, self.config.failure_categories
        leaving = {event.skill: event.evidence["summary"] for event in self._retirements()}
        leaving |= {decision.skill: decision.summary for decision in evictions}
        most_labels = MAX_LABELS if most is None else min(MAX_LABELS, most - len(requests))
        labels = {
            skill: teacher.label_request(
                self.library[skill],
                summary,
                ledger.failures.get(skill, []),
                categories,
                keyed_seed(*self._key, "label", skill),
            )
            for skill, summary in islice(leaving.items(), most_labels)
            if self.teacher and categories
        }
        batch = [request.chat for request in requests] + list(labels.values())
        replies = self.teacher.chat(batch) if self.teacher and batch else []
        if replies and self.stage == "rl":
            silent = all(isinstance(reply, Exception) for reply in replies)
            ledger.silent_cycles = ledger.silent_cycles + 1 if silent else 0

        read = [self._read(request, reply) for request, reply in zip(requests, replies, strict=False)]
        yield from self._teaching.try_out(
            [each for each in read if isinstance(each, Tryout) and self._is_worth_trying(each)]
        )
        for request, reply, outcome in zip(requests, replies, read, strict=False):
            self._admit(request, reply, outcome)
        self._apply(evictions[: max(0, len(self.library.living()) - self.config.max_skills)])
        answers = zip(labels, replies[len(requests) :], strict=True)
        labelled = {skill: teacher.read_label(reply, categories) for skill, reply in answers}
        for event in self._retirements():
            if self.teacher and (label := labelled.get(event.skill)):
                event.evidence.update(failure_category=label, labelled_by=f"model:{self.teacher.name}")
            ledger.forget(event.skill)

    def _read(self, request: MutationRequest, reply: ChatReply | Exception) -> Tryout | Refusal:
        if isinstance(reply, Exception):
            return "no_reply", f"the teacher gave no reply: {reply}"
        try:
            return Tryout(request, request.draft(reply, self.library))
        except NoChange as nothing:
            return "no_change", str(nothing)
        except UnusableReply as problem:
            return "unusable", f"the teacher's reply is unusable: {problem}"

    def _gate(self, tryout: Tryout) -> Refusal | None:
        child, request, limit = tryout.draft.skill, tryout.request, self.config.max_child_chars
        if not self.config.gates:
            return gate.duplicate(child, self.library.living())
        parent = self.library[child.parent] if child.parent else None
        return gate.refusal(child, self.library, request.answers, limit, request.feedback, parent)

    def _is_worth_trying(self, tryout: Tryout) -> bool:
        """A copy is tried too, if its original would take over the failures: teachers copy in error."""
        if not (refusal := self._gate(tryout)):
            return True
        request = tryout.request
        original = gate.original(tryout.draft.skill, self.library.living(), request.feedback)
        lacked = original and any(original.id not in each.skills for each in request.transcripts)
        return bool(refusal[0] in _COPIES and self.rule.by_text and lacked)

    def _admit(
        self, request: MutationRequest, reply: ChatReply | Exception, outcome: Tryout | Refusal
    ) -> None:
        tryout = outcome if isinstance(outcome, Tryout) else None
        child, parent = tryout.draft.skill if tryout else None, request.parent
        # The gate is asked again, since this batch may have brought the same skill twice.
        refusal = outcome if isinstance(outcome, tuple) else outcome.refusal or self._gate(outcome)
        if child and child.parent:
            parent = self.library[child.parent]
        answer = ChatReply("") if isinstance(reply, Exception) else reply
        exchange: dict[str, Any] = {
            "parent": parent.id if parent else None,
            "parent_text": teacher.one_line(parent) if parent else None,
            "child_text": teacher.one_line(child) if child else None,
            "request": [dict(message) for message in request.chat.messages],
            "reply": None if isinstance(reply, Exception) else reply.text,
            "verdict": refusal[0] if refusal else "accepted",
            "teacher": self.teacher.name if self.teacher else None,
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
        } | ({"trials": tryout.trials} if tryout and tryout.trials else {})
        if tryout and refusal and refusal[0] in _COPIES:
            refusal = self._merge(tryout) or refusal
            exchange["verdict"] = refusal[0]
        if refusal:
            code, why = refusal
            if code not in ("merged", "no_reply"):
                self._teaching.refused(request, child, code, why)
            self._log("mutation_failed", parent or Skill("", "a new skill", ""), why, code, **exchange)
        elif tryout and child:
            self.library.add(child := replace(child, id=teacher.free_id(child.parent, self.library)))
            self._teaching.admitted(tryout, child.id)
            summary = f"written from {len(request.transcripts)} failed episodes"
            if parent:
                summary += f" of {parent.id}, which succeeded in {parent.successes} of {parent.uses}"
            if tryout.mended:
                summary += f", and mended {len(tryout.mended)} on replay"
            self._log("mutated" if parent else "added", child, summary, **exchange)

    def _merge(self, tryout: Tryout) -> Refusal | None:
        """The teacher has written what a skill says already, so that skill is the one for these failures."""
        child, request = tryout.draft.skill, tryout.request
        original = gate.original(child, self.library, request.feedback)
        if not original or original.id == child.parent:
            return None
        history = self.ledger.history(original.id)
        if original.state is State.RETIRED:
            retired_now = any(event.skill == original.id for event in self._retirements())
            full = len(self.library.living()) >= self.config.max_skills
            if retired_now or full or not (self.rule.gives_second_trials and history.may_return):
                return None
            self.ledger.start_afresh(original.id, self.step)
            self.library.update(replace(original, state=State.TRIAL))
            self._log("revived", original, "the teacher wrote it again, so it gets a second trial")
        elif not self.rule.by_text or all(original.id in each.skills for each in request.transcripts):
            return None
        if self.rule.by_text:
            inherited = request.parent.examples if request.parent else ()
            adopt(self.library, original.id, [*inherited, *(each.task for each in tryout.suited)])
            self.ledger.backlog.answered |= {
                each.feedback: original.id for each in tryout.suited[:1] if each.feedback
            }
        return "merged", f"it says what {original.id} says, which takes over its tasks"

    def _retirements(self) -> list[Event]:
        return [event for event in self.events if event.kind == "retired"]

    def _log(self, kind: str, skill: Skill, summary: str, reason: str = "", **details: Any) -> None:
        numbers = measures(skill, self.rule)
        evidence = {"name": skill.name, "uses": skill.uses, "successes": skill.successes, "summary": summary}
        evidence |= numbers if self.rule.compares_arms else {"fitness": numbers["fitness"]}
        self.events.append(Event(kind, self.stage, self.step, skill.id, reason, evidence | details))
