"""The lifecycle that grows and prunes a library, by how sure it is that each skill is worth its place."""

from dataclasses import replace

from skillforge.core.types import Episode
from skillforge.forge import gate
from skillforge.forge.ranking import Priority
from skillforge.forge.rules.base import FITNESS_THRESHOLDS, Decision, decide
from skillforge.forge.rules.beliefs import LEAST_TESTS, WATCH, Belief, Watch
from skillforge.forge.rules.evidence import PairedEvidence
from skillforge.skills.retrieval import adopt
from skillforge.skills.skill import Skill, State

RETIRE_UNDER, DEMOTE_UNDER, STABLE_FROM = 0.11, 0.7, 0.95
"""Chances that a skill is worth its place."""
HARMFUL_FROM = 0.9
AWAITS_PROOF = 0.3
"""The least doubt about a skill that is not stable, or one that surely helps would never be proven."""
HARM_SHOWN, HELP_SHOWN = 10, 20
"""E-values: to retire a skill where evidence is plentiful, and to revive one."""
LEARNED_SHARE, LEARNED_SLACK = 0.5, 0.05
"""A learned skill has surely lost this share of its effect, less what is lost as success nears 1."""
HOPELESS_SUCCESS = 0.03
"""A policy that all but never succeeds shows nothing about its skills, since both arms always fail."""
FOLLOWED_FROM = 0.3
"""A policy follows its skills closely if the mean and the spread of their effects add up to this."""
PLACEHOLDER_HELPS = 0.9
WHOLE_SCARCITY = 0.25
"""In a library that is shown whole, a skill takes no other's place, and so needs less of an effect."""


