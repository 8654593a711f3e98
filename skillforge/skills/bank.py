"""The skill bank format that SkillRL publishes: general skills, skills by task type, common mistakes."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from skillforge.core.config import unknown
from skillforge.core.errors import InputError
from skillforge.skills.entries import is_blank, plain_key, skill_from_entry
from skillforge.skills.skill import Skill

BY_TASK_TYPE = ("task_specific_skills", "query_type_skills")
SECTIONS = ("general_skills", *BY_TASK_TYPE, "common_mistakes")
# The ALFWorld bank files lamp tasks under two keys, after the two wordings of their goal.
ALSO_FITS = {"examine": ("look_at_obj_in_light",)}


def is_bank(data: Mapping[Any, Any]) -> bool:
    return any(plain_key(key) in SECTIONS for key in data)


def read_bank(data: Mapping[Any, Any], where: str) -> Iterator[tuple[str, Skill]]:
    order = {section: number for number, section in enumerate(SECTIONS)}
    for key in sorted(data, key=lambda key: order.get(plain_key(key), 0)):
        section, place, content = plain_key(key), f"{where}, {key}", data[key]
        if section == "general_skills":
            yield from ((at, skill_from_entry(entry, at)) for at, entry in numbered(content, place))
        elif section == "common_mistakes":
            yield from ((at, _mistake(entry, at)) for at, entry in numbered(content, place))
        elif section in BY_TASK_TYPE:
            yield from _by_task_type(content or {}, place)
        elif section.endswith(("skill", "skills", "mistake", "mistakes")):
            raise InputError(f"{where}: {unknown('section', str(key), SECTIONS)}.")


def numbered(entries: Any, where: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(entries, list | None):
        raise InputError(f"{where}: must be a list of skills.")
    for number, entry in enumerate(entries or [], start=1):
        if entry is not None:
            yield f"{where}, entry {number}", entry


def _by_task_type(groups: Any, where: str) -> Iterator[tuple[str, Skill]]:
    if not isinstance(groups, Mapping):
        raise InputError(f"{where}: must map each task type to a list of skills.")
    for key, entries in groups.items():
        task_type = str(key).strip().lower()
        scope = (task_type, *ALSO_FITS.get(task_type, ()))
        for place, entry in numbered(entries, f"{where}.{key}"):
            yield place, replace(skill_from_entry(entry, place), scope=scope)


def _mistake(entry: Any, where: str) -> Skill:
    fields = {plain_key(key): value for key, value in entry.items()} if isinstance(entry, Mapping) else {}
    for required in ("description", "how_to_avoid"):
        if is_blank(fields.get(required)):
            raise InputError(f"{where}: a common mistake needs `{required}`.")
    mistake = str(fields.pop("description")).strip()
    skill = {
        "id": fields.pop("mistake_id", None),
        "name": "Avoid: " + textwrap.shorten(mistake, 60, placeholder="..."),
        "principle": fields.pop("how_to_avoid"),
        "when_to_apply": f"When this could happen: {mistake}",
    }
    return skill_from_entry(skill | fields, where)
