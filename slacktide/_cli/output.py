"""Prints tables and JSON on standard output, and remarks on standard error.

All text that came from a user or a server passes through here, and leaves as plain text.
"""

import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import click

from slacktide._formats.text import printable
from slacktide._formats.units import format_size
from slacktide.spec import TaskState

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

STATE_COLOURS = {
    **dict.fromkeys(("succeeded", "ready"), "green"),
    **dict.fromkeys(("running", "assigned"), "cyan"),
    **dict.fromkeys(("suspended", "held", "draining", "drained", "silent"), "yellow"),
    **dict.fromkeys(("failed", "lost", "quarantined"), "red"),
}
# Longer tables are sized by their first rows, so that they need not fit in memory.
_ROWS_MEASURED = 2_000


class Column(NamedTuple, Generic[T]):
    title: str
    cell: Callable[[T], object]
    right: bool = False
    # Left out when no row has anything in it.
    optional: bool = False


def say(text: str = "") -> None:
    print(printable(text))


def remark(text: str) -> None:
    # Not click.echo, which would write past a progress bar's redirection, into the bar.
    print(printable(text), file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        remark(f"warning: {warning}")


def print_table(columns: Sequence[Column[T]], items: Iterable[T], *, indent: str = "") -> None:
    """A line for each item, never cut short. An empty cell is a dash, so fields can be counted."""
    from rich.cells import cell_len

    rest = iter(items)

    def next_cells() -> list[list[str]]:
        """By column, which is far quicker for a long table than a row at a time."""
        some = list(islice(rest, _ROWS_MEASURED))
        return [list(map(cell_text, map(column.cell, some))) for column in columns]

    cells = next_cells()
    more = len(cells[0]) == _ROWS_MEASURED
    widths = {
        place: max(map(cell_len, {column.title, *cells[place]}))
        for place, column in enumerate(columns)
        if more or not column.optional or set(cells[place]) - {"-"}
    }
    coloured = sys.stdout.isatty()

    def fitted(text: str, place: int) -> str:
        padding = " " * (widths[place] - cell_len(text))
        if coloured and columns[place].title == "STATE" and text in STATE_COLOURS:
            text = click.style(text, fg=STATE_COLOURS[text])
        return padding + text if columns[place].right else text + padding

    heading = indent + "  ".join(fitted(columns[place].title, place) for place in widths).rstrip()
    print(click.style(heading, bold=True) if coloured else heading)
    while cells[0]:
        shown = []
        for place in widths:
            by_text = {text: fitted(text, place) for text in set(cells[place])}
            shown.append(map(by_text.__getitem__, cells[place]))
        rows = map("  ".join, zip(*shown, strict=True))
        sys.stdout.writelines([f"{indent}{row.rstrip()}\n" for row in rows])
        cells = next_cells()


def print_json(document: object) -> None:
    """Iterators, at the top or as values of a top dict, are written as they are read."""
    pieces = _json_pieces(document)
    # Asked for first, so that a refusal leaves no half document behind.
    sys.stdout.writelines(list(islice(pieces, _ROWS_MEASURED)))
    sys.stdout.writelines(pieces)
    print()


def fields_of(result: Any) -> dict[str, object]:
    return {name: getattr(result, name) for name in result.__dataclass_fields__}


_encode = json.JSONEncoder(default=fields_of).encode


def tally(counts: Mapping[TaskState, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def compact_size(size: int) -> str:
    """With no space, so that it is one field of a table."""
    return format_size(size).replace(" ", "").removesuffix("iB")


def moment(at: float) -> str:
    """Local time, with the date unless it is today's."""
    return _moment(at // 1, time.time() // 1)


@functools.lru_cache(maxsize=1)
def _moment(second: float, now: float) -> str:
    """Neighbours in a long listing often have the same."""
    then = time.localtime(second)
    is_today = then[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%dT%H:%M", then)


def cell_text(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))


def _json_pieces(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for place, (key, item) in enumerate(value.items()):
            yield f"{', ' if place else ''}{json.dumps(key)}: "
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator | list):
        yield "["
        for place, item in enumerate(value):
            yield (",\n " if place else "") + _encode(item)
        yield "]"
    else:
        yield _encode(value)
