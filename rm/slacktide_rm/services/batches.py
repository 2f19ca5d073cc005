"""This module keeps a request about many jobs from holding up all the others."""

import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeVar

from slacktide.errors import InvalidInput, SlacktideError

_MAX_JOBS = 1_000
_TURN_CPU_SECONDS = 0.015
# On a busy host a turn on the clock alone would be too short to pay for its call and commit.
_TURN_SECONDS = 0.05

T = TypeVar("T")


def check_count(jobs: int) -> None:
    if not 0 < jobs <= _MAX_JOBS:
        raise InvalidInput(f"a batch has from 1 to {_MAX_JOBS:,} jobs, not {jobs:,}")


def for_one_turn(items: Iterable[T]) -> Iterator[T]:
    """The first, and as many more as the caller gets through in its turn on the event loop."""
    began, spent = time.monotonic(), time.thread_time() + _TURN_CPU_SECONDS
    for item in items:
        yield item
        # Reading the CPU time is a system call, and it cannot be ahead of the clock.
        seconds = time.monotonic() - began
        if seconds > _TURN_SECONDS or (seconds > _TURN_CPU_SECONDS and time.thread_time() > spent):
            return


@contextmanager
def until_refused(answers: Sized) -> Iterator[None]:
    """A refusal after the first answer ends the batch. The caller resends it, and hears why."""
    try:
        yield
    except SlacktideError:
        if not answers:
            raise
