"""Reads a sample sheet or a trace as people save it: as text with any separator, or a workbook."""

import gzip
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from slacktide._formats import table_layout as layout
from slacktide._formats.table_rows import Content, Row, rows_of
from slacktide._formats.text import quoted
from slacktide._formats.units import format_size
from slacktide.errors import InvalidInput

_FENCE = re.compile(r"```\w*$", re.MULTILINE)
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_DECLARED = re.compile(r'"?sep=([^\n"])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


class Table(NamedTuple):
    """A table is a header and the rows below it. A column with no name has an empty cell there."""

    header: Row
    rows: Iterator[Row]
    # Empty for a workbook.
    separator: str


def read_content(path: str, limit: int) -> Content:
    """A file whose name ends in .gz is unpacked first."""
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            content = file.read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InvalidInput("it is damaged, or is not gzip as its name says") from None
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read it: {getattr(error, 'strerror', error)}") from None
    if len(content) > limit:
        raise InvalidInput(f"it is above the limit of {format_size(limit)}: split it")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InvalidInput("this workbook is .xls, or has a password: save it as plain .xlsx")
    if content.startswith(b"PK\x03\x04"):
        from slacktide._formats.workbook import read_workbook

        return read_workbook(content)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8 text: save it as CSV UTF-8") from None
    if "\0" in text:
        raise InvalidInput("it holds a NUL character: save it as CSV UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_table(content: Content, known: Collection[str] = ()) -> Table:
    """The header is the row that names most of the known columns, or else is told by its look."""
    separator = ""
    if isinstance(content, str):
        if fence := _FENCE.match(content):
            content = content[fence.end() :].rstrip().removesuffix("```")
        if declared := _DECLARED.match(content):
            separator, content = declared[1], content[declared.end() :]
        separator = separator or layout.find_separator(content, known)
    head = layout.head_of(content, separator) or list(rows_of(content, separator))
    if all(row.is_comment for row in head):
        raise InvalidInput("it is empty: write a header, and rows below it")
    if not known and layout.has_sections(head):
        table = iter(layout.sample_section(rows_of(content, separator)))
    else:
        table = rows_of(content, separator, layout.find_header(head, separator, known).line)
    header = next(table)
    if header.fault:
        raise InvalidInput(header.fault)
    below = list(itertools.islice(table, layout.HEAD_ROWS))
    # Nothing marks an empty cell between spaces, or tells a short row from one with no name.
    whole_rows = separator == " "
    if layout.has_row_names(header, below, separator):
        header.cells, header.width, whole_rows = ["", *header.cells], header.width + 1, True
    body = _body(itertools.chain(below, table), header, separator, whole_rows)
    return Table(header, body, separator)


def _body(rows: Iterable[Row], header: Row, separator: str, whole_rows: bool) -> Iterator[Row]:
    count, last, start = 0, header, header.cells.index(header.first)
    for row in rows:
        if row.cells[0].startswith("\ufeff"):
            # Files that were joined with `cat` each bring their mark.
            row.cells[0] = row.cells[0][1:].strip('"')
        if row.cells == header.cells or not (first := row.first):
            continue
        # The first named column may come after one of row names.
        is_marked = first[0] == "#" or (start and "".join(row.cells[start : start + 1])[:1] == "#")
        if is_marked and _is_left_out(row, header, start):
            continue
        if row.fault:
            raise InvalidInput(row.fault)
        width = row.width if separator and header.width == 1 else len(row.cells)
        if width > header.width or (whole_rows and row.width < len(header.cells)):
            quoting = f", or put quotes round one that holds {separator!r}" if separator else ""
            raise InvalidInput(
                f"line {row.line} has {width:,} cells, but the header in line {header.line} has "
                f"{len(header.cells):,}: if the first column holds row names, name it; if a value "
                f"is left over, name its column{quoting}; if the header is a title, remove it"
            )
        count, last = count + 1, row
        yield row
    if count > 2 and header.filled > 1 and _TOTAL.fullmatch(last.first):
        raise InvalidInput(
            f"line {last.line}, {quoted(last.first)}, looks like a sum: remove it, or move it up"
        )


def _is_left_out(row: Row, header: Row, start: int) -> bool:
    """Whether a row that starts with # is a comment. The header's first name is at `start`."""
    if row.filled == 1 < header.filled and (row.width == 1 or " " in row.first):
        return True
    if row.is_comment and (row.filled == 1 or any(row.cells[: start + 1])):
        return True
    cell = next(cell for cell in row.cells if cell.startswith("#"))
    # Quotes say nothing where a program put them round every cell.
    can_quote = row.typed and cell == row.cells[0] and not (header.is_quoted or cell[1:2] in " #")
    if can_quote and row.is_quoted:
        return False
    keep = "put quotes round it" if can_quote else "put a filled, named column first"
    leave = "write `# ` at its very start" if row.typed else "write `# ` in its first cell"
    raise InvalidInput(
        f"line {row.line} could be a comment or a row, {quoted(cell)}: "
        f"{leave} to leave it out, or {keep} to keep it"
    )
