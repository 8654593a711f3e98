"""Requests about a skill that a person wrote and an agent loads by itself. Each changes one thing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from skillforge.core.boundary import outgoing, scrub
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.forge.lesson import Lesson, NoChange, lesson
from skillforge.forge.teacher import Draft, MutationRequest, new_skill, object_of
from skillforge.forge.transcripts import Transcript
from skillforge.llm.replies import UnusableReply, parse_reply
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill

DESCRIPTION_CHARS, BODY_CHARS = 400, 6000
FEW_LINES = 3
"""An edit may replace so many lines, or a third of a longer skill."""

DESCRIBE = """An agent sees only the description of a skill, and opens the skill if that fits its task. \
It never opened the skill below. Write a description by which it would: what the skill does, and when to use \
it, in the words that such tasks use. Reply in JSON, with "description". Leave it empty if the skill would \
help with none of the tasks."""
HARMS = """The agent does worse with this skill than without it. Put the numbers of the wrong lines, and of \
no others, in "replaces", and what should stand in their place in "principle", which may be empty. If the \
lines are right and the agent opens the skill for the wrong tasks, change "when_to_apply" alone."""
OPENS = """The agent opens a skill only if its "when_to_apply" fits the task, so name there all the tasks \
that it is for."""


class _Reply(BaseModel):
    description: str


@dataclass(frozen=True)
class Description(MutationRequest):
    def draft(self, reply: ChatReply, library: Library) -> Draft:
        assert self.parent
        parent, text = self.parent, " ".join(scrub(parse_reply(reply, _Reply).description).split())
        if text in ("", parent.when_to_apply):
            raise NoChange("the teacher found no task that needs it")
        return Draft(new_skill(parent.name, parent.principle, text, parent.scope, library, parent))


def description(skill: Skill, tasks: Sequence[str], note: str, seed: int) -> Description:
    about = f"Skill: {skill.name}\nDescription: {skill.when_to_apply}\n{scrub(skill.principle)[:BODY_CHARS]}"
    failed = "\n".join(["The agent failed these tasks:", *(f"Task: {task}" for task in tasks)])
    text = outgoing("\n\n".join(filter(None, [DESCRIBE, about, failed, note])))
    schema = object_of({"description": {"type": "string", "maxLength": DESCRIPTION_CHARS}})
    chat = ChatRequest([{"role": "user", "content": text}], seed=seed, schema=schema)
    return Description(chat, skill.scope, (), skill)


@dataclass(frozen=True)
class Edit(Lesson):
    """A new skill, a few lines of one, or its description."""

    def draft(self, reply: ChatReply, library: Library) -> Draft:
        child = super().draft(reply, library).skill
        if not child.parent:
            return Draft(child)
        parent = library[child.parent]
        old, new = parent.principle.splitlines(), child.principle.splitlines()
        if old == new:
            return Draft(replace(child, principle=parent.principle))
        written = [line for line in old if line.strip()]
        if (gone := sum(line not in new for line in written)) > max(FEW_LINES, len(written) / 3):
            raise UnusableReply(f"it replaces {gone} of the skill's {len(written)} lines")
        return Draft(replace(child, name=parent.name, when_to_apply=parent.when_to_apply))


def edit(asked: Lesson, failures: Sequence[Transcript], note: str, max_chars: int, seed: int) -> Edit:
    """`asked` without the agent's instructions and without a solution, which no single reply could be."""
    note = " ".join(filter(None, [HARMS if asked.parent else OPENS, note]))
    scope, shown = asked.scope, asked.shown
    chat = lesson(
        failures, None, shown, "", scope=scope, solves=False, max_chars=max_chars, seed=seed, note=note
    ).chat
    return Edit(chat, scope, failures, asked.parent, shown)
