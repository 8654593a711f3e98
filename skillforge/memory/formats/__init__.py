"""Reading histories and their questions. The format is told from the content."""

from collections import Counter
from pathlib import Path
from typing import Any

from skillforge.core.chats import begins_chats
from skillforge.core.errors import InputError
from skillforge.core.files import Rows, lower_keys, read_rows
from skillforge.memory.atoms import History
from skillforge.memory.formats import chats, locomo, longmemeval, perltqa
from skillforge.memory.formats.rows import MAX_DATA_BYTES

EXAMPLE = Path(__file__).parents[1] / "example.json"
"""Five short invented conversations in LoCoMo's format, written and labelled by a model."""


def read_histories(path: Path | str) -> list[History]:
    path = Path(path).expanduser()
    rows = read_rows(path, MAX_DATA_BYTES)
    if not rows:
        raise InputError(f"{path}: holds no conversations.")
    histories = _read(rows, path)
    if not any(history.atoms for history in histories):
        raise InputError(f"{path}: holds no turns to remember.")
    for name, count in Counter(history.id for history in histories).items():
        if count > 1:
            raise InputError(f"{path}: {count} conversations have the id {name!r}. Give each its own.")
    return histories


def _read(rows: Rows, path: Path) -> list[History]:
    first: Any = rows[0][1]
    fields = lower_keys(first) if isinstance(first, dict) else {}
    if "conversation" in fields and not isinstance(fields["conversation"], list):
        return [locomo.read(row, where, number) for number, (where, row) in enumerate(rows, start=1)]
    if "haystack_sessions" in fields:
        return [longmemeval.read(row, where) for where, row in rows]
    if begins_chats(first):
        return [chats.read(rows, path)]
    if perltqa.fits(first):
        return perltqa.read(rows, path)
    raise InputError(
        f"{path}: not a known format. Expected LoCoMo (with `conversation`), LongMemEval "
        "(with `haystack_sessions`), PerLTQA (people with a `profile`) or chats (with `messages`)."
    )
