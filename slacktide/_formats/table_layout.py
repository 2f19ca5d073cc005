"""Finds a table's separator and its header, among titles, comments and other sections."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from slacktide._formats.table_rows import Content, Row, rows_of
from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput

SEPARATORS = "\t,;|"
# The layout is judged by so many rows from the top.
HEAD_ROWS = 100
_NAME_LIKE = re.compile(r"#?\s*[^\W\d][\w ()#%-]*")
_WORD = re.compile(r"#?[\w.-]+")
_SECTION = re.compile(r"\[[\w -]+\]")


def head_of(content: Content, separator: str) -> list[Row]:
    """The rows by which the layout is judged. Their faults are reported when the table is read."""
    head: list[Row] = []
    counted = itertools.count()
    with suppress(InvalidInput):
        for row in rows_of(content, separator, strict=False):
            head.append(row)
            if not row.is_comment and next(counted) == HEAD_ROWS:
                break
    return head


def _count_known(row: Row, known: Collection[str]) -> int:
    return len(set(row.names).intersection(known))


def find_separator(text: str, known: Collection[str]) -> str:
    """The one that shows the known columns, or splits the most rows on end and most evenly."""
    # Spaces separate only names that are known, or that are in quotes as R writes them.
    spaces = " " if known or re.match(r'"[^"\n]*" "', text) else ""
    heads = {each: head_of(text, each) for each in SEPARATORS + spaces if each in text}
    if known:
        found = {each: [_count_known(row, known) for row in heads[each]] for each in heads}
        return max(found, key=lambda each: max(found[each], default=0), default=",")
    scores = {each: _score(head) for each, head in heads.items()}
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
    groups = itertools.groupby((r.width for r in head if not r.is_comment), lambda n: n > 1)
    widths = max((list(group) for split, group in groups if split), key=len, default=[0])
    usual = max(widths, key=widths.count)
    return (len(widths), widths.count(usual), usual) if usual else (0, 0, 0)


def has_sections(head: Sequence[Row]) -> bool:
    headings = [row.first.lower() for row in head if _is_heading(row)]
    return any(name == "[header]" or name.endswith("data]") for name in headings) or (
        len(headings) > 1 and _is_heading(head[0])
    )


def _is_heading(row: Row) -> bool:
    return row.filled == 1 and bool(_SECTION.fullmatch(row.first))


def sample_section(rows: Iterable[Row]) -> list[Row]:
    """In Illumina's sheets it is [Data] or [APP_Data], and [Cloud_Data] only repeats it."""
    sections: list[tuple[str, list[Row]]] = []
    for row in rows:
        if _is_heading(row):
            sections.append((row.first, []))
        elif sections and not row.is_comment:
            sections[-1][1].append(row)
    data = [(name, rows) for name, rows in sections if re.search(r"(?i)[\[_]data]", name)]
    data = [(name, rows) for name, rows in data if name.lower() != "[cloud_data]"] or data
    meant = [(name, rows) for name, rows in data if len(rows) > 1] or data or sections
    if len(meant) > 1:
        names = ", ".join(quoted(name) for name, _ in meant[:10])
        raise InvalidInput(f"the samples could be in any of the sections {names}: keep only one")
    if not meant[0][1] or meant[0][0].lower() == "[header]":
        raise InvalidInput(f"it has no samples in a section [Data], only {quoted(meant[0][0])}")
    return meant[0][1]


def has_row_names(header: Row, below: Sequence[Row], separator: str) -> bool:
    """R gives their column no cell in the header. Mere long rows must not pass for that."""
    rows = [row for row in below if not row.is_comment]
    if {row.width for row in rows} != {header.width + 1} or not separator:
        return False
    names = [row.cells[0] for row in rows]
    if len(set(names)) < len(names) or all(len(row.cells) <= header.width for row in rows):
        return False
    if names == [str(number) for number in range(1, len(names) + 1)]:
        return separator == "\t" or header.is_quoted
    return tuple(names) in zip(*(row.cells[1:] for row in rows), strict=False)


