"""SKILL.md, the Agent Skills format: read leniently, written so that its validator passes."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from skillforge.core.errors import InputError
from skillforge.core.files import MEGABYTE, check_version, parse_json, read_text, write_text
from skillforge.skills.entries import (
    FIELDS,
    as_text,
    collect,
    is_blank,
    make_skill,
    parse_yaml_as_text,
    slug,
    unused,
)
from skillforge.skills.library import Library
from skillforge.skills.library_file import skill_to_dict
from skillforge.skills.skill import Skill

FILE_NAME = "SKILL.md"
VERSION = 1
MAX_BYTES = 4 * MEGABYTE
MAX_DESCRIPTION = 1024
OURS = "skillforge."
"""Starts our keys under `metadata`, where other tools keep theirs too."""
STANDARD_KEYS = {"license": MAX_BYTES, "allowed-tools": MAX_BYTES, "compatibility": 500}
"""The format's optional keys, with the longest value that each may have."""
COMMON_KEYS = ("id", "version", "triggers", "tags", "examples")
"""Keys outside the format that other tools write, with the meaning that they have here."""

_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_DEFAULTS = skill_to_dict(Skill("", "", ""))


def parse_skill_md(text: str, where: str, folder: str = "") -> Skill:
    """The skill in a file's text. Its id is empty if the file gives none."""
    return _parse(text, where, folder)[0]


def read_skill_md(path: Path) -> Skill:
    return parse_skill_md(read_text(path, MAX_BYTES), str(path), path.absolute().parent.name)


def _parse(text: str, where: str, folder: str) -> tuple[Skill, int]:
    header, body = _split(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), where)
    header = {_standard_case(str(key)): value for key, value in header.items() if value is not None}
    if isinstance(header.get("metadata"), Mapping):
        header = {
            str(key): value for key, value in header.pop("metadata").items() if value is not None
        } | header
    ours = {key.removeprefix(OURS): header.pop(key) for key in list(header) if key.startswith(OURS)}
    fields: dict[str, Any] = {"name": header.pop("name", None) or folder}
    if "format" in ours:
        version = ours["format"]
        check_version(int(version) if str(version).isdecimal() else version, VERSION, where)
    else:
        fields |= {key: header.pop(key) for key in COMMON_KEYS if key in header}
    description = as_text(header.pop("description", None) or header.pop("when_to_use", "")).strip()
    fields |= {key: value for key, value in ours.items() if key in FIELDS}
    # The full condition is stored beside a description that could not hold it. An edit of the latter wins.
    stored = as_text(fields.get("when_to_apply", description))
    unedited = description == _description(stored, as_text(fields["name"]))
    fields["when_to_apply"] = stored if unedited else description
    fields["principle"] = body.strip() or description
    if is_blank(fields["principle"]):
        raise InputError(f"{where}: has no instructions below its frontmatter.")
    packed = parse_json(as_text(ours.get("extra", {})), f"{where}, {OURS}extra")
    if not isinstance(packed, dict):
        raise InputError(f"{where}: {OURS}extra must be a JSON object.")
    extra = {key: as_text(value) for key, value in (header | packed).items()}
    position = str(ours.get("position", ""))
    return make_skill(fields, where, extra), int(position) if position.isdecimal() else 0


def _standard_case(key: str) -> str:
    known = ("name", "description", "metadata", *STANDARD_KEYS, *COMMON_KEYS)
    return key.lower() if key.lower() in known else key


def _split(text: str, where: str) -> tuple[dict[Any, Any], str]:
    parts = _FENCE.split(text, maxsplit=2)
    if len(parts) == 1 or parts[0].strip():
        return {}, text
    if len(parts) == 2:
        raise InputError(f"{where}: the frontmatter is not closed with a line of ---.")
    try:
        header = parse_yaml_as_text(parts[0] + parts[1], where)
    except InputError as original:
        # The usual slip is `description: Use when: ...`, which most agents accept.
        quoted = re.sub(
            r"""^([\w-]+): +([^\s"'\[{|>].*)$""",
            lambda line: f"{line[1]}: {_quote(line[2].strip())}",
            parts[1],
            flags=re.MULTILINE,
        )
        try:
            header = parse_yaml_as_text(quoted, where)
        except InputError:
            raise original from None
    if not isinstance(header, dict | None):
        raise InputError(f"{where}: the frontmatter must be lines of `key: value`.")
    return header or {}, parts[2]


