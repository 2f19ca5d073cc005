"""CSV as people and spreadsheets save it: any usual separator, titles above, empty rows."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from simulator.readers.text import check_seconds, lines, number
from slacktide._units import MAX_BYTES, MAX_MILLICORES, parse_duration, parse_size
from slacktide.errors import InvalidInput

if TYPE_CHECKING:
    from _csv import Reader

HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t| "
# A spreadsheet runs a cell that starts so, unless it has an apostrophe in front.
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    separator: str
    names: Sequence[str]


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, str]
    separator: str

    def text(self, column: str) -> str:
        cell = self.cells.get(column, "")
        return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell

    def required(self, column: str) -> str:
        if not (cell := self.text(column)):
            raise InvalidInput(f"{column} has no value")
        return cell

    def number(self, column: str) -> float:
        return number(self.text(column), column, decimal_comma_possible=self.separator == ";")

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


def nearest_header(text: str, required: Sequence[str]) -> Header | None:
    """The first line to name the most of the columns, if any line names one."""
    best, most = None, 0
    for line, content in enumerate(itertools.islice(lines(text), HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            cells = next(_reader([content[:10_000].rstrip()], separator), [])
            names = [re.sub(r"^#\s*", "", cell.strip().lower()) for cell in cells]
            if (found := len(set(names).intersection(required))) > most:
                best, most = Header(line, separator, names), found
    return best


def rows(text: str, source: object, required: Sequence[str]) -> Iterator[Row]:
    header = _checked(nearest_header(text, required), source, required)
    reader = _reader(itertools.islice(lines(text), header.line, None), header.separator)
    width = len(header.names)
    try:
        for typed in reader:
            line, cells = header.line + reader.line_num, [cell.strip() for cell in typed]
            filled = sum(map(bool, cells))
            is_comment = filled == 1 and cells[0].startswith("#")
            if not filled or is_comment or [cell.lower() for cell in cells] == header.names:
                continue
            if any(cells[width:]):
                raise InvalidInput(
                    f"{source}, line {line}: there are more cells than the header's {width}: "
                    f"put quotes round a value that holds {header.separator!r}"
                )
            yield Row(line, dict(zip(header.names, cells, strict=False)), header.separator)
    except csv.Error as error:
        line = header.line + reader.line_num
        raise InvalidInput(f"{source}, line {line}: this is not CSV: {error}") from None


def _reader(content: Iterator[str] | list[str], separator: str) -> "Reader":
    return csv.reader(content, delimiter=separator, skipinitialspace=True)


def _checked(header: Header | None, source: object, required: Sequence[str]) -> Header:
    if header is None:
        raise InvalidInput(f"{source} has no header: it must begin with {','.join(required)}")
    for name in required:
        if name not in header.names:
            raise InvalidInput(
                f"{source} has no column {name!r}: the header must name {', '.join(required)}"
            )
    named = [name for name in header.names if name]
    if len(set(named)) < len(named):
        twice = max(named, key=named.count)
        raise InvalidInput(f"{source} has two columns named {twice[:40]!r}: remove one")
    return header
