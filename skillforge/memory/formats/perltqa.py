"""PerLTQA: people's profiles, relationships, events and dialogues, with the questions in a second file."""

import logging
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from pydantic import Field

from skillforge.core.config import validate
from skillforge.core.errors import InputError
from skillforge.core.files import Rows, read_rows
from skillforge.memory.atoms import Atom, History, Question
from skillforge.memory.dates import window_in
from skillforge.memory.formats.rows import MAX_DATA_BYTES, Row

logger = logging.getLogger(__name__)


class _Relationship(Row):
    name: str = Field("", alias="Supporting Characters")
    description: str = Field("", alias="Description")
    kind: str = Field("", alias="Relationship")


class _Event(Row):
    content: str
    created: str | None = Field(None, alias="Creation Time")
    summary: str = ""


class _Dialogue(Row):
    contents: dict[str, list[str]]


class _Person(Row):
    profile: dict[str, Any]
    profile_description: str = ""
    social_relationship: dict[str, _Relationship] = {}
    events: dict[str, _Event] = {}
    dialogues: dict[str, _Dialogue] = {}


class _Question(Row):
    text: str = Field(alias="Question")
    answer: str | None = Field(None, alias="Answer")
    reference: str | list[str] = Field("", alias="Reference Memory")


_Groups = list[dict[str, list[_Question]]] | dict[str, list[_Question]]


class _Questions(Row):
    profile: list[_Question] = []
    social_relationship: _Groups = []
    events: _Groups = []
    dialogues: _Groups = []


def fits(row: Any) -> bool:
    return isinstance(row, dict) and any(
        isinstance(value, dict) and "profile" in value for value in (row, *row.values())
    )


def read(rows: Rows, path: Path) -> list[History]:
    """Takes the memory file, or the question file with the memory file beside it."""
    people = list(_named(rows))
    if isinstance(people[0][2].get("profile"), dict):
        return [History(name, _atoms(name, data, where)) for where, name, data in people]
    beside = path.with_name(re.sub("perltqa", "perltmem", path.name, flags=re.IGNORECASE))
    if beside == path or not beside.exists():
        raise InputError(
            f"{path}: holds PerLTQA's questions alone. Keep the published names, such as "
            "perltqa_en_v2.json with perltmem_en_v2.json beside it."
        )
    memories = read_rows(beside, MAX_DATA_BYTES)
    records = {name: (data, where) for where, name, data in _named(memories)}
    histories = []
    for where, name, data in people:
        if name not in records:
            logger.warning("%s: %s has no such person, so the questions are left out.", where, beside.name)
            continue
        atoms = _atoms(name, *records[name])
        histories.append(History(name, atoms, tuple(_questions(name, data, atoms, where))))
    return histories


def _named(rows: Rows) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for where, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected a mapping from a person's name to their record.")
        profile = row.get("profile")
        people = {str(profile.get("Protagonist", "")): row} if isinstance(profile, dict) else row
        for name, data in people.items():
            if not name or not isinstance(data, dict):
                raise InputError(f"{where}: each person needs a name (or profile.Protagonist) and a record.")
            yield f"{where}, {name!r}", name, data


def _atoms(name: str, data: Any, where: str) -> tuple[Atom, ...]:
    person = validate(_Person, data, where)
    atoms = [Atom(field, f"{field} of {name}: {value}") for field, value in person.profile.items()]
    if person.profile_description:
        atoms.append(Atom("profile_description", person.profile_description))
    for key, other in person.social_relationship.items():
        atoms.append(Atom(key, f"{other.name}, {other.kind} of {name}. {other.description}"))
    for key, event in person.events.items():
        atoms.append(Atom(key, event.content, time=_day(event.created), metadata={"summary": event.summary}))
    for key, dialogue in person.dialogues.items():
        lines = [(when, line) for when, turns in dialogue.contents.items() for line in turns]
        for place, (when, line) in enumerate(lines, start=1):
            spoken = re.fullmatch(r"([^:：]{1,40})[:：]\s*(.*)", line, re.DOTALL)
            speaker, text = spoken.groups() if spoken else ("", line)
            atoms.append(Atom(f"{key}:{place}", text, speaker, key, _day(when)))
    return tuple(atoms)


def _day(text: str | None) -> datetime | None:
    """Times are free text, such as "October 2021" or "during an election". One with no year has no day."""
    window = window_in(f"in {text}", date.min)
    return datetime.combine(window[0], time.min) if window and window[0].year > 1 else None


def _questions(name: str, data: Any, atoms: tuple[Atom, ...], where: str) -> Iterator[Question]:
    asked = validate(_Questions, data, where)
    known = {atom.id for atom in atoms} | {atom.session for atom in atoms if atom.session}
    items = [("profile", item) for item in asked.profile]
    for category in ("social_relationship", "events", "dialogues"):
        groups = getattr(asked, category)
        for group in groups if isinstance(groups, list) else [groups]:
            items += [(category, item) for questions in group.values() for item in questions]
    for place, (category, item) in enumerate(items):
        cited = item.reference
        if isinstance(cited, str):
            cited = re.findall(r"""['"]([^'"]+)['"]""", cited) if cited.startswith("[") else [cited]
        evidence = tuple(key for key in dict.fromkeys(cited) if key in known)
        yield Question(item.text, f"{name}/{place}", name, item.answer, evidence, category)