def format_skill_md(skill: Skill, folder: str, position: int | None = None) -> str:
    """The file's text. The format requires that its `name` be the name of its folder."""
    description = _description(skill.when_to_apply, skill.name)
    header = {"name": folder, "description": description}
    metadata = dict(skill.extra)
    for key, limit in STANDARD_KEYS.items():
        if key in metadata and len(metadata[key]) <= limit:
            header[key] = metadata.pop(key)
    ours = {key: value for key, value in skill_to_dict(skill).items() if value != _DEFAULTS[key]}
    ours = {"format": VERSION, **ours, "version": skill.version, "when_to_apply": skill.when_to_apply}
    del ours["principle"]
    if skill.name == folder:  # A second copy would hide an edit of `name`.
        del ours["name"]
    if description == skill.when_to_apply:
        del ours["when_to_apply"]
    # An extra whose key would be read as something else travels inside one of our values.
    ours["extra"] = {key: metadata.pop(key) for key in list(metadata) if not _is_free_key(key)} or None
    ours["position"] = position
    metadata |= {OURS + key: as_text(value) for key, value in ours.items() if value is not None}
    lines = [f"{key}: {_quote(value)}" for key, value in header.items()]
    lines += ["metadata:", *(f"  {key}: {_quote(value)}" for key, value in metadata.items())]
    return "\n".join(["---", *lines, "---", "", skill.principle, ""])


def check_size(skill: Skill) -> Skill:
    """Refuse a skill whose file could not be read back."""
    if len(format_skill_md(skill, "x" * 64, 10**9).encode(errors="backslashreplace")) > MAX_BYTES:
        raise InputError(f"The skill {skill.id!r} is larger than the limit of {MAX_BYTES // MEGABYTE} MB.")
    return skill


def _is_free_key(key: str) -> bool:
    reserved = key in ("name", "description", "metadata") or key.lower() == "null" or key.startswith(OURS)
    return not reserved and "---" not in key and bool(re.fullmatch(r"[A-Za-z][\w.-]{0,99}", key, re.ASCII))


def _description(when_to_apply: str, name: str) -> str:
    text = when_to_apply.strip() or name.strip() or "A skill."
    return text if len(text) <= MAX_DESCRIPTION else text[: MAX_DESCRIPTION - 3] + "..."


def _quote(text: str) -> str:
    """A JSON string is a YAML string, once what YAML cannot print is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    quoted = re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", quoted)
    # The validator ends the frontmatter at the first ---, even in the middle of a line.
    return quoted.replace("---", r"-\x2d\x2d")


def find_skill_files(folder: Path) -> Iterator[Path]:
    """Each SKILL.md at any depth. A skill's own subfolders and hidden folders hold no further skills."""
    visited = set()
    pending = [folder]
    while pending:
        current = pending.pop()
        if current.resolve() in visited:
            continue
        visited.add(current.resolve())
        children = sorted(current.iterdir())
        files = [child for child in children if child.name.lower() == "skill.md" and child.is_file()]
        yield from files[:1]
        if not files:
            inner = [child for child in children if child.is_dir() and not _is_hidden(child.name)]
            pending += reversed(inner)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") and name not in (".claude", ".agents", ".codex")


def read_folders(folder: Path) -> Library:
    files = find_skill_files(folder.absolute())
    return parse_folders(((path, read_text(path, MAX_BYTES)) for path in files), folder)


def parse_folders(files: Iterable[tuple[Path, str]], source: object) -> Library:
    """A library from the paths and texts of SKILL.md files, in the order of the export that wrote them."""
    parsed = [(path, *_parse(text, str(path), path.parent.name)) for path, text in files]
    parsed.sort(key=lambda item: item[2] or math.inf)
    return collect(((str(path), skill) for path, skill, _ in parsed), source)


def format_folders(skills: Iterable[Skill]) -> dict[str, str]:
    """The name of each skill's folder, and the text of its file."""
    texts: dict[str, str] = {}
    for position, skill in enumerate(skills, start=1):
        name = unused(slug(skill.name), texts)
        texts[name] = format_skill_md(check_size(skill), name, position)
    return texts


def write_folders(skills: Iterable[Skill], folder: Path) -> list[Path]:
    """One folder for each skill. `folder` must hold none of their names, so nothing is overwritten."""
    if folder.is_file():
        raise InputError(f"{folder}: is a file, and skills are exported to a folder.")
    texts = format_folders(skills)
    if taken := [name for name in texts if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]}: already exists. Export to another folder, or remove it.")
    for name, text in texts.items():
        write_text(folder / name / FILE_NAME, text)
    return [folder / name for name in texts]
