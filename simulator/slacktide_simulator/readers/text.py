"""This module opens a trace, and reads its cells as numbers."""

import math
import re
import unicodedata
from pathlib import Path

from slacktide._formats.located import located
from slacktide._formats.table import read_content
from slacktide._formats.table_rows import Content
from slacktide._formats.units import MAX_SECONDS
from slacktide.errors import InvalidInput

MAX_FILE_BYTES = 256 * 2**20

_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}([,.\s'_])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]*)?")
_EITHER = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_trace(path: Path) -> Content:
    with located(path):
        content = read_content(str(path), MAX_FILE_BYTES)
    return unicodedata.normalize("NFC", content) if isinstance(content, str) else content


def number(cell: str, what: str, *, decimal_comma_possible: bool = False) -> float:
    plain = cell
    if not cell.removeprefix("-").isdigit():
        if decimal_comma_possible and _EITHER.fullmatch(cell):
            raise InvalidInput(
                f"the {what} {cell!r} could be thousands or a fraction: "
                f"write {cell[:-4]}{cell[-3:]} or {cell[:-4]}.{cell[-3:]}0"
            )
        grouped = _GROUPED.fullmatch(cell)
        if grouped and (grouped[1] != "." or decimal_comma_possible):
            plain = cell.replace(grouped[1], "")
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InvalidInput(
            f"{what} must be a number, not {cell[:40]!r}" if cell else f"{what} has no value"
        )
    return value


def check_seconds(value: float, what: str) -> float:
    if not 0 <= value <= MAX_SECONDS:
        raise InvalidInput(f"the {what} must be in seconds, from 0 to 100 years, not {value:g}")
    return value


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidInput(f"there are more {what} than the limit of {limit:,}: use fewer")
