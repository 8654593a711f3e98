"""Requests to the teacher, and what is made of its replies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import Template
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, StringConstraints

from skillforge.core.boundary import outgoing, scrub
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.seeding import keyed_rng, keyed_seed
from skillforge.forge import prompts
from skillforge.forge.transcripts import Transcript, join
from skillforge.llm.replies import UnusableReply, parse_reply
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill, State

if TYPE_CHECKING:
    from skillforge.forge.config import ForgeConfig

MAX_KNOWN_NAMES = 20

Key = tuple[str | int, ...]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Reply(BaseModel):
    name: _Text
    principle: _Text
    when_to_apply: str


class _Label(BaseModel):
    category: str


@dataclass(frozen=True)
class Draft:
    skill: Skill
    solution: str = ""
    """The teacher's own reply to the failed task."""
    merges: tuple[str, ...] = ()
    """The skills that it replaces, besides its parent."""
    alone: Skill | None = None
    """The same advice as a new skill, in case it does not suit its parent's tasks."""


@dataclass(frozen=True)
class MutationRequest:
    """A skill that the teacher is asked to write."""

    chat: ChatRequest
    scope: tuple[str, ...]
    transcripts: Sequence[Transcript]
    parent: Skill | None = None

    @property
    def answers(self) -> list[str]:
        return [answer for transcript in self.transcripts for answer in transcript.answers]

    @property
    def feedback(self) -> str:
        return " ".join(transcript.feedback for transcript in self.transcripts)

    def draft(self, reply: ChatReply, library: Library) -> Draft:
        """Raises `UnusableReply`."""
        said = parse_reply(reply, _Reply)
        name, principle, when = (
            " ".join(scrub(text).split()) for text in (said.name, said.principle, said.when_to_apply)
        )
        return Draft(new_skill(name, principle, when, self.scope, library, self.parent))


def new_skill(
    name: str,
    principle: str,
    when: str,
    scope: tuple[str, ...],
    library: Library,
    parent: Skill | None = None,
) -> Skill:
    child = Skill(
        free_id(parent.id if parent else None, library),
        name,
        principle,
        when,
        scope,
        State.TRIAL,
        by_model=True,
    )
    if not parent:
        return child
    return with_inheritance(replace(child, generation=parent.generation + 1, parent=parent.id), parent)


def with_inheritance(child: Skill, parent: Skill) -> Skill:
    """The teacher rewrites a skill's text. Its front matter and its files stay."""
    kept = {
        name: getattr(parent, name)
        for name in ("triggers", "version", "extra", "files", "sketches", "original")
    }
    # A child must be tested, which a skill in every prompt cannot be.
    tags = tuple(tag for tag in parent.tags if tag.strip().lower() != "always")
    return replace(child, by_model=True, own_examples=parent.users_examples or None, tags=tags, **kept)


def label_request(
    skill: Skill, summary: str, failures: list[Transcript], categories: Sequence[str], seed: int
) -> ChatRequest:
    prompt = Template(prompts.LABEL).substitute(
        _fields(skill), categories="; ".join(categories), summary=summary, failures=join(failures[-1:])
    )
    return _request(prompt, {"category": {"type": "string", "enum": list(categories)}}, seed)


def read_label(reply: ChatReply | Exception, categories: Sequence[str]) -> str | None:
    if isinstance(reply, Exception):
        return None
    try:
        label = parse_reply(reply, _Label).category
    except UnusableReply:
        return None
    return next((known for known in categories if known.casefold() == label.strip().casefold()), None)


def skill_fields(max_chars: int) -> dict[str, dict[str, Any]]:
    """The limits make a small model that rambles close its JSON."""
    name = min(60, max_chars // 5)
    condition = (max_chars - name) // 3
    limits = {"name": name, "principle": max_chars - name - condition, "when_to_apply": condition}
    return {key: {"type": "string", "maxLength": limit} for key, limit in limits.items()}


def one_line(skill: Skill) -> str:
    return f"{skill.name}: {skill.principle}" + (f" ({skill.when_to_apply})" if skill.when_to_apply else "")


def _fields(skill: Skill) -> dict[str, str]:
    return {"name": skill.name, "principle": skill.principle, "when_to_apply": skill.when_to_apply}


def object_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _request(prompt: str, fields: dict[str, Any], seed: int) -> ChatRequest:
    messages = [{"role": "user", "content": outgoing(prompt.strip())}]
    return ChatRequest(messages, seed=seed, schema=object_of(fields))


def free_id(parent: str | None, library: Library) -> str:
    family = re.sub(r"-c\d+$", "", parent or "new")
    number = len(library) + 1
    while f"{family}-c{number}" in library:
        number += 1
    return f"{family}-c{number}"


def draw_parents(weights: Mapping[str, float], key: Key) -> list[str]:
    rng = keyed_rng(*key, "parents")
    # The order of exponential arrivals is a weighted draw without replacement.
    arrivals = {parent: rng.expovariate(weight) for parent, weight in weights.items() if weight > 0}
    return sorted(arrivals, key=arrivals.__getitem__)


def mutation(parent: Skill, failures: list[Transcript], config: "ForgeConfig", key: Key) -> MutationRequest:
    prompt = Template(config.mutation_prompt or prompts.MUTATION).substitute(
        _fields(parent),
        scope=prompts.describe_scope(parent.scope),
        uses=parent.uses,
        successes=parent.successes,
        fitness=f"{config.fitness(parent):.2f}",
        failures=join(failures),
    )
    chat = _request(prompt, skill_fields(config.max_child_chars), keyed_seed(*key, parent.id))
    return MutationRequest(chat, parent.scope, failures, parent)


def addition(
    template: str, task_type: str, transcripts: list[Transcript], library: Library, max_chars: int, seed: int
) -> MutationRequest:
    scope = (task_type,) if task_type else ()
    names = [skill.name for skill in library.living() if skill.fits(task_type)]
    known = "; ".join(names[-MAX_KNOWN_NAMES:]) or "none"
    prompt = Template(template).substitute(
        scope=prompts.describe_scope(scope), known=known, failures=join(transcripts)
    )
    return MutationRequest(_request(prompt, skill_fields(max_chars), seed), scope, transcripts)
