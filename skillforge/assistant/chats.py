"""Finding chat exports, and taking the user's side of them."""

import logging
from pathlib import Path

from skillforge.core.chats import EXPECTED, parse_chats
from skillforge.core.errors import InputError
from skillforge.core.files import read_rows, reading

log = logging.getLogger(__name__)

SUFFIXES = (".json", ".jsonl", ".ndjson")


def chat_files(path: Path) -> list[Path]:
    with reading(path):
        path.stat()
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in SUFFIXES and file.is_file() and not file.name.startswith(".")
    ]
    if not files:
        raise InputError(f"{path}: holds no file ending in {', '.join(SUFFIXES)}.")
    return files


def read_chats(path: Path) -> list[list[str]]:
    """The user's turns of each chat. The model's turns are never kept."""
    chats = [
        [turn.text for turn in chat.turns if turn.role == "user" and turn.text]
        for chat in parse_chats(read_rows(path), path)
    ]
    if not any(chats):
        raise InputError(f"{path}: holds no chat with a turn by the user; {EXPECTED}.")
    if silent := chats.count([]):
        log.warning("%s: %d chats have no text from a `user` or `human`, and are skipped.", path, silent)
    return chats
