"""Names the files that take a task's output in place of the node's log."""

import re
from collections.abc import Mapping

# A width pads a number with zeros, as in {task:4}. {{} is a plain brace.
_PLACEHOLDER = re.compile(
    r"\{(?:(stage|node|\{)|(job|task|attempt)(?::(\d\d?))?|row\.([^{}/]{1,100}))\}"
)
_NOT_IN_A_NAME = re.compile(r"[/\x00-\x1f\x7f-\x9f]")
_STREAM = re.compile(r"/dev/(null|stdout|stderr)|/(dev|proc/self)/fd/[12]")


def names_a_file(pattern: str) -> bool:
    """Output that goes nowhere, or to the task's own streams, is in no file."""
    return bool(pattern) and not _STREAM.fullmatch(pattern)


def output_path(
    pattern: str,
    *,
    job: int,
    stage: str,
    task: int,
    attempt: int,
    node: str,
    variables: Mapping[str, str] = {},
) -> str:
    """`variables` are the task's own, which hold its row."""
    values = {"job": job, "stage": stage, "task": task, "attempt": attempt, "node": node, "{": "{"}

    def value_of(found: re.Match[str]) -> str:
        return found[0] if found[4] else str(values[found[1] or found[2]]).zfill(int(found[3] or 0))

    return _PLACEHOLDER.sub(value_of, with_row(pattern, variables) if variables else pattern)


def with_row(pattern: str, variables: Mapping[str, str]) -> str:
    """The pattern with only its columns filled in."""

    def value_of(found: re.Match[str]) -> str:
        cell = variables.get(f"SLACKTIDE_ROW_{found[4].upper()}") if found[4] else None
        return found[0] if cell is None else _as_a_name(cell).replace("{", "{{}")

    return _PLACEHOLDER.sub(value_of, pattern)


def _as_a_name(cell: str) -> str:
    """Whatever stands beside it, it can neither add a folder to a path nor leave one."""
    return _NOT_IN_A_NAME.sub("_", cell) if cell.strip(".") else "_" * max(len(cell), 1)


def placeholders(pattern: str) -> set[str]:
    return {found[1] or found[2] or "row" for found in _PLACEHOLDER.finditer(pattern)}


def columns_in(pattern: str) -> list[str]:
    return [found[4].upper() for found in _PLACEHOLDER.finditer(pattern) if found[4]]


def earlier_suffix(attempt: int) -> str:
    """What is added to the name of an attempt's file when the next attempt needs that name."""
    return f".attempt-{attempt}"
