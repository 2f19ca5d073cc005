"""Finds the separator and the header of a sheet whose columns could have any names."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from slacktide._text import quoted
from slacktide.errors import InvalidInput

SEPARATORS = "\t,;|"
# The layout is judged by so many rows from the top.
_HEAD_ROWS = 100
_NAME_LIKE = re.compile(r"#?\s*[^\W\d][\w ()#%-]*")
_WORD = re.compile(r"#?[\w.-]+")


@dataclass(frozen=True, slots=True)
class Row:
    """A row with something in it."""

    line: int
    # Without the empty ones at its end, which `width` counts.
    cells: Sequence[str]
    width: int
    after_gap: bool

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def could_be_names(self) -> bool:
        return all(_NAME_LIKE.fullmatch(cell) for cell in self.cells if cell)


def rows_of(text: str, separator: str) -> Iterator[Row]:
    """Spaces around a value are dropped, unless they are inside its quotes."""
    typed: list[str] = []

    def lines() -> Iterator[str]:
        for line in io.StringIO(text):
            typed.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    line, after_gap = 1, False
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw] if any(raw) else []
            if any(cells):
                if cells != raw and '"' in (source := "".join(typed)):
                    cells = [cell if _is_quoted(cell, source) else cell.strip() for cell in raw]
                while not cells[-1]:
                    cells.pop()
                yield Row(line, cells, len(raw), after_gap)
            line, after_gap = reader.line_num + 1, not any(cells)
            typed.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise InvalidInput(f"line {line} has a huge cell, or a quote left open") from None
        raise InvalidInput(
            f"line {line} has a quote that is not closed where its cell ends: "
            'put quotes round the whole value, and write "" for each one inside'
        ) from None


def _is_quoted(cell: str, source: str) -> bool:
    return cell != cell.strip() and '"' + cell.replace('"', '""') + '"' in source


def head_of(text: str, separator: str) -> list[Row]:
    """It ends early at a fault, which is reported when the whole sheet is read."""
    head: list[Row] = []
    with suppress(InvalidInput):
        head.extend(itertools.islice(rows_of(text, separator), _HEAD_ROWS))
    return head


def find_separator(text: str) -> str:
    """The one that splits the most rows on end, and splits them most evenly."""
    scores = {each: _score(head_of(text, each)) for each in SEPARATORS if each in text}
    best = max(scores.values(), default=(0, 0, 0))
    if not best[0]:
        return ","
    first, *others = (each for each, score in scores.items() if score == best)
    if others and first != "\t":
        raise InvalidInput(
            f"the cells could be separated by {first!r} or by {others[0]!r}: "
            f"say which in a first line, such as sep={others[0]}"
        )
    return first


def _score(head: Sequence[Row]) -> tuple[int, int, int]:
    groups = itertools.groupby((row.width for row in head), lambda width: width > 1)
    widths = max((list(group) for split, group in groups if split), key=len, default=[0])
    usual = max(widths, key=widths.count)
    return (len(widths), widths.count(usual), usual) if usual else (0, 0, 0)


def find_header(head: Sequence[Row], separator: str) -> Row:
    """What is above it is a title."""
    start = next((place for place, row in enumerate(head) if row.filled > 1), None)
    if start is None:
        start = next((p for p, row in enumerate(head) if not is_comment(row)), 0)
    else:
        start = _past_wide_title(head, start)
        if start and not head[start].after_gap and not is_comment(head[start - 1]):
            _check_not_one_column(head, start, separator)
    if below := head[start + 1 :]:
        _check_not_title(head[start], below[0])
        _check_not_data(head[start], below[0])
    return head[start]


def is_comment(row: Row) -> bool:
    return row.cells[0].startswith(("# ", "##")) or list(row.cells) == ["#"]


def _past_wide_title(head: Sequence[Row], start: int) -> int:
    """A title of several cells is set apart, and is narrower than the table below it."""
    widest = 0
    for place in range(start + 1, len(head) - 1):
        above, row, below = head[place - 1], head[place], head[place + 1 :]
        widest = max(widest, 0 if is_comment(above) else len(above.cells))
        if is_comment(above) and len(above.cells) == len(row.cells):
            break
        apart = (row.after_gap and not below[0].after_gap) or above.filled == 1 or is_comment(above)
        wider = sum(len(each.cells) > widest for each in below) * 2 >= len(below)
        named = row.could_be_names and not is_comment(row)
        if apart and wider and named and row.filled > max(widest, 1):
            return place
    return start


def _check_not_one_column(head: Sequence[Row], start: int, separator: str) -> None:
    above, header, below = head[start - 1], head[start], head[start + 1 :]
    split = sum(row.filled > 1 for row in below)
    could_be_header = header.filled == 2 and _WORD.fullmatch(above.cells[-1])
    if could_be_header or split * 2 <= len(below):
        raise InvalidInput(
            f"line {head[0].line} has one cell and line {header.line} has {header.filled}: if the "
            "first is a title, remove it; if it is the header, name each column, or put quotes "
            f"round values that hold {separator!r}"
        )


def _check_not_title(header: Row, below: Row) -> None:
    words = max(len(cell.split()) for cell in header.cells)
    wordy = words > 1 if below.after_gap else words > 2 and all(map(str.isalpha, below.cells))
    if (wordy or is_comment(header)) and below.could_be_names and below.filled == header.filled:
        raise InvalidInput(
            f"line {header.line} could be the header, or a title above a header in line "
            f"{below.line}: remove the title, or give each column a name of one word"
        )


def _check_not_data(header: Row, below: Row) -> None:
    """Without this, a sheet that has no header would lose its first sample."""
    for name, value in zip(header.cells, below.cells, strict=False):
        shape = re.sub("[0-9]+", "0", name)
        numbered = "0" in shape and name != value and shape == re.sub("[0-9]+", "0", value)
        if numbered or name.startswith(("/", "./")) or "://" in name:
            raise InvalidInput(
                f"line {header.line} should name the columns, but {quoted(name)} looks like a "
                "value: add a header, or rename that column"
            )
