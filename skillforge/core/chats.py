"""Chat exports in three forms: OpenAI messages, ShareGPT conversations, and ChatGPT's own trees."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillforge.core.errors import InputError
from skillforge.core.files import Rows, lower_keys, rows_of
from skillforge.core.protocols import Message
from skillforge.core.text import well_formed

EXPECTED = "expected `messages` with `role` and `content`, or `conversations` with `from` and `value`"
_TURN_LISTS = ("messages", "conversations", "conversation", "chat_messages", "items")
_CHAT_LISTS = (*_TURN_LISTS, "chats", "data")
_TIMES = ("timestamp", "created_at", "create_time", "created", "time", "date")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Said:
    role: str
    text: str
    name: str | None
    time: Any
    """As the file has it, or else the chat's."""


@dataclass(frozen=True)
class Chat:
    where: str
    id: str | None
    turns: tuple[Said, ...]


def text_of(message: Message) -> str:
    """Images, audio and tool results are left out."""
    content = message.get("content")
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    return well_formed(content).strip() if isinstance(content, str) else ""


def begins_chats(first_row: Any) -> bool:
    if isinstance(first_row, list) or _is_turn(first_row):
        return True
    fields = _lowered(first_row)
    return "mapping" in fields or isinstance(_first(fields, _CHAT_LISTS), list)


def parse_chats(rows: Rows, path: Path) -> list[Chat]:
    """The rows are chats, or the turns of one chat, or one object that wraps a list of chats."""
    if len(rows) == 1:
        wrapped = _first(_lowered(rows[0][1]), _CHAT_LISTS)
        if isinstance(wrapped, list) and wrapped and not _is_turn(wrapped[0]) and begins_chats(wrapped[0]):
            rows = rows_of(wrapped, path)
    if rows and _is_turn(rows[0][1]):
        rows = [(str(path), [row for _, row in rows])]
    return [_chat(row, where) for where, row in rows]


def _chat(row: Any, where: str) -> Chat:
    fields = {"messages": row} if isinstance(row, list) else _lowered(row)
    turns = _last_branch(fields, where) if "mapping" in fields else _first(fields, _CHAT_LISTS)
    if not isinstance(turns, list):
        raise InputError(f"{where}: {EXPECTED}.")
    said, began = [], _first(fields, _TIMES)
    for number, turn in enumerate(map(_lowered, turns), start=1):
        if not isinstance(role := _role(turn), str):
            raise InputError(f"{where}, turn {number}: has no `role` or `from`.")
        role = role.strip().lower()
        text = text_of({"content": turn.get("content") or turn.get("value") or turn.get("text")})
        time = _first(turn, _TIMES) or began
        said.append(Said(_ROLES.get(role, role), text, _label(turn.get("name")), time))
    return Chat(where, _label(fields.get("id")), tuple(said))


def _last_branch(chat: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    """ChatGPT exports a tree, in which each edit of a message starts a branch."""
    try:
        nodes, turns = dict(chat["mapping"]), []
        node = nodes.pop(chat.get("current_node") or next(reversed(nodes), None), None)
        while node:
            if message := node.get("message"):
                turns.append(
                    message | {"role": message["author"]["role"], "content": message["content"].get("parts")}
                )
            node = nodes.pop(node.get("parent"), None)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{where}: `mapping` is not a tree of messages, as ChatGPT exports it.") from None
    return turns[::-1]


def _lowered(record: Any) -> dict[str, Any]:
    return lower_keys(record) if isinstance(record, dict) else {}


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _label(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _role(turn: Mapping[str, Any]) -> Any:
    return turn.get("role") or turn.get("from") or turn.get("sender")


def _is_turn(value: Any) -> bool:
    return isinstance(_role(_lowered(value)), str)
