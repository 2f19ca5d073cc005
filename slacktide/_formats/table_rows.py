"""Splits text into lines, and lines into the cells of a table."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from slacktide.errors import InvalidInput

MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 2**17
_COMMENT = re.compile(r"#(?:[\s#]|$)")


@dataclass(slots=True)
class Row:
    """A row is a line of a table, or several in quotes, that has something in it."""

    line: int
    # Without the empty ones at its end, which `width` counts.
    cells: list[str]
    width: int
    after_gap: bool
    # Its first line as it was typed, without the separators in front. A workbook has none.
    typed: str = ""
    # Why it cannot be read, which matters only if it is part of the table.
    fault: str = ""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def first(self) -> str:
        """Its first filled cell, since a table may start in any column."""
        return self.cells[0] or next(filter(None, self.cells), "")

    @property
    def is_quoted(self) -> bool:
        return self.typed.startswith('"')

    @property
    def is_comment(self) -> bool:
        # A spreadsheet puts quotes round a comment that holds a comma.
        return bool(_COMMENT.match(self.first)) and (not self.is_quoted or self.filled == 1)

    @property
    def names(self) -> list[str]:
        """Its cells, as the names of columns."""
        return [cell.lstrip("# ").lower() for cell in self.cells]


# A file's text, or the rows of a workbook.
Content = str | list[Row]


def lines(text: str) -> Iterator[str]:
    """With their endings. Too many are refused before any is read."""
    if text.count("\n") > MAX_LINES:
        raise InvalidInput(f"it has more than the limit of {MAX_LINES:,} lines")
    for number, line in enumerate(re.finditer(r".*+\n|.+", text), 1):
        if line.end() - line.start() > MAX_LINE_LENGTH:
            raise InvalidInput(f"line {number} is over the limit of {MAX_LINE_LENGTH:,} characters")
        yield line[0]


def rows_of(text: Content, separator: str, line: int = 1, *, strict: bool = True) -> Iterator[Row]:
    """From that line on. Spaces around a value are dropped, unless they are inside its quotes."""
    if not isinstance(text, str):
        yield from (row for row in text if row.line >= line)
        return
    typed: list[str] = []
    mark, blank = re.escape(separator), separator + " \t"
    # The csv module refuses spaces after a closing quote.
    padded = re.compile(rf'((?:^|{mark}) *+"(?:[^"]|"")*+"?)(?: +(?={mark}|$))?')

    def source(rest: Iterator[str]) -> Iterator[str]:
        for each in rest:
            if not typed and '"' in each:
                if _COMMENT.match(each.lstrip(blank)):
                    # A quote in it must not swallow the rows below.
                    each = each.replace('"', "")
                elif '" ' in each:
                    each = padded.sub(r"\1", each)
            typed.append(each)
            yield each

    rest = itertools.islice(lines(text), line - 1, None)
    reader = csv.reader(source(rest), delimiter=separator, skipinitialspace=True, strict=strict)
    after_gap = False
    try:
        for raw in reader:
            if filled := any(cells := list(map(str.strip, raw))):
                if cells != raw and '"' in (whole := "".join(typed)):
                    cells = [cell if _was_quoted(cell, whole) else cell.strip() for cell in raw]
                while not cells[-1]:
                    cells.pop()
                yield Row(line, cells, len(raw), after_gap, typed[0].lstrip(blank))
            line, after_gap = line + len(typed), not filled
            typed.clear()
    except csv.Error:
        raise InvalidInput(
            f"line {line} has a quote that is not closed where its cell ends: "
            'put quotes round the whole value, and write "" for each one inside'
        ) from None


def _was_quoted(cell: str, source: str) -> bool:
    return cell != cell.strip() and '"' + cell.replace('"', '""') + '"' in source
