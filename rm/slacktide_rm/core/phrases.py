"""This module words amounts and lists for use in a sentence."""

from collections.abc import Sequence

from slacktide._formats.units import counted, format_cores, format_size
from slacktide_scheduler.model.resources import CORES, MEMORY


def cores(millicores: float) -> str:
    return counted(format_cores(millicores), "core")


def amount(resource: str, quantity: float) -> str:
    if resource == CORES:
        return cores(quantity)
    if resource == MEMORY:
        return f"{format_size(quantity)} of memory"
    return f"{round(quantity, 2):g} {resource}"


def some_of(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
