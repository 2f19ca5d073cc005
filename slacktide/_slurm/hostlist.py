"""Reads and writes lists of nodes such as `n[01-03],gpu1`."""

import re
from collections.abc import Iterable
from itertools import groupby

from slacktide._formats.text import quoted
from slacktide._slurm.values import split_list
from slacktide.errors import InvalidInput

MAX_HOSTS = 100_000

_ITEM = re.compile(r"([^\[\]]*)\[([-0-9,]+)\]([^\[\]]*)")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(text: str) -> list[str]:
    hosts: list[str] = []
    for item in split_list(text):
        if not (match := _ITEM.fullmatch(item)):
            hosts.append(item)
            continue
        for part in match[2].split(","):
            if not (ends := _RANGE.fullmatch(part)):
                raise InvalidInput(f"{quoted(item)} is not a list of nodes like n[1-3,7]")
            numbers = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
            if len(hosts) + len(numbers) > MAX_HOSTS:
                raise InvalidInput(f"{quoted(text)} is above the limit of {MAX_HOSTS:,} nodes")
            hosts += (f"{match[1]}{number:0{len(ends[1])}}{match[3]}" for number in numbers)
    return hosts


def compress(hosts: Iterable[str]) -> str:
    """Keeps their order."""
    items = []
    for (stem, numbered), group in groupby(map(_split, hosts), lambda s: (s[0], bool(s[1]))):
        numbers = [number for _, number in group]
        if numbered and len(numbers) > 1:
            items.append(f"{stem}[{_ranges(numbers)}]")
        else:
            items += (stem + number for number in numbers)
    return ",".join(items)


def _split(host: str) -> tuple[str, str]:
    stem = host[: max(len(host.rstrip("0123456789")), len(host) - 9)]
    return stem, host[len(stem) :]


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == f"{int(runs[-1][-1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(run) for run in runs)
