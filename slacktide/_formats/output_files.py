"""Names the files that take a task's output in place of the node's log."""

import re

# A width pads a number with zeros, as in {task:4}. {{} is a plain brace.
_PLACEHOLDER = re.compile(r"\{(?:(stage|node|\{)|(job|task|attempt)(?::(\d\d?))?)\}")
_STREAM = re.compile(r"/dev/(null|stdout|stderr)|/(dev|proc/self)/fd/[12]")


def names_a_file(pattern: str) -> bool:
    """Output that goes nowhere, or to the task's own streams, is in no file."""
    return bool(pattern) and not _STREAM.fullmatch(pattern)


def output_path(pattern: str, *, job: int, stage: str, task: int, attempt: int, node: str) -> str:
    values = {"job": job, "stage": stage, "task": task, "attempt": attempt, "node": node, "{": "{"}
    return _PLACEHOLDER.sub(
        lambda found: str(values[found[1] or found[2]]).zfill(int(found[3] or 0)), pattern
    )


def placeholders(pattern: str) -> set[str]:
    return {found[1] or found[2] for found in _PLACEHOLDER.finditer(pattern)}


def earlier_suffix(attempt: int) -> str:
    """What is added to the name of an attempt's file when the next attempt needs that name."""
    return f".attempt-{attempt}"
