"""What the rewrite, extract, judge and merge roles are asked, and the forms of their replies.

Each prompt starts with its fixed part, which servers and the local model compute once.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from skillforge.core.protocols import ChatRequest
from skillforge.skills.skill import Skill


def _up_to(length: int) -> Any:
    """Asked for in the schema, and not held against a reply that runs over."""
    return Field(json_schema_extra={"maxLength": length})


class Rewrite(BaseModel):
    query: str = _up_to(200)


class Extraction(BaseModel):
    """In the order in which a small model best fills it in."""

    when: str = Field("", json_schema_extra={"maxLength": 120})
    instruction: str = _up_to(600)
    kind: Literal["question", "preference", "universal"]
    name: str = Field("", json_schema_extra={"maxLength": 50})
    triggers: list[str] = []
    tags: list[str] = []


class Verdict(BaseModel):
    action: Literal["add", "merge", "discard"]
    number: int | None = None


class Merged(BaseModel):
    instruction: str = _up_to(2000)
    when: str = _up_to(200)


REWRITE = """\
Rewrite the user's last message as one search query that stands alone. Name the task that it continues, \
and keep the wishes about form and style. If the topic changed, leave the old one out. Reply in JSON."""

EXTRACT = """\
You read what a user wrote to an assistant, and note how they want things done in future. Do not answer them.
Keep lasting constraints and procedures. Drop the particulars of the case: names, topics, pasted text. \
Invent nothing, and write in the user's language. Messages marked (earlier) are context only.
Reply in JSON: when (the kind of task), instruction (all their rules for it, as commands, or none), kind \
(preference: rules for that task; universal: rules for every reply, whatever the task; question: no lasting \
rule), name, triggers (short sample requests), tags."""

JUDGE = """\
You keep a user's library of skills free of duplicates. Compare the candidate with the numbered skills.
merge: it is for the same task as one of them, and adds or changes a rule. discard: one of them already \
says all of it. add: it is for a different task. Reply in JSON, with the number of the closest skill."""

MERGE = """\
Rewrite a skill so that it includes a newer wish of the same user. Keep each old rule that still holds. \
Where they conflict, the newer wish wins. Say each rule once, and invent nothing. Reply in JSON."""


def _noted(when: str, instruction: str, kind: str, name: str, trigger: str = "") -> dict[str, Any]:
    lists = {"triggers": [trigger] if trigger else [], "tags": []}
    return {"when": when, "instruction": instruction, "kind": kind, "name": name, **lists}


_EXTRACT_EXAMPLES = [
    (
        "1. Whatever I ask, use British spelling.",
        _noted("Any request", "Use British spelling.", "universal", "British spelling"),
    ),
    (
        "1. Draft a mail to Acme about the late invoice.\n2. No greeting.\n3. Keep it under 80 words.",
        _noted(
            "Drafting mails", "Use no greeting. Stay under 80 words.", "preference", "Mails", "draft a mail"
        ),
    ),
    ("1. How tall is Mount Kenya?\n2. And in feet?", _noted("Asking for facts", "none", "question", "none")),
    (
        "1. When you write SQL, always put keywords in capitals and avoid subqueries.",
        _noted(
            "Writing SQL",
            "Put SQL keywords in capitals. Avoid subqueries.",
            "preference",
            "SQL style",
            "write a SQL query",
        ),
    ),
]


def rewrite(turns: Sequence[str]) -> ChatRequest:
    example = (
        "1. Write a haiku on rain.\n2. Now snow, in French.",
        {"query": "Write a haiku on snow, in French"},
    )
    return _request(REWRITE, [example], _numbered(turns), Rewrite.model_json_schema())


def extract(turns: Sequence[str], earlier: int) -> ChatRequest:
    marked = [f"(earlier) {turn}" if at < earlier else turn for at, turn in enumerate(turns)]
    schema = Extraction.model_json_schema()
    for name, length in (("triggers", 60), ("tags", 20)):
        schema["properties"][name] |= {"maxItems": 3, "items": {"type": "string", "maxLength": length}}
    return _request(EXTRACT, _EXTRACT_EXAMPLES, _numbered(marked), schema)


def judge(candidate: Skill, neighbours: Sequence[Skill]) -> ChatRequest:
    known = "1. Mails: Use no greeting.\n2. SQL: Write keywords in capitals.\nCandidate: "
    examples: list[tuple[str, dict[str, Any]]] = [
        (known + "Recipes: Give weights in grams.", {"action": "add", "number": 1}),
        (known + "Mail style: Leave out the greeting.", {"action": "discard", "number": 1}),
        (known + "Queries: Indent SQL by two spaces.", {"action": "merge", "number": 2}),
    ]
    schema = Verdict.model_json_schema()
    schema["properties"]["number"] = {"type": "integer", "enum": list(range(1, len(neighbours) + 1))}
    question = f"{_numbered([_brief(skill) for skill in neighbours])}\nCandidate: {_brief(candidate)}"
    return _request(JUDGE, examples, question, schema)


def merge(skill: Skill, candidate: Skill) -> ChatRequest:
    form = "When: {}\nSkill: {}\nNewer wish: {}"
    example = (
        form.format(
            "Drafting a mail.", "Use no greeting. Stay under 80 words.", "Allow 120 words, and sign off."
        ),
        {"instruction": "Use no greeting. Stay under 120 words. Sign off.", "when": "Drafting a mail."},
    )
    schema = Merged.model_json_schema()
    schema["properties"]["instruction"]["maxLength"] = len(skill.principle) + len(candidate.principle) + 100
    return _request(
        MERGE, [example], form.format(skill.when_to_apply, skill.principle, candidate.principle), schema
    )


def _brief(skill: Skill) -> str:
    when = f" ({skill.when_to_apply[:200]})" if skill.when_to_apply else ""
    return f"{skill.name}{when}: {skill.principle[:1000]}"


def _numbered(lines: Sequence[str]) -> str:
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, start=1))


def _request(
    task: str, examples: Sequence[tuple[str, dict[str, Any]]], question: str, schema: dict[str, Any]
) -> ChatRequest:
    messages = [{"role": "system", "content": task}]
    for asked, answer in examples:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": json.dumps(answer)}]
    schema.pop("description", None)
    for field in schema["properties"].values():
        field.pop("default", None)
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    return ChatRequest([*messages, {"role": "user", "content": question}], schema=schema)
