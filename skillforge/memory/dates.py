"""Finding the days that an English question speaks of."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta

from dateutil.relativedelta import relativedelta

Window = tuple[date, date]
"""Both ends are included."""

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_SEASONS = {"spring": 3, "summer": 6, "autumn": 9, "fall": 9, "winter": 12}
_COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_UNIT_DAYS = {"day": 1, "night": 1, "weekend": 7, "week": 7, "month": 30, "year": 365}

_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_COUNT = rf"(?P<count>\d{{1,3}}|an?|{'|'.join(_COUNTS)})"
_UNIT = rf"(?P<unit>{'|'.join(_UNIT_DAYS)})s?"
# The most precise form comes first, and takes its words away from the others.
_PHRASES = [
    re.compile(rf"\b{pattern}\b", re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"{_YEAR}[-/](?P<number>\d\d?)[-/]{_DAY}",
        rf"{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?",
        rf"{_MONTH}\.? {_DAY}(?:, ?| ){_YEAR}",
        rf"{_MONTH}\.? {_DAY}",
        rf"{_MONTH},? (?:of )?{_YEAR}",
        rf"(?P<season>{'|'.join(_SEASONS)}),? (?:of )?{_YEAR}",
        rf"(?:in|during|of|last|this|early|late|mid)[ -]{_MONTH}",
        rf"(?:in|during|of) {_YEAR}",
        rf"{_COUNT} {_UNIT} (?P<ago>ago)",
        rf"(?:last|past) (?:{_COUNT} )?{_UNIT}",
        r"(?P<named>yesterday|today)",
    )
]


def window_in(text: str, today: date) -> Window | None:
    """From the first to the last day that `text` names. A date with no year is the latest one so far."""
    windows = list(_windows(" ".join(text.split()), today))
    if not windows:
        return None
    return min(start for start, _ in windows), max(end for _, end in windows)


def _windows(text: str, today: date) -> Iterator[Window]:
    # "The last week of May" counts from May, so calendar dates silence the relative phrases.
    on_calendar = False
    for phrase in _PHRASES:
        for match in phrase.finditer(text):
            parts = {name: part.lower() for name, part in match.groupdict().items() if part}
            with suppress(ValueError, OverflowError):  # Such as 31 February.
                if not parts.keys() & {"unit", "named"}:
                    yield _calendar_window(parts, today)
                    on_calendar = True
                elif not on_calendar:
                    yield _relative_window(parts, today)
        text = phrase.sub("|", text)


def _calendar_window(parts: dict[str, str], today: date) -> Window:
    if "season" in parts:
        month, length = _SEASONS[parts["season"]], relativedelta(months=3)
    elif "month" in parts or "number" in parts:
        month = int(parts["number"]) if "number" in parts else _MONTHS.index(parts["month"][:3]) + 1
        length = relativedelta(days=1) if "day" in parts else relativedelta(months=1)
    else:
        month, length = 1, relativedelta(years=1)
    day = int(parts.get("day", 1))
    year = int(parts.get("year", today.year - ((month, day) > (today.month, today.day))))
    start = date(year, month, day)
    return start, start + length - timedelta(1)


def _relative_window(parts: dict[str, str], today: date) -> Window:
    if "named" in parts:
        day = today - timedelta(parts["named"] == "yesterday")
        return day, day
    word, unit = parts.get("count", "a"), _UNIT_DAYS[parts["unit"]]
    count = int(word) if word.isdigit() else _COUNTS.index(word) + 1 if word in _COUNTS else 1
    then = today - timedelta(count * unit)
    if "ago" in parts:
        return then - timedelta(unit // 2), then + timedelta(unit // 2)
    # "Last month" may mean the past 30 days or the calendar month before this one.
    return then - timedelta(0 if "count" in parts else unit - 1), today
