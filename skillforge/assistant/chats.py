"""Reading chat exports: OpenAI messages, ShareGPT conversations, and ChatGPT's own export."""

import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from skillforge.assistant.messages import text_of
from skillforge.core.errors import InputError
from skillforge.core.files import read_json, read_jsonl, reading

log = logging.getLogger(__name__)

SUFFIXES = (".json", ".jsonl", ".ndjson")
USER_ROLES = ("user", "human")
TURN_LISTS = ("messages", "conversations", "conversation", "chat_messages", "items")
EXPECTED = "expected `messages` with `role` and `content`, or `conversations` with `from` and `value`"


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
    chats = [_user_turns(chat, where) for where, chat in _records(path)]
    if not any(chats):
        raise InputError(f"{path}: holds no chat with a turn by the user; {EXPECTED}.")
    if silent := chats.count([]):
        log.warning("%s: %d chats have no text from a `user` or `human`, and are skipped.", path, silent)
    return chats


def _has_a_record_a_line(path: Path) -> bool:
    """Told from the first line, since data sets in either layout are published under either suffix."""
    try:
        return bool(list(islice(read_jsonl(path), 1)))
    except InputError:
        return False


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    if _has_a_record_a_line(path):
        rows = list(read_jsonl(path))
        if len(rows) > 1 and not _is_turn(rows[0][1]):
            yield from rows
            return
        data = [row for _, row in rows] if _is_turn(rows[0][1]) else rows[0][1]
    else:
        data = read_json(path)
    if isinstance(data, Mapping):
        data = next(
            (value for key, value in _lowered(data).items() if key in (*TURN_LISTS, "chats", "data")), [data]
        )
    if not isinstance(data, list):
        raise InputError(f"{path}: {EXPECTED}.")
    chats = [data] if data and _is_turn(data[0]) else data
    yield from ((f"{path}, chat {number}", chat) for number, chat in enumerate(chats, start=1))


def _lowered(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _role(turn: Mapping[str, Any]) -> Any:
    return turn.get("role") or turn.get("from") or turn.get("sender")


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(_role(_lowered(value)), str)


def _user_turns(chat: Any, where: str) -> list[str]:
    if isinstance(chat, Mapping):
        fields = _lowered(chat)
        listed = next((fields[key] for key in TURN_LISTS if key in fields), None)
        chat = _last_branch(fields, where) if "mapping" in fields else listed
    if not isinstance(chat, list):
        raise InputError(f"{where}: {EXPECTED}.")
    turns = []
    for number, turn in enumerate(chat, start=1):
        if not _is_turn(turn):
            raise InputError(f"{where}, turn {number}: has no `role` or `from`.")
        turn = _lowered(turn)
        if _role(turn).strip().lower() in USER_ROLES:
            turns.append(text_of({"content": turn.get("content") or turn.get("value") or turn.get("text")}))
    return [turn for turn in turns if turn]


def _last_branch(chat: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    """ChatGPT exports a tree, in which each edit of a message starts a branch."""
    try:
        nodes, turns = dict(chat["mapping"]), []
        node = nodes.pop(chat.get("current_node") or next(reversed(nodes), None), None)
        while node:
            if message := node.get("message"):
                turns.append({"role": message["author"]["role"], "content": message["content"].get("parts")})
            node = nodes.pop(node.get("parent"), None)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{where}: `mapping` is not a tree of messages, as ChatGPT exports it.") from None
    return turns[::-1]
