"""Reads sample sheets, as spreadsheets save them or as Python programs hold them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from slacktide._formats.located import located
from slacktide._formats.stage_rules import MAX_COLUMN_NAME, MAX_ROWS, check_sheet, check_sheet_size
from slacktide._formats.table import find_table, read_content
from slacktide._formats.table_layout import SEPARATORS
from slacktide._formats.table_rows import Content, Row
from slacktide._formats.text import printable, quoted
from slacktide._submit import values
from slacktide.errors import InvalidInput
from slacktide.spec import Sheet

MAX_SHEET_BYTES = 8 * 2**20


def read_sheet(value: object) -> Sheet:
    """From a path, or from a mapping for each row."""
    if isinstance(value, Sheet):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return _from_mappings(list(islice(value, MAX_ROWS + 1)))
    path = os.path.expanduser(values.text(value))
    with located(printable(path[:200])):
        return parse_sheet(read_content(path, MAX_SHEET_BYTES))


def parse_sheet(content: Content) -> Sheet:
    header, body, _ = find_table(content)
    check_sheet_size(0, len(header.cells))
    named = [place for place, name in enumerate(header.cells) if name]
    columns = _column_names([header.cells[place] for place in named])
    rows: list[tuple[str, ...]] = []
    for row in body:
        _check_row(row, header)
        rows.append(tuple(row.cells[place] if place < len(row.cells) else "" for place in named))
        check_sheet_size(len(rows), len(columns))
    if not rows:
        raise InvalidInput(f"there is no row below the header in line {header.line}")
    _check_no_units(rows)
    return _checked(columns, rows)


def _check_row(row: Row, header: Row) -> None:
    # Data frames are saved with their index first, in a column that has no name.
    for place, cell in enumerate(row.cells[1:], 1):
        if cell and not (place < len(header.cells) and header.cells[place]):
            raise InvalidInput(f"line {row.line} has a value in column {place + 1}: name it")
    # Such as a footer, or a row that was typed with another separator.
    is_apart = row.filled == 1 < header.filled and (row.after_gap or row.width == 1)
    if is_apart and any(mark in row.first for mark in (" ", *SEPARATORS)):
        raise InvalidInput(
            f"line {row.line} could be a note or a row, {quoted(row.first)}: "
            "remove it, or write it as the other rows are"
        )


def _check_no_units(rows: Sequence[Sequence[str]]) -> None:
    if len(rows) > 2 and not rows[0][0] and all(row[0] for row in rows[1:]):
        raise InvalidInput(
            "only the first row has nothing in its first column: fill that in, "
            "or remove the row if it holds units or more of the header"
        )


def _from_mappings(given: Sequence[object]) -> Sheet:
    mappings = [row for row in given if isinstance(row, Mapping)]
    if not given or len(mappings) < len(given):
        raise InvalidInput("expected the path of one sheet, or a list with a dict for each row")
    names = list(dict.fromkeys(name for row in mappings for name in row))
    check_sheet_size(len(mappings), len(names))
    rows = [
        tuple("" if row.get(name) is None else values.text(row[name]) for name in names)
        for row in mappings
    ]
    return _checked(_column_names([values.text(name) for name in names]), rows)


def _column_names(typed: Sequence[str]) -> tuple[str, ...]:
    """As a shell can spell them: `Read 1 (bp)` is READ_1_BP, and `Größe` is GROSSE."""
    names: dict[str, str] = {}
    for cell in typed:
        letters = unicodedata.normalize("NFKD", cell).upper()
        plain = "".join(char for char in letters if not unicodedata.combining(char))
        name = "_".join(re.findall("[A-Z0-9_]+", plain))
        if not 0 < len(name) <= MAX_COLUMN_NAME:
            raise InvalidInput(
                f"the column {quoted(cell)} cannot name a variable: "
                f"rename it with 1 to {MAX_COLUMN_NAME} of A-Z, 0-9 and _"
            )
        if name in names:
            raise InvalidInput(
                f"the columns {quoted(names[name])} and {quoted(cell)} would both be "
                f"SLACKTIDE_ROW_{name}: rename one"
            )
        names[name] = cell
    return tuple(names)


def _checked(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Sheet:
    check_sheet(sheet := Sheet(columns=columns, rows=tuple(rows)))
    return sheet
