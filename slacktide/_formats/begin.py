"""Reads when a job may begin: a delay, a time of day or a date, in our spellings and Slurm's."""

import re
from datetime import date, datetime, timedelta

from slacktide._formats.dates import parse_span
from slacktide._formats.text import quoted
from slacktide._formats.units import parse_duration
from slacktide.errors import InvalidInput

_EXAMPLES = "write one like 2h, 22:00, 'tomorrow 8am' or '2026-03-31 14:00'"
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_TIME_OF_DAY = r"\d\d?(?::\d\d){1,2} ?(?:[ap]m)?|\d\d? ?[ap]m"
_SLURM_DATE = r"(\d{4})-(\d\d)-(\d\d)|(\d\d)(\d\d)(\d\d)?|(\d\d?)[/.](\d\d?)(?:[/.](\d\d))?"
_ZONE = r"(?: ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}


def parse_begin(text: str, now: float) -> float:
    """Returns Unix seconds. A time of day that has passed means tomorrow's, as in Slurm."""
    typed = _tidied(text)
    if (delay := _delay(typed)) is not None:
        return now + delay
    today = date.fromtimestamp(now)
    tomorrow = today + timedelta(1)
    try:
        if re.fullmatch(f"(?:{_TIME_OF_DAY}){_ZONE}", typed):
            days = (today - timedelta(1), today, tomorrow, tomorrow + timedelta(1))
            return next(at for day in days if (at := _on(day, typed, now)) >= now)
        for word, day in (("today", today), ("tomorrow", tomorrow)):
            if word in typed:
                return _on(day, re.sub(rf"{word}(t(?=\d)|-| at\b)?", "", typed), now)
        # `parse_span` would take a length of time to lie in the past.
        if not (typed.startswith("-") or typed.endswith("ago")):
            return parse_span(typed, now).start
    except InvalidInput as error:
        if "could mean" in str(error) or "clocks change" in str(error):
            raise
    raise InvalidInput(f"{quoted(text)} is not a time to begin: {_EXAMPLES}")


def parse_slurm_begin(text: str, now: float) -> float:
    """Slurm also takes MMDD[YY], MM/DD[/YY] and MM.DD[.YY], with a time of day on either side."""
    typed = _tidied(text)
    if stamp := re.fullmatch(r"uts(\d{1,10})", typed):
        return int(stamp[1])
    if typed.startswith("now-") and (ago := _delay(typed.replace("-", "+", 1))) is not None:
        return now - ago
    if first := re.fullmatch(rf"({_TIME_OF_DAY}) ([\d/.-]+)", typed):
        typed = f"{first[2]} {first[1]}"
    if not (found := re.fullmatch(rf"(?:{_SLURM_DATE})(?:[-t ]({_TIME_OF_DAY}))?", typed)):
        return parse_begin(text, now)
    *parts, clock = found.groups()
    numbers = [part for part in parts if part]
    if len(numbers[0]) == 4:
        return parse_begin(f"{'-'.join(numbers)} {clock or ''}", now)
    month, day, *year = numbers
    this_year = date.fromtimestamp(now).year
    # With no year, it is the next such moment.
    for each in (f"20{year[0]}",) if year else (this_year, this_year + 1):
        if (at := parse_begin(f"{each}-{month}-{day} {clock or ''}", now)) >= now:
            break
    return at


def read_begin(value: object) -> float:
    """From text, or from Python's and TOML's own types."""
    now = datetime.now().timestamp()
    if isinstance(value, timedelta):
        return now + value.total_seconds()
    return value.timestamp() if isinstance(value, datetime) else parse_begin(str(value), now)


def _tidied(text: str) -> str:
    typed = " ".join(text[:100].lower().split())
    for name, hour in _NAMED_HOURS.items():
        typed = typed.replace(name, f"{hour}:00")
    return typed


def _delay(typed: str) -> float | None:
    if counted := re.fullmatch(rf"now ?\+ ?(\d{{1,10}}) ?(?:({'|'.join(_UNITS)})s?)?", typed):
        return int(counted[1]) * _UNITS[counted[2] or "second"]
    length = re.sub(r"^(now ?\+|\+|in )", "", typed).strip()
    # A bare number could be an hour, a year or a delay.
    if ":" in length or not length[-1:].isalpha():
        return None
    try:
        return parse_duration(length)
    except InvalidInput:
        return None


def _on(day: date, clock: str, now: float) -> float:
    return parse_span(f"{day} {clock}", now).start
