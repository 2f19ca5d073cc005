"""This module reads the rows of a trace's table by the names of their columns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slacktide._formats.located import located
from slacktide._formats.table import Table
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, parse_duration, parse_size
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_seconds, number

# A spreadsheet runs a cell that starts so, unless it has an apostrophe in front.
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


@dataclass(slots=True)
class TraceRow:
    """This is a row of a trace, whose cells are read as times, cores and sizes."""

    line: int
    cells: dict[str, str]
    separator: str

    def text(self, column: str) -> str:
        cell = self.cells.get(column, "").strip()
        return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell

    def required(self, column: str) -> str:
        if not (cell := self.text(column)):
            raise InvalidInput(f"{column} has no value")
        return cell

    def number(self, column: str) -> float:
        cell = self.text(column)
        european = self.separator == ";" or (self.separator != "," and "," in cell)
        return number(cell, column, decimal_comma_possible=european)

    def seconds(self, column: str) -> float:
        cell = self.text(column)
        has_unit = cell[:1].isdigit() and (cell[-1].isalpha() or ":" in cell)
        return parse_duration(cell) if has_unit else check_seconds(self.number(column), column)

    def millicores(self) -> int:
        cores = self.number("cores")
        if not 0 <= cores * 1000 <= MAX_MILLICORES:
            raise InvalidInput(f"cores must be from 0 to {MAX_MILLICORES // 1000:,}, not {cores:g}")
        return round(cores * 1000)

    def memory_bytes(self) -> int | None:
        if not (cell := self.text("memory")):
            return None
        if cell[-1].isalpha():
            return parse_size(cell)
        if not 0 <= (size := self.number("memory")) <= MAX_BYTES:
            raise InvalidInput(f"the memory must be bytes, or a size like 2G, not {cell[:40]!r}")
        return round(size)


def records(table: Table, source: object, required: Sequence[str]) -> Iterator[TraceRow]:
    names = table.header.names
    with located(source):
        if missing := next((name for name in required if name not in names), None):
            raise InvalidInput(
                f"it has no column {missing!r}: the header must name {', '.join(required)}"
            )
        if len(set(named := [name for name in names if name])) < len(named):
            twice = max(named, key=named.count)
            raise InvalidInput(f"it has two columns named {twice[:40]!r}: remove one")
        for row in table.rows:
            # A file that was joined on may spell the header otherwise.
            if row.cells[0].lower() != names[0] or row.names != names:
                yield TraceRow(row.line, dict(zip(names, row.cells, strict=False)), table.separator)