class PairedRule(PairedEvidence):
    idle_keys = (*FITNESS_THRESHOLDS, "pre_retire_below", "pre_retire_uses", "guard")
    compares_arms = writes_from_nothing = gives_second_trials = True
    top_k = None
    _plentiful = False

    def close_period(self, step: int) -> None:
        super().close_period(step)
        self.ledger.standing = {}
        self._refit()
        self._plentiful = self.ledger.is_plentiful

    def _refit(self) -> None:
        self.ledger.refit(WHOLE_SCARCITY if self.ranking.tests_afar else 1.0)

    def before_judging(self) -> None:
        """Spare a skill whose tasks mostly succeed, even if they would with no skill at all.

        Without it they would retrieve a skill about something else, and a policy that follows those would
        fail. Where both arms get the rest of the library, its tests show that by themselves.
        """
        ledger = self.ledger
        followed = ledger.untested.mean + ledger.untested.deviation >= FOLLOWED_FROM
        ledger.placeholders = []
        for skill in self.library.living() if followed and self._takes_the_nearest_place else ():
            belief, recent = ledger.belief(skill.id), ledger.recent.get(skill.id, [])
            succeeds = self._tested(skill) and 2 * sum(recent) >= len(recent) > 0
            if succeeds and belief.harms < HARMFUL_FROM and not self._caught_up(skill):
                ledger.placeholders.append(skill.id)

    @property
    def _takes_the_nearest_place(self) -> bool:
        return self.by_text and not self.ranking.tests_afar

    def effect(self, skill: Skill) -> tuple[float, float, float] | None:
        belief = self._belief(skill)
        return (belief.mean, belief.low, belief.high) if belief.tests else None

    def chance_of_help(self, episode: Episode) -> float:
        """That of the likeliest, among the skills that it saw and that its task is a test of."""
        shown = {skill_id for skill_id in episode.skills if not self.library[skill_id].always}
        if self.ranking.tests_afar:
            shown &= self.ranking.near(episode.task) | {
                each for each in shown if self.ledger.helps_afar(each)
            }
        return max((self.ledger.belief(skill_id).helps for skill_id in shown), default=0.0)

    def priority(self, skill: Skill) -> Priority:
        belief, helps = self._belief(skill), self._helps(skill)
        # Until it has had the tests that a decision needs, or after a run of failures, nothing is settled.
        unsettled = belief.tests < LEAST_TESTS or self.ledger.is_failing(skill.id)
        doubt = 1.0 if unsettled else min(1.0, 2 * (1 - helps))
        if skill.state is not State.STABLE:
            doubt = max(doubt, AWAITS_PROOF)
        proof = self.ledger.standing.get(skill.id, belief.mean)
        return Priority(merit=helps, proof=proof, doubt=WATCH + doubt)

    def pre_retire(self) -> list[Decision]:
        """Only for harm: a policy may yet learn to use a skill that does nothing for it now."""
        retired = (each for each in self.retire() if each.kind == "retired")
        worst = [each for each in retired if self.ledger.belief(each.skill).harms >= HARMFUL_FROM]
        return [replace(each, reason="pre_retirement") for each in worst[: self.config.max_retirements]]

    def merge(self) -> list[Decision]:
        """Of skills that give the same advice, the most used stays, and takes over the others' tasks."""

        def claim(skill: Skill) -> tuple[bool, bool, bool, int]:
            return not skill.always, not skill.pinned, skill.state is not State.STABLE, -skill.uses

        kept: dict[tuple[object, ...], Skill] = {}
        decisions = []
        for skill in sorted(self.library.living(), key=claim):
            keeper = kept.setdefault((gate.advice(skill), *sorted(map(str.lower, skill.scope))), skill)
            if keeper is not skill:
                if self.by_text:
                    adopt(self.library, keeper.id, skill.examples, skill.sketches)
                decisions.append(Decision(skill.id, "retired", f"it says what {keeper.id} says", "duplicate"))
        return decisions

    def promote(self) -> list[Decision]:
        tested = (each for each in self.in_state(State.TRIAL) if self._tested(each, self.config.promote_uses))
        ahead = filter(self._is_ahead, tested)
        return decide("promoted", ahead, lambda skill: f"its trial is over, and {self._finding(skill)}")

    def end_trials(self) -> list[Decision]:
        """A narrow skill meets few tasks. If the teacher's others have helped, it likely does too."""
        written = [skill for skill in self.library if skill.id in self.ledger.backlog.sources]
        if not any(self._tested(skill) and self._belief(skill).sign > 0 for skill in written):
            return []
        ahead = (skill for skill in written if skill.state is State.TRIAL and self._is_ahead(skill))
        summary = "its trial was cut short, and its tests and the other skills' give it a chance of {:.0%}"
        return decide("promoted", ahead, lambda skill: summary.format(self._helps(skill)))

    def _is_ahead(self, skill: Skill) -> bool:
        return self._helps(skill) >= 0.5 and round(self._belief(skill).mean, 2) > 0

    def demote(self) -> list[Decision]:
        tested = (skill for skill in self.in_state(State.STABLE) if self._belief(skill).tests)
        fallen = (skill for skill in tested if self._helps(skill) < DEMOTE_UNDER)
        return decide("demoted", fallen, self._finding)

    def retire(self) -> list[Decision]:
        heirs = {skill.parent: skill for skill in self.in_state(State.STABLE)}
        judged = filter(self.may_retire, filter(self._tested, self.in_state(State.TRIAL, State.ACTIVE)))
        verdicts = (self._verdict(skill, heirs.get(skill.id)) for skill in sorted(judged, key=self._helps))
        return list(filter(None, verdicts))

    def _verdict(self, skill: Skill, heir: Skill | None) -> Decision | None:
        belief, useless = self._belief(skill), self._helps(skill) < RETIRE_UNDER
        if heir and self._belief(heir).low > belief.mean:
            summary = f"its child {heir.id} has {self.record_text(heir)}, against its own {belief.mean:+.2f}"
            return Decision(skill.id, "retired", summary, "replaced")
        # Each cycle is a chance of a false alarm. A skill that looks useless is not deployed meanwhile.
        patient = self._plentiful and skill.state is State.ACTIVE and not self._takes_the_nearest_place
        if useless and belief.sign < 0 and (belief.against >= HARM_SHOWN or not patient):
            return Decision(skill.id, "retired", self._finding(skill), "harmful")
        if summary := self._learned(skill, leaving=useless and not patient):
            return Decision(skill.id, "retired", summary, "learned")
        if patient or not useless:
            return None
        success = self.comparison(skill).type_success
        if success is not None and success < HOPELESS_SUCCESS and belief.harms < HARMFUL_FROM:
            summary = f"{self._finding(skill)}, but success on such tasks is only {success:.2f}"
            return Decision(skill.id, "held", summary, "weak_policy")
        return Decision(skill.id, "retired", self._finding(skill), "no_effect")

    def _caught_up(self, skill: Skill) -> bool:
        peak = self.ledger.peaks.get(skill.id)
        return bool(peak and self._belief(skill).without - peak.without >= LEARNED_SHARE * peak.mean)

    def _learned(self, skill: Skill, *, leaving: bool) -> str:
        """It once helped, it now makes no difference, and the arm without it has caught up."""
        peak, now = self.ledger.peaks.get(skill.id), self._belief(skill)
        if not peak or now.sign or self._helps(skill) >= 0.5:
            return ""
        gone = leaving or now.high < LEARNED_SHARE * (peak.low - LEARNED_SLACK)
        if not (gone and self._caught_up(skill)):
            return ""
        return (
            f"its effect fell from {peak.mean:+.2f} to {now}, "
            f"as success without it rose from {peak.without:.2f} to {now.without:.2f}"
        )

    def _finding(self, skill: Skill) -> str:
        """Every claim about an effect is worded here, from its interval."""
        belief, record = self._belief(skill), self.record_text(skill)
        if belief.sign < 0:
            return f"{record} shows that it harms"
        if belief.sign > 0:
            small = self._helps(skill) < DEMOTE_UNDER
            return f"{record} " + ("is small beside the others'" if small else "shows that it helps")
        if self._helps(skill) > belief.helps:
            return f"its tasks mostly succeed and would get a misleading skill without it, with {record}"
        failed = f"it failed all {skill.uses} of its uses, and " if skill.uses and not skill.successes else ""
        return f"{failed}{record} gives it a chance of {belief.helps:.0%} to be worth its place"

    def stabilise(self) -> list[Decision]:
        proven = self.ledger.proven()
        tested = (each for each in self.in_state(State.ACTIVE) if self._tested(each, self.config.stable_uses))
        sure = (each for each in tested if self._helps(each) >= STABLE_FROM and self._belief(each).sign > 0)
        return decide("stabilised", (skill for skill in sure if skill.id in proven), self._finding)

    def revive(self) -> list[Decision]:
        """As far as the library has room."""
        watched, room = self.ledger.watched, self.config.max_skills - len(self.library.living())
        back = [skill for skill, watch in watched.items() if watch.evidence >= HELP_SHOWN]
        summary = "in its latest tests since it was retired, it won {0.wins} and lost {0.losses}"
        back.sort(key=lambda skill: (-watched[skill].evidence, skill))
        return [Decision(skill, "revived", summary.format(watched[skill])) for skill in back[: max(0, room)]]

    def applied(self, decision: Decision) -> None:
        """A policy may forget what it has learned, and in a long run the tasks may change."""
        ledger, skill_id = self.ledger, decision.skill
        if decision.kind == "revived":
            ledger.set_aside(skill_id, ledger.watched[skill_id].start)
            self._refit()
        harmful = decision.reason in ("harmful", "pre_retirement") and ledger.history(skill_id).may_return
        if decision.reason == "learned" or (harmful and self._plentiful):
            ledger.watched[skill_id] = Watch(ledger.time, decision.reason == "learned")

    def parent_weights(self) -> dict[str, float]:
        """Those that nearly help: well tested, more good than bad, still in doubt, and never rewritten."""
        parents = {skill.parent for skill in self.library}
        return {
            skill.id: self._helps(skill)
            for skill in self.in_state(State.ACTIVE)
            if self._tested(skill, self.config.mutate_uses)
            and self._belief(skill).mean > 0
            and self._helps(skill) < DEMOTE_UNDER
            and skill.successes < skill.uses
            and skill.id not in parents
        }

    def eviction_order(self) -> list[Decision]:
        """A full library stops growing before it gives up a skill that is untested, or likely to help."""
        tested = filter(self._tested, self.in_state(State.TRIAL, State.ACTIVE))
        order = self.evictions((skill for skill in tested if self._helps(skill) < 0.5), self._helps)
        # One that has been learned must be watched, and its place kept empty, whatever makes it leave.
        found = (self._learned(self.library[each.skill], leaving=True) for each in order)
        return [
            replace(each, summary=summary, reason="learned") if summary else each
            for each, summary in zip(order, found, strict=True)
        ]

    def record_text(self, skill: Skill) -> str:
        return f"an effect of {self._belief(skill)}"

    def _belief(self, skill: Skill) -> Belief:
        return self.ledger.belief(skill.id)

    def _helps(self, skill: Skill) -> float:
        """The chance that it is worth its place."""
        return max(self._belief(skill).helps, PLACEHOLDER_HELPS * (skill.id in self.ledger.placeholders))

    def _tested(self, skill: Skill, uses: int = 0) -> bool:
        return self._belief(skill).tests >= LEAST_TESTS and skill.uses >= uses
