"""Chats in OpenAI's format. A file is one history, and each chat in it is a session."""

from pathlib import Path

from pydantic import AliasChoices, Field

from skillforge.core.config import validate
from skillforge.memory.atoms import Atom, History, digest
from skillforge.memory.formats.rows import Row, Rows, Time

_TIME = AliasChoices("timestamp", "created_at", "created", "time", "date")
_NOT_SPOKEN = ("system", "developer", "tool", "function")


class _Part(Row):
    text: str = ""


class _Message(Row):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    time: Time = Field(None, validation_alias=_TIME)

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.text)
        return self.content or ""


class _Chat(Row):
    messages: list[_Message]
    id: str | None = None
    time: Time = Field(None, validation_alias=_TIME)


def read(rows: Rows, path: Path) -> History:
    if isinstance(rows[0][1], dict) and "role" in rows[0][1]:
        rows = [(str(path), [row for _, row in rows])]
    atoms: dict[str, Atom] = {}
    for where, row in rows:
        chat = validate(_Chat, {"messages": row} if isinstance(row, list) else row, where)
        # An id stands for the chat up to that turn. So a longer export of it adds only its new turns,
        # and chats from different files cannot clash.
        trail, session = chat.id or "", ""
        for message in chat.messages:
            if message.role.lower() in _NOT_SPOKEN or not message.text:
                continue
            speaker, time = message.name or message.role.lower(), message.time or chat.time
            trail = digest(trail, speaker, message.text, str(time))[:12]
            session = session or chat.id or trail
            atoms[trail] = Atom(trail, message.text, speaker, session, time)
    return History(path.stem, tuple(atoms.values()))
