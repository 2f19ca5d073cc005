"""The command line of a benchmark that has several parts."""

import sys
from collections.abc import Callable

import click


def run_parts(description: str | None, *parts: Callable[[], bool | None]) -> None:
    """Runs those that are named, or else all. A part returns False if it misses a target."""
    by_name = {part.__name__: part for part in parts}

    @click.command(help=description)
    @click.argument("names", nargs=-1, type=click.Choice(list(by_name)))
    def main(names: tuple[str, ...]) -> None:
        sys.exit(False in [by_name[name]() for name in names or by_name])

    main()
