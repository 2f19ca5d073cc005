"""Reads and writes sizes, durations and cores as people spell them."""

import re
from decimal import Decimal

from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput

MAX_BYTES = 2**60
MAX_SECONDS = 100 * 365 * 86400
MAX_MILLICORES = 1_000_000_000

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(?:i?b|i)?|b|bytes?)")
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9](?:\.[0-9]+)?)")
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s+)?")
_UNIT_SECONDS = {
    spelling: Decimal(seconds)
    for seconds, spellings in {
        "0.001": "ms msec millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "w week weeks",
    }.items()
    for spelling in spellings.split()
}


def parse_size(text: str) -> int:
    """Bytes in `2G`, `2gb` or `2 GiB`. All three are powers of 1,024, as in Slurm and Docker."""
    typed = text.strip().lower()
    if typed == "0":
        return 0
    match = _SIZE.fullmatch(typed)
    if not match:
        if re.fullmatch(_NUMBER, typed):
            raise InvalidInput(f"the size {quoted(text)} has no unit: write {typed}M or {typed}G")
        raise InvalidInput(f"{quoted(text)} is not a size: write one like 512M, 1.5G or 2 GiB")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    size = int(Decimal(match[1]) * 1024**power)
    if size > MAX_BYTES:
        raise InvalidInput(
            f"the size {quoted(text)} is above the limit of {format_size(MAX_BYTES)}"
        )
    return size


def parse_duration(text: str) -> float:
    """Seconds in `90m`, `1h30m`, `1:30:00` or `2-00:00:00`."""
    typed = text.strip().lower()
    if typed == "0":
        return 0.0
    # Slurm reads these two as minutes, and most other tools do not.
    if re.fullmatch(_NUMBER, typed):
        raise InvalidInput(f"the duration {quoted(text)} has no unit: write {typed}s or {typed}m")
    if pair := re.fullmatch(r"([0-9]{1,6}):([0-9]{1,6})", typed):
        raise InvalidInput(
            f"the duration {quoted(text)} could mean two things: "
            f"write {pair[1]}h{pair[2]}m or {pair[1]}m{pair[2]}s"
        )
    if clock := _CLOCK.fullmatch(typed):
        days, hours, minutes, rest = (float(part) for part in clock.groups("0"))
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        terms = _TERM.findall(typed)
        if not terms or _TERM.sub("", typed) or any(unit not in _UNIT_SECONDS for _, unit in terms):
            raise InvalidInput(
                f"{quoted(text)} is not a duration: write one like 45s, 1h30m or 1:30:00"
            )
        seconds = float(sum(Decimal(number) * _UNIT_SECONDS[unit] for number, unit in terms))
    if seconds > MAX_SECONDS:
        raise InvalidInput(f"the duration {quoted(text)} is above the limit of 100 years")
    return seconds


def parse_cores(value: str | float) -> int:
    """Millicores in `4` or `0.5`."""
    typed = str(value).strip()
    if not re.fullmatch(_NUMBER, typed):
        raise InvalidInput(f"{quoted(value)} is not a number of cores: write one like 4 or 0.5")
    millicores = round(Decimal(typed) * 1000)
    if millicores > MAX_MILLICORES:
        raise InvalidInput(f"{typed} cores is above the limit of {MAX_MILLICORES // 1000:,}")
    return millicores


def format_size(size: float) -> str:
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024:
            break
        size, unit = size / 1024, larger
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"


def format_duration(seconds: float) -> str:
    """The two largest units, such as `1h30m`."""
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    whole = round(seconds)
    for large, large_name, small, small_name in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_name}" + (f"{rest}{small_name}" if rest else "")
    return f"{whole}s"


def format_cores(millicores: float) -> str:
    """The bare number, such as `4` or `0.5`."""
    return f"{millicores / 1000:.3f}".rstrip("0").rstrip(".")


def counted(number: int | str, noun: str) -> str:
    """`1 task`, `2,000 tasks` or `0.5 cores`."""
    shown = f"{number:,}" if isinstance(number, int) else number
    return f"{shown} {noun}" + ("" if shown == "1" else "s")
