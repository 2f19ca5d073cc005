"""Reads an option's value, whether it comes from a flag, a job file or Python."""

import enum
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from itertools import islice
from numbers import Integral, Real
from typing import TypeVar

from slacktide._formats.stage_rules import MAX_EACH_INPUT, MAX_PATH, is_url
from slacktide._formats.text import is_utf8, quoted
from slacktide._formats.units import MAX_BYTES, MAX_SECONDS, parse_cores, parse_duration, parse_size
from slacktide.errors import InvalidInput

T = TypeVar("T")
Choice = TypeVar("Choice", bound=enum.StrEnum)

_SHELL = ("bash", "-o", "pipefail", "-c")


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
    listed = ",".join(texts(value))
    if not listed.strip():
        raise InvalidInput("the range of tasks is empty: write one like 1-100 or 1,3,5-9")
    return listed


def several(read: Callable[[object], T], value: object) -> tuple[T, ...]:
    """One value stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(map(read, value))
    return (read(value),)


def texts(value: object) -> tuple[str, ...]:
    return several(text, value)


def pairs(read: Callable[[object], T], example: str, value: object) -> dict[str, T]:
    """From a mapping, or from items like `gpu=1`."""
    if isinstance(value, Mapping):
        return {text(name): read(item) for name, item in value.items()}
    items = [item.partition("=") for item in texts(value)]
    if not all(name and equals for name, equals, _ in items):
        # The item is not shown, since it may be a secret that lost its name.
        raise InvalidInput(f"expected NAME=VALUE, like {example}")
    return {name: read(item) for name, _, item in items}


def shell_command(script: object) -> tuple[str, ...]:
    if not (typed := text(script)).strip():
        raise InvalidInput("the command is empty")
    return (*_SHELL, typed)


def program_name(command: Iterable[str]) -> str:
    """Other users see a job's name, so it never comes from an argument."""
    words = tuple(command)
    program = words[0] if words else ""
    if words[:-1] == _SHELL and (first := re.match(r"\s*([\w./+-]+)(?:\s|$)", words[-1])):
        program = first[1]
    name = os.path.basename(program)[:100]
    return name if name.isprintable() else ""


def absolute(value: object) -> str:
    if not (path := text(value)):
        raise InvalidInput("the path is empty")
    try:
        path = os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise InvalidInput("the current folder has been deleted: change to another") from None
    if not is_utf8(path):
        raise InvalidInput("the name of the current folder is not UTF-8: change to another")
    return path


def image(value: object) -> str:
    """A name in a registry, with or without Apptainer's `docker://`, or the path of a file."""
    name = text(value).strip()
    if name.startswith("docker://"):
        return name.removeprefix("docker://")
    is_path = name.lower().endswith((".sif", ".simg")) or name.startswith(("/", "./", "../", "~"))
    return absolute(name) if is_path and not is_url(name) else name


def source(value: object) -> str:
    return value if isinstance(value, str) and is_url(value) else absolute(value)


def _matches(value: object) -> list[str]:
    pattern = text(value)
    if len(pattern) > MAX_PATH or "\0" in pattern:
        raise InvalidInput(f"{quoted(pattern)} is too long for a path, or holds a NUL character")
    if is_url(pattern):
        found = _remote_matches(pattern) if "*" in pattern else [pattern]
    elif os.path.exists(pattern):
        found = [pattern]
    else:
        matches = glob.iglob(os.path.expanduser(pattern), recursive=True)
        found = list(islice(matches, MAX_EACH_INPUT + 1))
    if not found:
        raise InvalidInput(f"nothing matches {source(pattern)!r}")
    if len(found) > MAX_EACH_INPUT:
        raise InvalidInput(f"{pattern!r} matches more than the limit of {MAX_EACH_INPUT:,} files")
    if strange := next((path for path in found if not is_utf8(path)), None):
        raise InvalidInput(f"the name of {os.fsencode(strange)!r} is not UTF-8: rename it")
    return sorted(map(source, found))


def _remote_matches(pattern: str) -> list[str]:
    import fsspec

    try:
        storage, path = fsspec.url_to_fs(pattern)
        return [storage.unstrip_protocol(match) for match in storage.glob(path)]
    except Exception as error:  # Each kind of storage has errors of its own.
        raise InvalidInput(f"cannot list {pattern!r}: {error}") from None


def files_matching(value: object) -> tuple[str, ...]:
    if not (groups := several(_matches, value)):
        raise InvalidInput("the list is empty")
    return tuple(dict.fromkeys(path for group in groups for path in group))


def job_ids(value: object) -> tuple[int, ...]:
    listed = several(lambda job: str(getattr(job, "id", job)).split(","), value)
    return tuple(dict.fromkeys(whole_number(job) for jobs in listed for job in jobs))


def _is_number(value: object) -> bool:
    return isinstance(value, Integral | Real) and not isinstance(value, bool)


def _kind(value: object) -> str:
    words = {bool: "true or false", dict: "a table", list: "a list", str: "text", int: "a number"}
    return words.get(type(value), type(value).__name__)
