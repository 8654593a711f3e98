"""Finding chat exports, and taking the user's side of them."""

import logging
from pathlib import Path

from skillforge.core.chats import EXPECTED, Chat, parse_chats
from skillforge.core.errors import InputError
from skillforge.core.files import read_rows, reading
from skillforge.core.times import parse_time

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
    """The user's turns of each chat, oldest chat first. The model's turns are never kept."""
    chats = [
        [turn.text for turn in chat.turns if turn.role == "user" and turn.text]
        for chat in _oldest_first(parse_chats(read_rows(path), path), path)
    ]
    if not any(chats):
        raise InputError(f"{path}: holds no chat with a turn by the user; {EXPECTED}.")
    if silent := chats.count([]):
        log.warning("%s: %d chats have no text from a `user` or `human`, and are skipped.", path, silent)
    return chats


def _oldest_first(chats: list[Chat], path: Path) -> list[Chat]:
    """A later wish overrides an earlier one, and exports often list the newest chat first."""
    began = [next((turn.time for turn in chat.turns if turn.time), None) for chat in chats]
    if not any(began):
        return chats
    times = []
    for chat, value in zip(chats, began, strict=True):
        try:
            if chat.turns and not isinstance(value, str | int | float):
                raise ValueError("it has no time")
            times.append(parse_time(value or 0))
        except ValueError as error:
            log.warning(
                "%s: %s. So the chats of %s are learned in the file's order.", chat.where, error, path.name
            )
            return chats
    return [chats[place] for place in sorted(range(len(chats)), key=times.__getitem__)]
