"""Reads dates and times as people type them. Those with no zone are local."""

import calendar
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from slacktide._formats.text import quoted
from slacktide._formats.units import parse_duration
from slacktide.errors import InvalidInput

Moment = str | datetime | date

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_NAMES.split(), 1) for length in (3, 4, 9)
}
# Not compiled here, since every command imports this module and few read a date.
_CLOCK = (
    r"(?:(?:^|[ ,]+|(?<=\d)t)(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?|(?= ?[ap]m))"
    r" ?(?P<half>[ap]m)?)?? ?(?P<zone>z|utc|gmt|(?(hour)[+-]\d\d(?::?\d\d)?|(?!)))?$"
)
_YEARS = range(1971, 3000)
_EXAMPLES = "write one like 2026-03-31, '2026-03-31 14:00', 'March 2026', yesterday or 7d"


class Span(NamedTuple):
    """A span is a period in Unix seconds. A day or a month has a length, and a time has none."""

    start: float
    end: float


def parse_span(moment: Moment, now: float) -> Span:
    if not isinstance(moment, str | date):
        raise InvalidInput(f"{quoted(moment)} is not a date: {_EXAMPLES}")
    text = moment if isinstance(moment, str) else moment.isoformat()
    typed = " ".join(text[:100].lower().split())
    if typed == "now":
        return Span(now, now)
    try:
        ago = (
            parse_duration(typed.removeprefix("-").removesuffix(" ago")) if ":" not in typed else 0
        )
    except InvalidInput:
        ago = 0
    if ago:
        return Span(now - ago, now - ago)
    try:
        return _on_the_calendar(typed, now, text)
    except InvalidInput:
        raise
    except (ValueError, KeyError, OverflowError):
        raise InvalidInput(f"{quoted(text)} is not a date: {_EXAMPLES}") from None


def _on_the_calendar(typed: str, now: float, text: str) -> Span:
    clock = re.search(_CLOCK, typed)
    assert clock
    zone = _zone(clock["zone"])
    today = datetime.fromtimestamp(now, zone).date()
    day_text = typed[: clock.start()].strip() or ("today" if clock["hour"] else "")
    first, last = _days(day_text, today, text)
    if first.year not in _YEARS:
        raise ValueError
    if not clock["hour"]:
        start, end = (datetime.combine(day, time(), zone) for day in (first, last + timedelta(1)))
        return Span(start.timestamp(), end.timestamp())
    hour = int(clock["hour"])
    if first != last or (clock["half"] and not 1 <= hour <= 12):
        raise ValueError
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    at = datetime.combine(first, time.fromisoformat(f"{hour:02}{clock['rest']}"), zone)
    if at.timestamp() != at.replace(fold=1).timestamp():
        raise InvalidInput(f"the clocks change at {quoted(text)}: add a zone, like +01:00 or UTC")
    return Span(at.timestamp(), at.timestamp())


def _zone(typed: str | None) -> tzinfo | None:
    if typed is None:
        return None
    return UTC if typed.isalpha() else time.fromisoformat(f"00:00{typed}").tzinfo


def _days(typed: str, today: date, text: str) -> tuple[date, date]:
    """The first and the last."""
    if typed in ("today", "yesterday"):
        return (day := today - timedelta(typed == "yesterday")), day
    if typed in ("this month", "last month"):
        day = today.replace(day=1) - timedelta(typed == "last month")
        return _month(day.year, day.month)
    if re.fullmatch(r"\d{8}", typed):
        return (day := date.fromisoformat(typed)), day
    parts = re.split(r"[-/., ]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", typed))
    numbers = [part for part in parts if part.isdecimal()]
    named = [_MONTHS[part] for part in parts if not part.isdecimal()]
    years = [int(number) for number in numbers if len(number) == 4]
    if not years and len(parts) in (2, 3) and max(map(len, numbers)) <= 2:
        raise InvalidInput(f"{quoted(text)} needs a year of four digits: {_EXAMPLES}")
    [year], others = years, [int(number) for number in numbers if len(number) != 4]
    month, *days = *named, *others
    if len(named) > 1:
        raise ValueError
    if not days:
        return _month(year, month)
    [day_number] = days
    if not named and len(parts[0]) != 4:
        if month != day_number and max(month, day_number) <= 12:
            raise InvalidInput(
                f"{quoted(text)} could mean two days: write {date(year, month, day_number)} "
                f"or {date(year, day_number, month)}"
            )
        month, day_number = sorted((month, day_number))
    return (day := date(year, month, day_number)), day


def _month(year: int, month: int) -> tuple[date, date]:
    return date(year, month, 1), date(year, month, calendar.monthrange(year, month)[1])