def find_header(head: Sequence[Row], separator: str, known: Collection[str]) -> Row:
    """The row that names the columns. What is above it is a title."""
    if known:
        return max(head, key=lambda row: (_count_known(row, known), not row.is_comment))
    rows = [row for row in head if not row.is_comment]
    if has_row_names(rows[0], rows[1:], separator):
        return rows[0]
    start = next((place for place, row in enumerate(rows) if row.filled > 1), None)
    if start is None:
        start = 0
    elif (start := _past_wide_title(rows, start)) and rows[start].line == rows[start - 1].line + 1:
        _check_not_one_column(rows, start, separator)
    header, below = rows[start], rows[start + 1 :]
    value = _first_value(rows[start:])
    # Some programs write the header as a comment.
    above = head[: head.index(header)]
    if commented := [row for row in above if _could_name_columns(row, header, separator)]:
        aligned = len(commented[0].cells) in (len(header.cells), header.width)
        if value and aligned and len(commented) == 1 and not start:
            return commented[0]
        raise _could_be_title(commented[0], header)
    if below and _may_be_title(header, below):
        raise _could_be_title(header, below[0])
    if value:
        raise InvalidInput(
            f"line {header.line} should name the columns, but {quoted(value)} looks like a "
            "value: add a header, or rename that column"
        )
    return header


def _could_be_names(row: Row) -> bool:
    return all(_NAME_LIKE.fullmatch(cell) for cell in row.cells if cell)


def _past_wide_title(head: Sequence[Row], start: int) -> int:
    """A title of several cells is set apart, and is narrower than the table below it."""
    widest = 0
    for place in range(start + 1, len(head) - 1):
        above, row, below = head[place - 1], head[place], head[place + 1 :]
        widest = max(widest, len(above.cells))
        apart = (row.after_gap and not below[0].after_gap) or above.filled == 1
        wider = sum(len(each.cells) > widest for each in below) * 2 >= len(below)
        if apart and wider and _could_be_names(row) and row.filled > max(widest, 1):
            return place
    return start


def _check_not_one_column(head: Sequence[Row], start: int, separator: str) -> None:
    above, header, below = head[start - 1], head[start], head[start + 1 :]
    split = sum(row.filled > 1 for row in below)
    could_be_header = header.filled == 2 and _WORD.fullmatch(above.cells[-1])
    if (could_be_header and separator) or split * 2 <= len(below):
        raise InvalidInput(
            f"line {head[0].line} has one cell and line {header.line} has {header.filled}: if the "
            "first is a title, remove it; if it is the header, name each column, or put quotes "
            f"round values that hold {separator!r}"
        )


def _most_words(row: Row) -> int:
    return max(len(name.split()) for name in row.names)


def _could_name_columns(row: Row, header: Row, separator: str) -> bool:
    """Whether it is a comment with a cell for each column, and not prose with commas."""
    if not row.is_comment or (separator == "," and ", " in row.typed and _most_words(row) > 2):
        return False
    # The # may have a cell to itself.
    counts = (row.filled, sum(map(bool, row.names)))
    return any(max(header.filled, 2) <= count <= header.width for count in counts)


def _may_be_title(header: Row, below: Sequence[Row]) -> bool:
    if header.first.startswith("#") and not _first_value(below):
        return True
    words, row = _most_words(header), below[0]
    wordy = words > 1 if row.after_gap else words > 2 and all(map(str.isalpha, row.cells))
    return wordy and _could_be_names(row) and row.filled == header.filled


def _could_be_title(first: Row, second: Row) -> InvalidInput:
    marked = first.first.startswith("#")
    keep = "only its # if it is the header" if marked else "give each column a name of one word"
    return InvalidInput(
        f"line {first.line} could be the header, or a title above a header in line "
        f"{second.line}: remove the title, or {keep}"
    )


def _first_value(rows: Sequence[Row]) -> str | None:
    """A cell of the first row that looks like those below it, so that the row is no header."""
    header, *below = rows
    if not below:
        return None
    others = [row.cells for row in below if row.first.strip('\ufeff"') != header.first]
    for place, (name, value) in enumerate(zip(header.cells, below[0].cells, strict=False)):
        shape = re.sub("[0-9]+", "0", name)
        numbered = "0" in shape and name != value and shape == re.sub("[0-9]+", "0", value)
        suffix = re.search(r"\.[a-z]\w*$", name)
        is_file = name.startswith(("/", "./")) or (suffix and value.endswith(suffix[0]))
        recurs = name and any(cells[place : place + 1] == [name] for cells in others)
        if numbered or recurs or (is_file and name != value) or "://" in name:
            return name
    return None
