"""Prints the table of docs/figures.md. It needs a machine that is otherwise idle."""

import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable

import click

from benchmarks.speed import (
    agents,
    arrays,
    calls,
    core,
    files,
    light,
    listing,
    logs,
    restart,
    simulator,
    tasks,
)
from benchmarks.speed.table import HEAD, Row


def _parts(rounds: int = 1, peers: bool = True) -> dict[str, Callable[[], Iterable[Row]]]:
    return {
        "tasks": lambda: tasks.rows(rounds, tasks.Sizes(), with_peers=peers),
        "files": lambda: files.rows(rounds),
        "arrays": lambda: arrays.rows(rounds),
        "logs": lambda: logs.rows(rounds),
        "listing": lambda: listing.rows(rounds),
        "calls": lambda: calls.rows(rounds),
        "simulator": lambda: simulator.rows(rounds),
        "run": lambda: light.run_rows(5 * rounds),
        "million": lambda: light.million_rows(rounds),
        "idle": lambda: light.idle_rows(15),
        "agents": lambda: agents.rows(2_000, 21),
        "restart": lambda: restart.rows(rounds, live=100_000, finished=1_000_000),
        "placing": lambda: core.rows(10_000),
        "agents-5000": lambda: agents.rows(5_000, 21, is_aim=True),
    }


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_parts())))
@click.option("--rounds", default=3, type=click.IntRange(1), help="The default is 3.")
@click.option("--peers/--no-peers", default=True, help="Whether to run the other schedulers.")
def main(names: tuple[str, ...], rounds: int, peers: bool) -> None:
    """Measure Slacktide's speed and size, and print a Markdown table."""
    parts = _parts(rounds, peers)
    # So that the clusters are taken down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(HEAD, flush=True)
    failed = []
    for name in names or parts:
        began = time.monotonic()
        try:
            # At once, so that a run that is cut short keeps what it has.
            for row in parts[name]():
                print(row.line(), flush=True)
        except Exception:
            # The other parts are still worth their minutes.
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if failed:
        raise click.ClickException(f"these parts did not run to their end: {', '.join(failed)}")


if __name__ == "__main__":
    main()
