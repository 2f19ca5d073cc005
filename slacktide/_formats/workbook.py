"""Reads the worksheet that holds an .xlsx workbook's table, as the text that its cells show."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from slacktide._formats.stage_rules import MAX_CELLS
from slacktide._formats.table_rows import Row
from slacktide._formats.text import quoted
from slacktide._formats.units import format_size
from slacktide.errors import InvalidInput

MAX_UNPACKED_BYTES = 64 * 2**20
MAX_TEXT_BYTES = 8 * 2**20
# A cell takes two, and its text two more.
_MAX_ELEMENTS = 5 * MAX_CELLS
_NOTES = re.compile(r"read ?me|notes?|instructions?|help|about", re.IGNORECASE)
_LITERAL = r'(?:"[^"]*"|\\.|[ $€£¥])*'
_FORMAT = re.compile(rf"({_LITERAL})[#,]*?([0,]*0|#)(?:\.(0*)(#*))?(E\+0+)?(%?)({_LITERAL})")


def read_workbook(content: bytes) -> list[Row]:
    try:
        with warnings.catch_warnings(action="ignore"):
            stale = _inspect(zipfile.ZipFile(io.BytesIO(content)))
            book = openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=True, keep_links=False
            )
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            sheets = {sheet.title: rows for sheet in visible if (rows := _rows(sheet, stale))}
    except InvalidInput:
        raise
    except Exception:  # The library has no one error for a damaged file.
        raise InvalidInput(
            "it is a damaged workbook, or another kind of file, such as .ods: "
            "save it as .xlsx or CSV UTF-8"
        ) from None
    sheets = {name: rows for name, rows in sheets.items() if not _NOTES.fullmatch(name)} or sheets
    if len(sheets) > 1:
        raise InvalidInput(
            f"the table could be in any of the worksheets {', '.join(map(quoted, [*sheets][:10]))}:"
            " hide the others, or save that one by itself"
        )
    return next(iter(sheets.values()), [])


def _inspect(archive: zipfile.ZipFile) -> bool:
    """Refuses a huge workbook unparsed, and tells whether its formulas are still to be computed."""
    parts = archive.infolist()
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise _too_large(f"{format_size(MAX_UNPACKED_BYTES)} unpacked")
    values = elements = 0
    for part in parts:
        # An archive may understate a size, so no more than that is unpacked.
        with archive.open(part) as file:
            xml = file.read(part.file_size)
        values += xml.count(b"</v>") + xml.count(b"</is>")
        elements += xml.count(b"<") - xml.count(b"</")
        if values > MAX_CELLS or elements > _MAX_ELEMENTS:
            raise _too_large(f"{MAX_CELLS:,} cells")
    return bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))


def _too_large(limit: str) -> InvalidInput:
    return InvalidInput(f"the workbook is above the limit of {limit}: save the table as CSV UTF-8")


def _rows(sheet: Any, stale: bool) -> list[Row]:
    book = sheet.parent

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> dict[str, Any]:
            cell = super().parse_cell(element)
            unknown = stale or (cell["value"] is None and element.get("t") != "str")
            if unknown and element.find(FORMULA_TAG) is not None:
                cell.update(data_type="f", value="")
            return cell

    rows: dict[int, Row] = {}
    size = 0
    with sheet._get_source() as source:
        dates = (book.epoch, book._date_formats, book._timedelta_formats)
        parser = Parser(source, sheet._shared_strings, True, *dates)
        for line, cells in parser.parse():
            row = Row(line, [], 0, after_gap=bool(rows) and line - 1 not in rows)
            for cell in cells:
                _add(row, ReadOnlyCell(sheet, **cell))
            if parser.row_dimensions.pop(str(line), {}).get("hidden") in ("1", "true"):
                row.fault = f"line {line} is hidden: show it if it counts, or else delete it"
            if row.cells:
                rows[line] = row
            _check_text(size := size + len(row.cells) + sum(map(len, row.cells)))
    _spread_merged(parser.merged_cells.mergeCell if parser.merged_cells else (), rows)
    width = max((len(row.cells) for row in rows.values()), default=0)
    for row in rows.values():
        row.width = width
    return list(rows.values())


def _spread_merged(areas: Iterable[Any], rows: dict[int, Row]) -> None:
    """A value that is merged down a column holds for each of its rows."""
    size = 0
    for area in areas:
        first = rows.get(area.min_row)
        if not first or not (top := "".join(first.cells[area.min_col - 1 : area.min_col])):
            continue
        lines = range(area.min_row, area.max_row + 1)
        _check_text(size := size + len(lines) * (len(top) + area.min_col))
        for row in filter(None, map(rows.get, lines)):
            if area.min_col == area.max_col:
                _put(row, area.min_col, top)
            else:
                row.fault = f"the cells {area.coord} are merged: give each column its own value"


def _check_text(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise _too_large(f"{format_size(MAX_TEXT_BYTES)} of text")


def _put(row: Row, column: int, text: str) -> None:
    row.cells += [""] * (column - len(row.cells))
    row.cells[column - 1] = text


def _add(row: Row, cell: Any) -> None:
    try:
        text = "" if cell.value is None else _shown(cell)
    except InvalidInput as error:
        text, row.fault = "?", row.fault or f"the cell {cell.coordinate} {error}"
    if text:
        _put(row, cell.column, text)


def _shown(cell: Any) -> str:
    if cell.data_type == "f":
        raise InvalidInput("has a formula with no result: open the workbook, and save it again")
    if cell.data_type == "e":
        raise InvalidInput(f"holds the error {quoted(cell.value)}: correct it")
    match value := cell.value:
        case str():
            return value.replace("_x000D_", "").strip()
        case bool():
            return str(value).upper()
        case datetime.date():
            return _date(value, cell.number_format.lower())
        case datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return _number(value, cell.number_format)


def _date(value: datetime.date, style: str) -> str:
    """In ISO form, since how a date is shown depends on the country of whoever opens it."""
    if "mmm" in style and not ("y" in style and "d" in style):
        raise InvalidInput(
            f"shows part of the date {value:%Y-%m-%d}, as when a name like SEPT2 was taken for "
            "one: format it as text and type it again, or show the whole date"
        )
    return str(value).removesuffix("" if "h" in style else " 00:00:00")


def _number(value: float, style: str) -> str:
    """With the zeros, decimals and words of its format, and no separators of thousands."""
    number = Decimal(f"{value:.15g}")
    # Padding, colours and the style of negative numbers are only looks.
    plain = re.sub(r'("[^"]*"|\\.)|[_*].|\[\w+\]', r"\1", style).partition(";")[0]
    plain = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r'"\1"', plain)
    parts = _FORMAT.fullmatch(plain)
    if abs(number) >= 10**15 and not (parts and parts[5]):
        raise InvalidInput("has more digits than a workbook keeps: type it again as text")
    if plain.lower() in ("general", "@", ""):
        return f"{number:f}"
    if not parts:
        raise InvalidInput(f"has the number format {quoted(style)}: make it General, or text")
    before, whole, fixed, optional, exponent, percent, after = parts.groups("")
    number, places = number * (100 if percent else 1), len(fixed + optional)
    with localcontext(rounding=ROUND_HALF_UP):
        rounded = format(abs(number), f".{places}{'E' if exponent else 'f'}")
    digits, _, power = rounded.partition("E")
    units, _, decimals = digits.partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    digits = f"{units.zfill(whole.count('0'))}.{decimals}".rstrip(".")
    if exponent:
        digits += f"E{int(power) if number else 0:+0{len(exponent) - 1}}"
    shown = re.sub(r'"([^"]*)"|\\(.)', r"\1\2", f"{before}{digits}{percent}{after}")
    return "-" * (number < 0) + shown.strip()
