"""Lays out the listings of squeue and sinfo, as --format and --Format say."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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

    def show(self, items: Iterable[T], given: Given) -> None:
        rows = [[printable(str(c.field.cell(item))) for c in self.columns] for item in items]
        titles = [column.field.title for column in self.columns]
        widths = [
            max(len(row[place]) for row in (titles, *rows)) if c.width is None else c.width
            for place, c in enumerate(self.columns)
        ]
        if "noheader" not in given:
            rows.insert(0, [t[: width or None] for t, width in zip(titles, widths, strict=True)])
            if "long" in given:
                print(time.ctime())
        for row in rows:
            print(self.prefix + "".join(map(_fitted, row, widths, self.columns)))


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
        cell = _lettered(key.lstrip("+-#"), fields).field.cell
        items.sort(key=lambda item: natural(str(cell(item))), reverse=key.startswith("-"))


def natural(text: str) -> tuple[int, list[tuple[int, str]]]:
    """Puts n9 before n10, and 59:00 before 1:00:00."""
    parts = re.split(r"([0-9]+)", text)
    clock = len(parts) if re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]{2})+", text) else 0
    return clock, [(len(part) * (place % 2), part) for place, part in enumerate(parts)]
