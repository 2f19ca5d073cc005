"""This module splits the output of Slurm's sacct into cells, and reads its spellings."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice

from slacktide._formats.table import Table
from slacktide._formats.table_rows import Row, lines
from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_seconds, number

IDS = ("jobid", "jobidraw")
# sacct quotes nothing, and users can put a | in these.
_FREE_TEXT = {"jobname", "constraints", "comment", "admincomment", "extra", "submitline", "workdir"}
_NO_VALUE = {"", "unknown", "none", "unlimited", "partition_limit", "invalid", "infinite", "n/a"}
_SPAN = re.compile(r"(?:(?:([0-9]{1,6})-)?([0-9]{1,6}):)?([0-9]{1,2}):([0-9]{2}(?:\.[0-9]+)?)")
_AMOUNT = re.compile(r"([0-9]{1,18}(?:[.,][0-9]{1,9})?) ?([KMGTP]?)I?B?")


def piped_table(text: str) -> Table | None:
    """The table, if it is as --parsable or --parsable2 printed it."""
    numbered = enumerate(lines(text), 1)
    for line, content in islice(numbered, 50):
        header = _row(line, content.split("|"))
        if header.cells and header.cells[0] and header.filled > 1 and set(IDS) & {*header.names}:
            return Table(header, _piped_rows(numbered, header), "|")
    return None


def _row(line: int, cells: list[str]) -> Row:
    cells, width = [cell.strip().lstrip("\ufeff") for cell in cells], len(cells)
    return Row(line, cells, width, after_gap=False)


def _piped_rows(numbered: Iterator[tuple[int, str]], header: Row) -> Iterator[Row]:
    free = [place for place, name in enumerate(header.names) if name in _FREE_TEXT]
    for line, content in numbered:
        row = _row(line, content.split("|"))
        extra = row.width - header.width
        if not row.filled or (row.filled == 1 and row.is_comment) or row.first == "```":
            continue
        if extra > 0 and len(free) == 1:
            place = slice(free[0], free[0] + extra + 1)
            row.cells[place] = ["|".join(row.cells[place])]
        elif extra > 0 and (free or any(row.cells[header.width :])):
            raise InvalidInput(
                f"line {line} has {row.width:,} cells, and the header {header.width:,}: if a value "
                "holds a |, give sacct --delimiter=$'\\t', or leave that column out of --format"
            )
        elif extra < 0 and any(header.cells[row.width :]):
            raise InvalidInput(
                f"line {line} has {row.width:,} cells, and the header {header.width:,}: if a value "
                "has several lines, leave that column out of --format, or else mend the line"
            )
        yield row


def has_value(cell: str) -> bool:
    return cell.lower() not in _NO_VALUE


def moment(cell: str, column: str) -> float:
    """sacct names no zone, so all its times are taken to be on one clock."""
    if cell.isdecimal() and len(cell) in (9, 10):
        return float(cell)
    try:
        read = datetime.fromisoformat(cell)
    except ValueError:
        read = None
    if not read or ":" not in cell:
        raise InvalidInput(
            f"{column} must be like 2026-03-31T14:00:00, not {quoted(cell)}: "
            "run sacct with SLURM_TIME_FORMAT=standard"
        )
    return (read if read.tzinfo else read.replace(tzinfo=UTC)).timestamp()


def span(cell: str, column: str) -> float:
    if not (found := _SPAN.fullmatch(cell)):
        raise InvalidInput(f"{column} must be like 1-02:30:00 or 02:30:00, not {quoted(cell)}")
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return check_seconds(((days * 24 + hours) * 60 + minutes) * 60 + seconds, column)


def count(cell: str, column: str) -> int:
    """Slurm may write 2,048 as 2K."""
    found = _AMOUNT.fullmatch(cell.upper())
    value = _scaled(found, "") if found and found[2] else number(cell, column)
    if not 0 <= value <= 10**7 or not (value.is_integer() or cell[-1].isalpha()):
        raise InvalidInput(f"{column} must be a whole number to 10,000,000, not {quoted(cell)}")
    return round(value)


def memory_bytes(cell: str, cores: int, nodes: int) -> int:
    """Of the whole job. Before Slurm 21.08 it ends in c for each core, or n for each node."""
    times = {"c": cores, "n": nodes, "?": 1}.get(cell[-1].lower())
    if not (found := _AMOUNT.fullmatch((cell if times is None else cell[:-1]).upper())):
        raise InvalidInput(f"the memory must be like 4G, 500Mc or 2Gn, not {quoted(cell)}")
    return round(_scaled(found, "M")) * (times or 1)


def _scaled(found: re.Match[str], default_unit: str) -> float:
    power = "KMGTP".index(found[2] or default_unit) + 1
    return float(found[1].replace(",", ".")) * (1 << 10 * power)
