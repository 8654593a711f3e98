"""Timestamps, as exports spell them."""

import re
from datetime import UTC, datetime

from dateutil import parser


def parse_time(value: str | float) -> datetime:
    """A written time keeps its own clock; a number is Unix seconds or milliseconds. Raises ValueError."""
    try:
        if not isinstance(value, str):
            seconds = value / 1000 if value > 1e11 else value
            return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        text = re.sub(r"\(\w+\)", "", value)
        time = parser.parse(text, default=datetime.min, ignoretz=True)
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{value!r:.60} is not a time. Write it like 2024-03-09 14:30") from None
    if time.year == 1:
        raise ValueError(f"{value!r:.60} has no year. Write it like 2024-03-09 14:30")
    numbers = re.search(r"(?<![\d/.:-])(\d\d?)[/.-](\d\d?)[/.-]\d\d", text)
    if numbers and int(numbers[1]) != int(numbers[2]) and max(map(int, numbers.groups())) <= 12:
        raise ValueError(f"{value!r:.60} could have the day or the month first. Write it like 2024-03-09")
    return time
