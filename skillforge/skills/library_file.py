"""`library.json`: every skill of a library with its record, exactly as it was."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from skillforge.core.config import validate
from skillforge.core.errors import InputError
from skillforge.core.files import check_version, write_json
from skillforge.skills.entries import collect
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill

FORMAT = "skillforge-library"
VERSION = 1


class _Stored(BaseModel):
    skills: list[Skill]


def skill_to_dict(skill: Skill) -> dict[str, Any]:
    """The skill's fields, as JSON values."""
    row = {field.name: getattr(skill, field.name) for field in fields(Skill)}
    lists = {name: list(value) for name, value in row.items() if isinstance(value, tuple)}
    return row | lists | {"state": skill.state.value, "extra": dict(skill.extra)}


def library_to_dict(library: Library) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "skills": [skill_to_dict(skill) for skill in library]}


def library_from_dict(data: Any, where: object) -> Library:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'{where}: not a SkillForge library, which has "format": "{FORMAT}".')
    check_version(data.get("version"), VERSION, where)
    skills = validate(_Stored, data, str(where)).skills
    placed = [(f"{where}, skill {number}", skill) for number, skill in enumerate(skills, start=1)]
    for place, skill in placed:
        if not 0 <= skill.successes <= skill.uses:
            raise InputError(f"{place}: successes ({skill.successes}) must be from 0 to uses ({skill.uses}).")
    return collect(placed, where)


def save_library(library: Library, path: Path) -> None:
    write_json(path, library_to_dict(library))
