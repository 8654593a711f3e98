"""What the readers share."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from skillforge.core.files import MEGABYTE
from skillforge.memory.dates import parse_time

MAX_DATA_BYTES = 512 * MEGABYTE

Rows = list[tuple[str, Any]]
"""Each value with its place in the file, for messages."""


def rows_of(data: Any, path: Path) -> Rows:
    if not isinstance(data, list):
        return [(str(path), data)]
    return [(f"{path}, item {number}", row) for number, row in enumerate(data, start=1)]


def _time(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        return None
    return parse_time(value) if isinstance(value, str | int | float) else value


Time = Annotated[datetime | None, BeforeValidator(_time)]


class Row(BaseModel):
    """Fields that we have no use for are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)
