"""Lays out the listings of squeue and sinfo, as --format and --Format say."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

from slacktide._formats.text import printable, quoted
from slacktide._slurm.options import Given, listed
from slacktide.errors import InvalidInput

T = TypeVar("T")


class Field(NamedTuple, Generic[T]):
    """A field is something that a listing can show about each of its items."""

    # For --format. It may be empty.
    letter: str
    # For --Format, with spaces between.
    names: str
    title: str
    cell: Callable[[T], object]
    # A duration that was cut short would read as another.
    whole: bool = False


@dataclass(frozen=True, slots=True)
class FormatColumn(Generic[T]):
    field: Field[T]
    # 0 is as wide as each cell, and None as the widest.
    width: int | None
    right: bool
    suffix: str


@dataclass(frozen=True, slots=True)
class Layout(Generic[T]):
    prefix: str
    columns: Sequence[FormatColumn[T]]

    def show(self, items: Sequence[T], given: Given) -> None:
        """A column at a time, which is far quicker for a long listing than a cell at a time."""
        titled = "noheader" not in given
        columns: list[Iterable[str]] = [repeat(self.prefix, len(items) + titled)]
        for column in self.columns:
            cells, title, width = _cells(column.field, items), column.field.title, column.width
            shown = {cell: printable(cell) for cell in set(cells)}
            if width is None:
                width = max(map(len, [title, *shown.values()]))
            fitted = {cell: _fitted(text, width, column) for cell, text in shown.items()}
            heading = [_fitted(title[: width or None], width, column)] * titled
            columns.append(heading + list(map(fitted.__getitem__, cells)))
        if titled and "long" in given:
            print(time.ctime())
        sys.stdout.writelines(map("".join, zip(*columns, repeat("\n"), strict=False)))


def _cells(field: Field[T], items: Iterable[T]) -> list[str]:
    return list(map(str, map(field.cell, items)))


def _fitted(cell: str, width: int, column: FormatColumn[T]) -> str:
    if width and not column.field.whole:
        cell = cell[:width]
    return (cell.rjust(width) if column.right else cell.ljust(width)) + column.suffix


def read_layout(given: Given, default: str, fields: Sequence[Field[T]]) -> Layout[T]:
    if given.keys() >= {"format", "Format"}:
        raise InvalidInput("give --format or --Format, not both")
    if given.get("Format"):
        return Layout("", [_named(item, fields) for item in given["Format"].split(",") if item])
    prefix, *items = (given.get("format") or default).split("%")
    return Layout(prefix, [_lettered(item, fields) for item in items])


def _lettered(item: str, fields: Sequence[Field[T]]) -> FormatColumn[T]:
    """Such as `.10j|`. Slurm takes a minus sign for no more than the default."""
    match = re.fullmatch(r"-?(\.?)(#|[0-9]{0,4})([A-Za-z])(.*)", item, re.DOTALL)
    field = next((field for field in fields if match and field.letter == match[3]), None)
    if not match or not field:
        letters = "".join(sorted(field.letter for field in fields))
        raise InvalidInput(f"the format has no field {quoted('%' + item)}: use one of {letters}")
    return FormatColumn(
        field, None if match[2] == "#" else int(match[2] or 0), bool(match[1]), match[4]
    )


def _named(item: str, fields: Sequence[Field[T]]) -> FormatColumn[T]:
    """Such as `name:.10|`."""
    match = re.fullmatch(r"([\w-]+)(?::(\.?)([0-9]{0,4})(.*))?", item.lstrip(), re.DOTALL)
    field = next((f for f in fields if match and match[1].lower() in f.names.split()), None)
    if not match or not field:
        known = ", ".join(sorted(field.names.split()[0] for field in fields))
        raise InvalidInput(f"the format has no field {quoted(item)}: use {known}")
    width = 20 if match[3] is None else int(match[3] or 0)
    return FormatColumn(field, width, bool(match[2]), match[4] or "")


def sort(items: list[T], keys: str, fields: Sequence[Field[T]]) -> None:
    """By letters such as `P,-t`."""
    for key in reversed(listed(keys)):
        cells = _cells(_lettered(key.lstrip("+-#"), fields).field, items)
        ranks = {cell: rank for rank, cell in enumerate(sorted(set(cells), key=natural))}
        keyed = list(map(ranks.__getitem__, cells))
        order = sorted(range(len(items)), key=keyed.__getitem__, reverse=key.startswith("-"))
        items[:] = map(items.__getitem__, order)


def natural(text: str) -> tuple[int, list[tuple[int, str]]]:
    """Puts n9 before n10, and 59:00 before 1:00:00."""
    parts = re.split(r"([0-9]+)", text)
    clock = len(parts) if re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]{2})+", text) else 0
    return clock, [(len(part) * (place % 2), part) for place, part in enumerate(parts)]
