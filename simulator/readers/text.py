"""Files as lines, and the cells of a line as numbers."""

import contextlib
import gzip
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from slacktide._units import MAX_SECONDS, format_size
from slacktide.errors import InvalidInput

MAX_FILE_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 100_000

_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}([,.\s'_])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]*)?")
_EITHER = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_text(path: Path) -> str:
    """The whole of a file, unpacked if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InvalidInput(
                f"{path} is above the limit of {format_size(MAX_FILE_BYTES)}: use a part of it"
            )
        return unicodedata.normalize("NFC", content.decode("utf-8-sig"))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InvalidInput(f"{path} is damaged, or is not gzip as its name says") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} is not UTF-8 text: save it as UTF-8, or if it is gzipped, name it .gz"
        ) from None


def lines(text: str) -> Iterator[str]:
    """With their endings. Too many are refused before any is read."""
    check_count(max(text.count("\n"), text.count("\r")), MAX_LINES, "lines in a file")
    for line in _LINE.finditer(text):
        check_count(line.end() - line.start(), MAX_LINE_LENGTH, "characters in a line")
        yield line[0]


@contextlib.contextmanager
def located(place: object, line: int | None = None) -> Iterator[None]:
    """Says where the fault is, in any complaint about input."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{place}{f', line {line}' if line else ''}: {error}") from None


def number(cell: str, what: str, *, decimal_comma_possible: bool = False) -> float:
    plain = cell
    if not cell.isdigit():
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
