"""Keeps sets of task indices as ranges, so that a million cost no more than one."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput

MAX_INDEX = 2**31 - 1
MAX_RANGES = 10_000

_PART = re.compile(r"([0-9]{1,18})(?:\s*[-\u2013]\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?")
_EXAMPLES = "write one like 1-100, 1,3,5-9 or 0-99:10"


class Indices:
    """This is a set of task indices, as sorted ranges of which none starts inside another."""

    __slots__ = ("_size", "runs")

    def __init__(self, runs: Iterable[range] = ()) -> None:
        self.runs = list(filter(None, runs))
        self._size = sum(map(len, self.runs))

    @classmethod
    def of(cls, indices: Iterable[int]) -> "Indices":
        return cls.covering(range(index, index + 1) for index in indices)

    @classmethod
    def covering(cls, spans: Iterable[range]) -> "Indices":
        """The spans have no step, and may touch or overlap."""
        return cls(_merged(spans))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)

    def __contains__(self, index: int) -> bool:
        position = self._first_reaching(index)
        return position < len(self.runs) and index in self.runs[position]

    def __repr__(self) -> str:
        return f"Indices({self.runs})"

    def describe(self, most_ranges: int = 12) -> str:
        parts = [
            f"{run[0]}"
            + (f"-{run[-1]}" if len(run) > 1 else "")
            + (f":{run.step}" if len(run) > 1 and run.step > 1 else "")
            for run in islice(self.runs, most_ranges)
        ]
        return ",".join(parts) + (",..." if len(self.runs) > most_ranges else "")

    def pop_first(self) -> int:
        run = self.runs[0]
        self._splice(0, 1, [run[1:]] if len(run) > 1 else [])
        self._size -= 1
        return run[0]

    def add(self, other: "Indices") -> None:
        """Put back what `cut` took out of the same array."""
        self._splice(0, len(self.runs), sorted(self.runs + other.runs, key=lambda run: run.start))
        self._size += len(other)

    def merge(self, other: "Indices", whole: "Indices") -> None:
        """As `add`, but joins neighbours. Both sets are made of pieces of `whole`."""
        for run in other.runs:
            home = whole.runs[whole._first_reaching(run.start)]
            first = last = self._first_reaching(run.start)
            start, end = run.start, run[-1]
            if first and start > home.start and self.runs[first - 1][-1] == start - home.step:
                first -= 1
                start = self.runs[first].start
            if last < len(self.runs) and end < home[-1] and self.runs[last][0] == end + home.step:
                end = self.runs[last][-1]
                last += 1
            self._splice(first, last, [range(start, end + 1, home.step)])
        self._size += len(other)

    def spans(self) -> list[range]:
        """What `cut` takes, to find these indices in another part of the same array."""
        return [range(run.start, run[-1] + 1) for run in self.runs]

    def same_as(self, other: "Indices") -> bool:
        """However each was written."""
        if len(self) != len(other) or self.runs == other.runs:
            return len(self) == len(other)
        theirs, rest = iter(other.runs), range(0)
        for run in self.runs:
            while run:
                rest = rest or next(theirs)
                shared = min(len(run), len(rest))
                if run[:shared] != rest[:shared]:
                    return False
                run, rest = run[shared:], rest[shared:]
        return True

    def cut(self, spans: Iterable[range]) -> "Indices":
        """Remove and return the indices inside `spans`, which are sorted and have no step."""
        taken: list[range] = []
        for span in spans:
            first = last = self._first_reaching(span.start)
            kept: list[range] = []
            while last < len(self.runs) and self.runs[last].start < span.stop:
                run = self.runs[last]
                low, high = bisect_left(run, span.start), bisect_left(run, span.stop)
                taken.append(run[low:high])
                kept += filter(None, (run[:low], run[high:]))
                last += 1
            self._splice(first, last, kept)
        result = Indices(taken)
        self._size -= len(result)
        return result

    def within(self, spans: Iterable[range]) -> "Indices":
        return Indices(self.runs).cut(spans)

    def _splice(self, first: int, last: int, runs: list[range]) -> None:
        self.runs[first:last] = runs

    def _first_reaching(self, index: int) -> int:
        return bisect_left(self.runs, index, key=lambda run: run[-1])


def parse_array(text: str) -> tuple[Indices, int | None]:
    """The indices of `1-100%8`, and how many may run at once."""
    listed, percent, limit = text.partition("%")
    if percent and not re.fullmatch(r"0*[1-9][0-9]{0,8}", limit.strip()):
        raise InvalidInput(
            f"in the array {quoted(text)}, % must be followed by how many tasks may run at once"
        )
    runs = sorted(_parse_runs(listed), key=lambda run: run.start)
    if any(later.start <= earlier[-1] for earlier, later in pairwise(runs)):
        runs = _without_steps(runs, text)
    return Indices(runs), int(limit) if percent else None


def parse_selection(text: str) -> Indices:
    """The tasks that `--task` picks, as ranges with no step. Empty text picks all."""
    if not text.strip():
        return Indices([range(MAX_INDEX + 1)])
    return Indices(_without_steps(_parse_runs(text), text))


def _parse_runs(text: str) -> list[range]:
    parts = text.strip().removeprefix("[").removesuffix("]").rstrip(", ").split(",", MAX_RANGES)
    if len(parts) > MAX_RANGES:
        raise InvalidInput(f"{quoted(text)} has more than the limit of {MAX_RANGES:,} ranges")
    runs = []
    for part in parts:
        match = _PART.fullmatch(part.strip())
        if not match:
            raise InvalidInput(f"{quoted(part)} is not a range of tasks: {_EXAMPLES}")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first:
            raise InvalidInput(f"the range {quoted(part)} runs backwards: write {last}-{first}")
        if step == 0:
            raise InvalidInput(f"the range {quoted(part)} has a step of 0")
        if last > MAX_INDEX:
            raise InvalidInput(f"the index {last} is above the limit of {MAX_INDEX}")
        runs.append(range(first, last + 1, min(step, MAX_INDEX)))
    return runs


def _without_steps(runs: list[range], text: str) -> list[range]:
    if sum(len(run) for run in runs if run.step > 1) > MAX_RANGES:
        raise InvalidInput(
            f"{quoted(text)} has more than the limit of {MAX_RANGES:,} separate indices"
        )
    singles = (range(index, index + 1) for run in runs if run.step > 1 for index in run)
    return _merged(chain(singles, (run for run in runs if run.step == 1)))


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
