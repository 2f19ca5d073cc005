"""Keeps a request about many jobs from holding up all the others."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from slacktide.errors import InvalidInput

_MAX_JOBS = 1_000
_TURN_SECONDS = 0.015

T = TypeVar("T")


def check_count(jobs: int) -> None:
    if not 0 < jobs <= _MAX_JOBS:
        raise InvalidInput(f"a batch has from 1 to {_MAX_JOBS:,} jobs, not {jobs:,}")


def for_one_turn(items: Iterable[T]) -> Iterator[T]:
    """The first, and as many more as the caller gets through in its turn on the event loop."""
    deadline = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return
