"""Reads and writes Slurm's spellings of amounts, times and job ids."""

import re
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple

from slacktide._formats.indices import MAX_INDEX
from slacktide._formats.signals import signal_name, signal_number
from slacktide._formats.slurm_jobs import TASK_ID_FACTOR
from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput

MIB = 2**20

_NUMBER = "([0-9]{1,9})"
_TIME = re.compile(rf"(?:{_NUMBER}-)?{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?")
_JOB_ID = re.compile(r"([0-9]{1,19})(?:_(?:\*|([0-9]{1,10})|\[([-0-9,:]+)(?:%[0-9]+)?\]))?")
_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}


class JobId(NamedTuple):
    job: int
    # Indices of an array. Empty means the whole job.
    tasks: str = ""


class EarlySignal(NamedTuple):
    """This is the signal of --signal, which comes some time before the limit."""

    signal: int
    seconds: int
    # For the script's own shell, and otherwise for what it started with srun.
    to_shell: bool


def parse_count(text: str) -> int:
    if not re.fullmatch(_NUMBER, text) or not int(text):
        raise InvalidInput(f"{quoted(text)} is not a whole number from 1 up")
    return int(text)


def parse_time_limit(text: str) -> int | None:
    """In seconds, rounded up to whole minutes as Slurm does. None is no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise InvalidInput(
            f"{quoted(text)} is not a time: write MINUTES, MM:SS, HH:MM:SS, D-HH or D-HH:MM:SS"
        )
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        seconds = days * 86400 + first * 3600 + second * 60 + third
    else:
        seconds = first * 60 + second
    return -(-seconds // 60) * 60 or None


def parse_memory(text: str) -> int:
    """In bytes, rounded up to whole MiB."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:([KMGT])B?)?", text.upper())):
        raise InvalidInput(f"{quoted(text)} is not a size: write one like 500M or 4G, with no dot")
    size = int(match[1]) << 10 * (1 + "KMGT".index(match[2] or "M"))
    return -(-size // MIB) * MIB


def parse_alarm(text: str) -> EarlySignal:
    if not (match := re.fullmatch(rf"(?:([BR]{{1,2}}):)?(\w+)(?:@{_NUMBER})?", text, re.I)):
        raise InvalidInput(f"{quoted(text)} is not a signal and a time: write one like B:USR1@60")
    number = signal_number(signal_name(match[2]))
    return EarlySignal(number, int(match[3] or 60), "B" in (match[1] or "").upper())


def parse_job_id(text: str) -> JobId:
    """Such as 7, 7_3, 7_[1-4], or the number that task 3 has as its $SLURM_JOB_ID."""
    match = _JOB_ID.fullmatch(text)
    if match and 0 < (number := int(match[1])) < TASK_ID_FACTOR:
        return JobId(number, match[2] or match[3] or "")
    if match and text.isdigit() and number and number % TASK_ID_FACTOR <= MAX_INDEX:
        return JobId(number // TASK_ID_FACTOR, str(number % TASK_ID_FACTOR))
    raise InvalidInput(f"Invalid job id {quoted(text)}: write one like 7, 7_3 or 7_[1-4]")


def format_repeats(counts: Iterable[int]) -> str:
    """A count for each node, as in `4(x2),3`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def parse_repeats(text: str) -> list[int]:
    runs = re.findall(rf"{_NUMBER}(?:\(x([0-9]{{1,5}})\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def split_list(text: str) -> list[str]:
    """At commas and spaces, but not at those in brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)


def parse_moment(text: str, now: float) -> float:
    midnight = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    days = {"today": 0, "midnight": 0, "noon": 0.5, "tomorrow": 1}
    if text.lower() in days:
        return (midnight + timedelta(days[text.lower()])).timestamp()
    if match := re.fullmatch(r"now(?:([-+][0-9]{1,9})([a-z]*))?", text.lower()):
        for unit, seconds in _UNIT_SECONDS.items():
            if unit.startswith(match[2] or ""):
                return now + int(match[1] or 0) * seconds
    for spelling, layout in (
        *((text, f"%Y-%m-%d{clock}") for clock in ("", "T%H:%M", "T%H:%M:%S")),
        *((f"{midnight:%F} {text}", f"%Y-%m-%d {clock}") for clock in ("%H:%M", "%H:%M:%S")),
        *((f"{midnight:%Y} {text}", f"%Y {day}") for day in ("%m%d", "%m/%d")),
        *((text, day) for day in ("%m%d%y", "%m/%d/%y")),
    ):
        try:
            return datetime.strptime(spelling, layout).timestamp()
        except (ValueError, OverflowError):
            continue
    raise InvalidInput(f"{quoted(text)} is not a time: write 2026-01-31T14:00 or now-2days")


def format_moment(at: float | None, otherwise: str) -> str:
    return otherwise if at is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(at))


def format_elapsed(seconds: float | None, *, short: bool = False) -> str:
    """As sacct has it, or `short` as squeue does."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if not short:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def format_memory(size: int) -> str:
    amount, unit = -(-size // MIB), 0
    while amount and amount % 1024 == 0 and unit < 2:
        amount, unit = amount // 1024, unit + 1
    return f"{amount}{'MGT'[unit]}" if amount else "0"
