"""Readers for an option's value, whether it comes from a flag, a job file or Python."""

import enum
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real
from typing import TypeVar

from slacktide._formats.text import is_utf8, quoted
from slacktide._formats.units import MAX_BYTES, MAX_SECONDS, parse_cores, parse_duration, parse_size
from slacktide.errors import InvalidInput

T = TypeVar("T")
Choice = TypeVar("Choice", bound=enum.StrEnum)


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    elif _is_number(value):
        value = str(value)
    if not isinstance(value, str):
        raise InvalidInput(f"expected text, not {_kind(value)}")
    if not is_utf8(value):
        raise InvalidInput("expected UTF-8 text, and this is in another encoding")
    return value


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"expected true or false, not {_kind(value)}")
    return value


def whole_number(value: object) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", str(value).strip()):
        raise InvalidInput(f"expected a whole number, not {quoted(value)}")
    return int(str(value))


def millicores(value: object) -> int:
    return parse_cores(f"{value:f}" if isinstance(value, float) else text(value))


def size(value: object) -> int:
    """A number is bytes."""
    if not _is_number(value):
        return parse_size(text(value))
    if not 0 <= float(str(value)) <= MAX_BYTES:
        raise InvalidInput(f"{value} is not a number of bytes")
    return int(float(str(value)))


def seconds(value: object) -> float:
    """A number is seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not _is_number(value):
        return parse_duration(text(value))
    if not 0 <= float(str(value)) <= MAX_SECONDS:
        raise InvalidInput(f"{value} seconds is not from 0 to 100 years")
    return float(str(value))


def choice(kind: type[Choice], value: object) -> Choice:
    try:
        return kind(text(value).strip().lower())
    except ValueError:
        raise InvalidInput(f"{quoted(value)} is not one of {', '.join(kind)}") from None


def indices(value: object) -> str:
    """Task indices as the server takes them, from `1-100`, a number, a range or a list."""
    if isinstance(value, range) and value and value.step > 0:
        return f"{value[0]}-{value[-1]}" + (f":{value.step}" if value.step > 1 else "")
    listed = ",".join(several(text, value))
    if not listed.strip():
        raise InvalidInput("the range of tasks is empty: write one like 1-100 or 1,3,5-9")
    return listed


def several(read: Callable[[object], T], value: object) -> tuple[T, ...]:
    """One value stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(map(read, value))
    return (read(value),)


def pairs(read: Callable[[object], T], value: object, example: str) -> dict[str, T]:
    """From a mapping, or from items like `gpu=1`."""
    if isinstance(value, Mapping):
        return {text(name): read(item) for name, item in value.items()}
    items = [item.partition("=") for item in several(text, value)]
    if not all(name and equals for name, equals, _ in items):
        # The item is not shown, since it may be a secret that lost its name.
        raise InvalidInput(f"expected NAME=VALUE, like {example}")
    return {name: read(item) for name, _, item in items}


def _is_number(value: object) -> bool:
    return isinstance(value, Integral | Real) and not isinstance(value, bool)


def _kind(value: object) -> str:
    words = {bool: "true or false", dict: "a table", list: "a list", str: "text", int: "a number"}
    return words.get(type(value), type(value).__name__)
