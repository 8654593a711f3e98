"""The request to learn from one failure, and the change to the library that the reply stands for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from skillforge.core.boundary import outgoing, scrub
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.forge import prompts
from skillforge.forge.teacher import Draft, MutationRequest, new_skill, object_of, skill_fields
from skillforge.forge.transcripts import Transcript
from skillforge.llm.replies import UnusableReply, parse_reply
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill

MAX_CALLS = 8


class NoChange(UnusableReply):
    """The teacher sees nothing to teach."""


class _Call(BaseModel):
    tool: str
    given: str = ""


class _Reply(BaseModel):
    calls: list[_Call] = []
    name: str = ""
    principle: str
    when_to_apply: str = ""
    solution: str | float = ""
    replaces: list[int] = []


@dataclass(frozen=True)
class Lesson(MutationRequest):
    """The reply numbers the lines that it replaces. So it adds a skill, patches one, or merges several."""

    shown: Sequence[Skill] = ()
    solves: bool = False

    def draft(self, reply: ChatReply, library: Library) -> Draft:
        said = parse_reply(reply, _Reply)
        name, when = (" ".join(scrub(text).split()) for text in (said.name, said.when_to_apply))
        text = scrub(f"{_procedure(said.calls)}\n{said.principle.strip()}")
        written = [line.rstrip() for line in text.strip().splitlines()]
        numbered = _numbered(self.shown)
        replaced = [numbered[number] for number in sorted(set(said.replaces)) if number in numbered]
        parents = list(dict.fromkeys([*filter(None, [self.parent]), *(skill for skill, _ in replaced)]))
        solution = str(said.solution).strip() if self.solves else ""
        alone = new_skill(name or "Skill", "\n".join(written), when, self.scope, library) if written else None
        if not parents:
            if not alone:
                raise NoChange("the teacher found nothing to teach")
            return Draft(alone, solution)
        parent = parents[0]
        lines = {skill.id: skill.principle.splitlines() for skill in parents}
        gone = {(skill.id, place) for skill, place in replaced}
        at = min((place for owner, place in gone if owner == parent.id), default=len(lines[parent.id]))
        kept = [line for each in lines for place, line in enumerate(lines[each]) if (each, place) not in gone]
        body = "\n".join([*kept[:at], *_not_restated(written, kept), *kept[at:]])
        when = when or parent.when_to_apply
        if not body.strip() or (body.splitlines(), when) == (lines[parent.id], parent.when_to_apply):
            raise NoChange("the teacher found nothing to change")
        name = parent.name if kept or parent.original or not name else name
        child = new_skill(name, body, when, parent.scope, library, parent)
        return Draft(
            child, solution, tuple(skill.id for skill in parents[1:]), None if self.parent else alone
        )


def lesson(
    failures: Sequence[Transcript],
    win: Transcript | None,
    shown: Sequence[Skill],
    briefing: str,
    *,
    scope: tuple[str, ...],
    solves: bool,
    max_chars: int,
    seed: int,
    parent: Skill | None = None,
    note: str = "",
) -> Lesson:
    """The first of `failures` is the one to solve. `solves` says that one reply can."""
    numbered = _numbered(shown)
    parts = [f"The agent was told: {briefing}" if briefing else ""]
    for skill in shown:
        when = f" (when: {skill.when_to_apply})" if skill.when_to_apply else ""
        lines = skill.principle.splitlines()
        own = (f"[{number}] {lines[place]}" for number, (owner, place) in numbered.items() if owner is skill)
        parts.append("\n".join([f'It had the skill "{skill.name}"{when}:', *own]))
    parts += [win.text] if win else []
    # A teacher that is to solve a task copies a wrong reply to it, if it is shown one.
    parts += [_unanswered(each) if solves and each.feedback else each.text for each in failures[::-1]]
    definitions = dict.fromkeys(tool for each in failures for tool in each.tools or ())
    parts += ["\n".join(definitions), failures[0].earlier if failures else "", note]

    limits, calls = skill_fields(max_chars), any(each.tools is not None for each in failures)
    call = object_of({"tool": {"type": "string", "maxLength": 64}, "given": limits["when_to_apply"]})
    steps = {"type": "array", "items": call, "maxItems": MAX_CALLS}
    fields: dict[str, Any] = {"cause": limits["when_to_apply"], "calls": steps} if calls else {}
    fields |= {"name": limits["name"], "principle": limits["principle"]}
    fields |= {"solution": limits["principle"]} if solves else {}
    fields |= {"when_to_apply": limits["when_to_apply"]}
    if numbered:
        numbers = {"type": "integer", "enum": [*numbered]}
        fields["replaces"] = {"type": "array", "items": numbers, "maxItems": len(numbered)}
    system = prompts.TOOL_LESSON if calls else prompts.LESSON + prompts.SOLVING * solves
    messages = [{"role": "system", "content": system}]
    several = prompts.TOOL_LESSONS if calls else prompts.SEVERAL_STEP_LESSONS
    for asked, answer in prompts.ONE_REPLY_LESSONS if solves else several:
        messages += [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)},
        ]
    messages.append({"role": "user", "content": outgoing("\n\n".join(filter(None, parts)))})
    chat = ChatRequest(messages, seed=seed, schema=object_of(fields))
    return Lesson(chat, scope, failures, parent, shown, solves)


def _procedure(calls: Sequence[_Call]) -> str:
    """Asked for prose, a small teacher names no tool, and a small policy follows only what names one."""
    steps = (" with ".join(filter(None, [call.tool.strip(), call.given.strip(" .")])) for call in calls)
    opening = "First call" if len(calls) > 1 else "Call"
    text = " ".join(f"{'Then call' if place else opening} {step}." for place, step in enumerate(steps))
    return " ".join(text.split())


def _not_restated(written: Sequence[str], kept: Sequence[str]) -> list[str]:
    """A teacher may repeat a sentence without naming its line. Other lines, such as code, can recur."""
    sentences = {line.casefold() for line in kept if line.endswith(".")}
    return [line for line in written if line.casefold() not in sentences]


def _unanswered(failure: Transcript) -> str:
    kept = (line for line in failure.text.splitlines() if not line.startswith(("Action: ", "The episode ")))
    return "\n".join(kept)


def _numbered(shown: Sequence[Skill]) -> dict[int, tuple[Skill, int]]:
    lines = ((skill, place) for skill in shown for place in range(len(skill.principle.splitlines())))
    return dict(enumerate(lines, start=1))
