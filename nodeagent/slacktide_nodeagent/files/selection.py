"""This module finds what a task's patterns match, and what of that may be collected."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from slacktide._formats.bundles import check_amount, check_path
from slacktide._formats.text import quoted
from slacktide._formats.units import counted
from slacktide.errors import InvalidInput

_DESCEND = "**"
# The most that one file takes in a list.
_LISTED_BYTES = 1_100

# For each pattern that may yet match, its number and the parts of it that are left.
_Progress = set[tuple[int, tuple[str, ...]]]


@dataclass
class FileSelection:
    # Each path, and the one to read it from. They differ for a link.
    sources: dict[str, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    note: str = ""


def select(patterns: Sequence[str], most: int | None = None) -> FileSelection:
    """Raises InvalidInput past a limit, or if they weigh more than `most`."""
    selection, matched, size, left_out = FileSelection(), set(), 0, 0
    for path, by in _matches(patterns):
        source, file_size, objection = _examine(path)
        if objection:
            left_out += 1
            selection.note = selection.note or f"left out {quoted(path)}, {objection}"
            continue
        matched |= by
        if path != "/":
            check_path(path)
            selection.sources[path], size = source, size + file_size
            check_amount(len(selection.sources), 0)
            check_weight(len(selection.sources), size, most)
    check_amount(len(selection.sources), size)
    if left_out > 1:
        selection.note += f", and {counted(left_out - 1, 'other')}"
    selection.unmatched = [each for number, each in enumerate(patterns) if number not in matched]
    return selection


def check_weight(count: int, size: int, most: int | None) -> None:
    if most and size + count * _LISTED_BYTES > most:
        raise InvalidInput("the files are too many or too large to travel with others")


def is_foreign_link(found: os.stat_result) -> bool:
    return found.st_nlink > 1 and found.st_uid != os.geteuid()


def _examine(path: str) -> tuple[str, int, str]:
    """Where its contents are and their size, or else why it cannot be collected."""
    if path.endswith("/"):
        return path, 0, ""
    if os.path.islink(path):
        path = os.path.relpath(os.path.realpath(path))
        if path.split("/")[0] == ".." or not os.path.isfile(path):
            return "", 0, "a link that does not lead to a file in the task's folder"
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode):
        return "", 0, "which is not a regular file"
    if is_foreign_link(found):
        return "", 0, "a hard link to another user's file"
    return path, found.st_size, ""


def _matches(patterns: Sequence[str]) -> Iterator[tuple[str, set[int]]]:
    """One walk serves all the patterns, and it enters no link, as `glob` would."""
    parts = (tuple(p for p in pattern.split("/") if p not in ("", ".")) for pattern in patterns)
    waiting = [("", _with_skips(set(enumerate(parts))))]
    while waiting:
        folder, progress = waiting.pop()
        empty = True
        with os.scandir(folder or ".") as listing:
            for item in listing:
                empty, inner = False, _step(progress, item.name)
                if inner and item.is_dir(follow_symlinks=False):
                    waiting.append((f"{folder}{item.name}/", inner))
                elif by := _finished(inner):
                    yield folder + item.name, by
        if empty and (by := _finished(progress)):
            yield folder or "/", by


def _step(progress: _Progress, name: str) -> _Progress:
    """A pattern that has matched a folder goes on matching all that is in it."""
    after: _Progress = set()
    for number, parts in progress:
        hidden = name.startswith(".") and parts and not parts[0].startswith(".")
        if hidden:
            continue
        if not parts or parts[0] == _DESCEND:
            after.add((number, parts))
        elif name == parts[0] or fnmatchcase(name, parts[0]):
            after.add((number, parts[1:]))
    return _with_skips(after)


def _with_skips(progress: _Progress) -> _Progress:
    for number, parts in list(progress):
        while parts and parts[0] == _DESCEND:
            progress.add((number, parts := parts[1:]))
    return progress


def _finished(progress: _Progress) -> set[int]:
    return {number for number, parts in progress if not parts}
