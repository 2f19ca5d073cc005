"""This module shows how far a long piece of work has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from slacktide._cli.output import remark
from slacktide._formats.units import counted

_SECONDS_BETWEEN_REMARKS = 5


@contextlib.contextmanager
def progress(total: int, noun: str) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        parts = BarColumn(), MofNCompleteColumn(), f"{noun}s", TimeElapsedColumn()
        with Progress(*parts, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda: bar.advance(task)
        return
    done, remarked_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, remarked_at
        done += 1
        if time.monotonic() - remarked_at >= _SECONDS_BETWEEN_REMARKS:
            remark(f"{done:,} of {counted(total, noun)} done")
            remarked_at = time.monotonic()

    yield advance
