"""The protocol of a credit rule: its evidence, its arms, its defaults and its verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from skillforge.core.types import Episode
from skillforge.forge.backlog import MAX_FAILURES, MAX_WINS
from skillforge.forge.ledger import Arms, Comparison, Ledger, keep_latest, success_of
from skillforge.forge.ranking import Priority, Ranking, Room
from skillforge.forge.transcripts import Transcript, briefing, transcribe
from skillforge.skills.library import Library
from skillforge.skills.retrieval import TextRetriever, TypeRetriever
from skillforge.skills.skill import Skill, State

if TYPE_CHECKING:
    from skillforge.forge.config import ForgeConfig
    from skillforge.forge.teacher import MutationRequest

FITNESS_THRESHOLDS = ("retire_below", "demote_below", "stable_from", "mutate_from", "mutate_up_to")


@dataclass(frozen=True)
class Decision:
    skill: str
    kind: str
    """promoted, demoted, stabilised, retired, revived, or held, which changes nothing."""
    summary: str
    """One clause, with the numbers behind it."""
    reason: str = ""


class CreditRule(ABC):
    """A rule needs only the abstract methods. It decides, and the cycle applies its decisions.

    Its evidence goes in a subclass of `Ledger`, which is stored with the forge.
    """

    ledger_type: ClassVar[type[Ledger]] = Ledger
    ranking_type: ClassVar[type[Ranking]] = Ranking
    defaults: ClassVar[Mapping[str, object]] = {}
    """Its own, for keys of `ForgeConfig`."""
    idle_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that it does not read, which a config may not set."""
    top_k: ClassVar[int | None] = 6
    """Its default. None, for the whole library, if it can judge skills that are always shown together."""
    compares_arms: ClassVar[bool] = False
    """Whether a group is split into two arms that see different skills, and share their random draws."""
    writes_from_nothing: ClassVar[bool] = False
    """Whether the teacher writes skills for failures that no skill covers."""
    tries_drafts: ClassVar[bool] = False
    """Whether the teacher gets the agent's instructions and may patch, and a draft is replayed at once."""
    gives_second_trials: ClassVar[bool] = False
    """Whether a retired skill returns if the teacher writes it again."""

    def __init__(
        self, config: "ForgeConfig", library: Library, ledger: Ledger, retriever: TypeRetriever, room: Room
    ) -> None:
        self.config, self.library, self.ledger = config, library, ledger
        self.retriever, self.by_text = retriever, isinstance(retriever, TextRetriever)
        self.ranking = self.ranking_type(self, retriever, room)

    # Evidence. The forge itself counts each skill's uses and successes.

    def observe(self, arms: Arms, earlier: Episode | None) -> None:  # noqa: B027
        """Learn from one group. `earlier` stands for an arm that was not played, as its result was known."""

    def keep_failures(self, arms: Arms, *, has_teacher: bool) -> None:
        """Keep what the teacher should read of one group."""
        for episode, transcript in self.first_failures(arms) if has_teacher else ():
            for skill_id in episode.skills:
                # Training also shows a skill beyond its reach, where a failure says nothing of its text.
                living = self.library[skill_id].state is not State.RETIRED
                if living and self.ranking.reaches(skill_id, episode.task):
                    keep_latest(self.ledger.failures, skill_id, transcript, self.config.failures_shown)
        config, ledger, task = self.config, self.ledger, arms[0][0].task
        if not (has_teacher and config.mutation and config.runs_cycles and config.failures_shown):
            return
        if not (self.tries_drafts or self.writes_from_nothing):
            return
        if task.type not in ledger.backlog.briefings:
            skills = [self.library[skill_id] for skill_id in arms[0][0].skills]
            ledger.backlog.briefings[task.type] = briefing(arms[0][0], skills, config.failure_chars)
        if win := next((episode for arm in arms for episode in arm if episode.success), None):
            keep_latest(ledger.backlog.wins, task.type, transcribe(win, config.failure_chars), MAX_WINS)
        # The arm that was closest to the best library. A cycle plays it again if it lacked any of that.
        arm = min(arms, key=lambda arm: (len(arm[0].withheld), -success_of(arm)))
        rivals = [each for each in arms if arm[0].withheld or each is arm]
        waiting = ledger.type_failures[task.type] = ledger.type_failures.get(task.type, [])
        waiting[:] = [each for each in waiting if each.id != task.id or each.earlier]
        if self.writes_from_nothing and all(success_of(each) <= 0.5 for each in rivals):
            failure = transcribe(next(each for each in arm if not each.success), config.failure_chars)
            if all(each.id != task.id for each in waiting):
                keep_latest(ledger.type_failures, task.type, failure, MAX_FAILURES)

    def close_period(self, step: int) -> None:
        """Sum up the groups since the last cycle, before any verdict."""
        self.ledger.last_cycle = step
        self.ledger.baselines.close_period()

    def effect(self, skill: Skill) -> tuple[float, float, float] | None:
        """What it adds to success, with the ends of an interval, if the rule measures that."""
        return None

    def chance_of_help(self, episode: Episode) -> float:
        """That a skill which the episode saw helps with its task, if the rule measures that."""
        return 0.0

    @abstractmethod
    def priority(self, skill: Skill) -> Priority:
        """Its claims to a place in a prompt."""

    # Verdicts, in the order in which a cycle asks for them. Each sees the library as the last left it.

    def pre_retire(self) -> list[Decision]:
        """Once, before training."""
        return []

    def before_judging(self) -> None:  # noqa: B027
        """A cycle begins."""

    def merge(self) -> list[Decision]:
        """The skills that go because another says the same."""
        return []

    def promote(self) -> list[Decision]:
        on_trial = self.in_state(State.TRIAL)
        tried = (skill for skill in on_trial if skill.uses >= self.config.promote_uses)
        return decide("promoted", tried, lambda skill: f"its trial is over, with {self.fitness_text(skill)}")

    def end_trials(self) -> list[Decision]:
        """Once, before a frozen run's verdict: whom to promote, though their trials are not over."""
        return []

    def demote(self) -> list[Decision]:
        return []

    @abstractmethod
    def retire(self) -> list[Decision]:
        """The worst first. The cycle takes up to `max_retirements`, and never a pinned skill."""

    def stabilise(self) -> list[Decision]:
        return []

    def revive(self) -> list[Decision]:
        return []

    def applied(self, decision: Decision) -> None:  # noqa: B027
        """The library has changed by this decision."""

    def before_writing(self) -> None:  # noqa: B027
        """Settle the failures that need no new skill."""

    def parent_weights(self) -> dict[str, float]:
        """By skill: its weight in the draw of those that the teacher rewrites."""
        return {}

    def eviction_order(self) -> list[Decision]:
        """Who goes when the library is over its cap, first to last."""
        return self.evictions(self.in_state(State.ACTIVE), lambda skill: self.priority(skill).proof)

    def note_for_teacher(self, parent: Skill) -> str:
        """A sentence to end the request for its rewrite."""
        return ""

    def recast(self, request: "MutationRequest") -> "MutationRequest":
        """Its last word on what the teacher is asked."""
        return request

    def is_delayed_obsolescence(self, retirement: Decision) -> bool:
        """Whether the skill had once proved useful."""
        worn_out = retirement.reason in ("harmful", "learned", "no_effect")
        return worn_out and self.ledger.history(retirement.skill).was_stable

    # For the rules' own use.

    def in_state(self, *states: State) -> list[Skill]:
        return [skill for skill in self.library if skill.state in states]

    def may_retire(self, skill: Skill) -> bool:
        config = self.config
        return skill.uses >= (config.retire_child_uses if skill.generation else config.retire_seed_uses)

    def comparison(self, skill: Skill) -> Comparison:
        return self.ledger.baselines.comparisons.get(skill.id) or Comparison()

    def fitness_text(self, skill: Skill) -> str:
        return f"fitness {self.config.fitness(skill):.2f} ({skill.successes} of {skill.uses})"

    def record_text(self, skill: Skill) -> str:
        """The evidence that it is judged by, for the summaries of events."""
        return self.fitness_text(skill)

    def evictions(self, skills: Iterable[Skill], rank: Callable[[Skill], float]) -> list[Decision]:
        def summary(skill: Skill) -> str:
            return f"the library is full, and {self.record_text(skill)} ranks last"

        return decide("retired", sorted(skills, key=rank), summary, "cap")

    def first_failures(self, arms: Arms) -> Iterator[tuple[Episode, Transcript]]:
        for arm in arms if self.config.failures_shown else ():
            if failure := next((episode for episode in arm if not episode.success), None):
                yield failure, transcribe(failure, self.config.failure_chars)


def decide(
    kind: str, skills: Iterable[Skill], summary: Callable[[Skill], str], reason: str = ""
) -> list[Decision]:
    return [Decision(skill.id, kind, summary(skill), reason) for skill in skills]
