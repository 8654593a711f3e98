"""What the readers share."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from skillforge.core.files import MEGABYTE
from skillforge.memory.dates import parse_time

MAX_DATA_BYTES = 512 * MEGABYTE


def _time(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        return None
    return parse_time(value) if isinstance(value, str | int | float) else value


Time = Annotated[datetime | None, BeforeValidator(_time)]


class Row(BaseModel):
    """Fields that we have no use for are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)
