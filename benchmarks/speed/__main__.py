"""Prints the table of docs/performance.md. It needs a machine that is otherwise idle."""

import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable

import click

from benchmarks.speed import agents, core, light, restart, tasks
from benchmarks.speed.table import Row, markdown


@click.command()
@click.argument("names", metavar="[PART]...", nargs=-1)
@click.option("--rounds", default=3, type=click.IntRange(1), help="The default is 3.")
@click.option("--peers/--no-peers", default=True, help="Whether to run the other schedulers.")
def main(names: tuple[str, ...], rounds: int, peers: bool) -> None:
    """Measure Slacktide's speed and size, and print a Markdown table.

    The parts are tasks, run, million, placing, agents, agents-5000, restart and idle.
    """
    parts: dict[str, Callable[[], Iterable[Row]]] = {
        "tasks": lambda: tasks.rows(rounds, tasks.Sizes(), with_peers=peers),
        "run": lambda: light.run_rows(5 * rounds),
        "million": lambda: light.million_rows(rounds),
        "placing": core.rows,
        "agents": lambda: agents.rows(2_000, 21),
        "agents-5000": lambda: agents.rows(5_000, 21, is_aim=True),
        "restart": lambda: restart.rows(rounds, live=100_000, finished=1_000_000),
        "idle": lambda: light.idle_rows(15),
    }
    for name in set(names) - set(parts):
        raise click.UsageError(f"there is no part {name!r}: choose from {', '.join(parts)}")
    # So that the clusters are taken down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[Row] = []
    failed = []
    for name in names or parts:
        began = time.monotonic()
        try:
            rows += parts[name]()
        except Exception:
            # The other parts are still worth their minutes.
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(markdown(rows))
    if failed:
        raise click.ClickException(f"these parts did not run to their end: {', '.join(failed)}")


if __name__ == "__main__":
    main()
