"""`skillforge skills`: list a library, tell one skill's history, or write Agent Skills folders."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.core.text import printable

if TYPE_CHECKING:
    from skillforge.skills.library import Library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="list the skills")
    show = actions.add_parser("show", help="show one skill, and its history if SOURCE is a run")
    export = actions.add_parser("export", help="write one SKILL.md folder for each skill")
    for action in (listing, show, export):
        action.add_argument(
            "source",
            type=Path,
            metavar="SOURCE",
            help="a run, a folder of SKILL.md folders, or a library, bank, YAML or CSV file",
        )
        action.add_argument("--json", action="store_true", help="print JSON")
    show.add_argument("id", metavar="ID", help="the skill's id")
    export.add_argument("folder", type=Path, metavar="DIR", help="where the folders go")
    for action in (listing, export):
        action.add_argument("--living", action="store_true", help="leave out retired skills")


def run(args: argparse.Namespace) -> Any:
    from skillforge.skills.library import Library
    from skillforge.skills.library_file import skill_to_dict
    from skillforge.skills.sources import load_library

    library = load_library(args.source)
    if args.action == "show":
        return _show(library, args)
    if args.living:
        library = Library(library.living())
    if args.action == "export":
        return _export(library, args.folder)
    if not args.json:
        _print_table(library)
    return [skill_to_dict(skill) for skill in library]


def _print_table(library: "Library") -> None:
    from rich.cells import cell_len, set_cell_size

    rows = [["id", "state", "successes", "scope", "name"]]
    for skill in library:
        record = f"{skill.successes}/{skill.uses}" if skill.uses else "-"
        cells = skill.id, skill.state, record, ",".join(skill.scope) or "general", skill.name
        rows.append([" ".join(printable(cell).split()) for cell in cells])
    widths = [max(cell_len(row[column]) for row in rows) for column in range(4)]
    for row in rows:
        print(*map(set_cell_size, row, widths), row[-1], sep="  ")
    print(f"{len(library)} skills, {len(library) - len(library.living())} of them retired")


def _export(library: "Library", folder: Path) -> list[str]:
    from skillforge.skills.skill_md import write_folders

    written = write_folders(library, folder)
    print(f"Wrote {len(written)} skills to {folder}")
    if retired := len(library) - len(library.living()):
        print(f"{retired} of them are retired, which other agents will not notice. --living leaves them out.")
    return [str(path) for path in written]


def _show(library: "Library", args: argparse.Namespace) -> dict[str, Any]:
    from skillforge.core.config import unknown
    from skillforge.core.errors import InputError
    from skillforge.skills.library_file import skill_to_dict

    if args.id not in library:
        raise InputError(f"{args.source}: {unknown('skill', args.id, (skill.id for skill in library))}.")
    skill = skill_to_dict(library[args.id])
    skill["children"] = [child.id for child in library if child.parent == args.id]
    history = _history(args.source.expanduser(), args.id)
    if not args.json:
        for field, value in skill.items():
            if value not in (None, "", [], {}):
                shown = ", ".join(value) if isinstance(value, list) else value
                print(f"{field.replace('_', ' '):<15}{printable(shown)}".replace("\n", "\n" + " " * 15))
        print("\nHistory" if history else "", end="\n" if history else "")
        for event in history:
            when = f"step {event['step']}" if event["stage"] == "rl" else "before RL"
            child = f"child {event['skill']}: " if event["skill"] != args.id else ""
            why = event["evidence"].get("summary") or event["reason"]
            print(printable(f"  {when:<11}{event['kind']:<17}{child}{why}"))
    return skill | {"history": history}


def _history(source: Path, skill_id: str) -> list[dict[str, Any]]:
    """The skill's own events, and the births of its children."""
    from pydantic import RootModel

    from skillforge.core.config import validate
    from skillforge.core.types import Event
    from skillforge.records.jsonl import read_log

    if not source.is_dir():
        return []
    events = (validate(RootModel[Event], row, where).root for where, row in read_log(source / "events.jsonl"))
    return [vars(event) for event in events if skill_id in (event.skill, event.evidence.get("parent"))]
