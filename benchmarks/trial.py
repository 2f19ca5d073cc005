"""What the benchmarks that inject faults share: their command line, and their verdict."""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from benchmarks.network import enclose

# The cases of each thing that must not happen.
Broken = dict[str, list[object]]


def trial(run: Callable[..., Broken]) -> click.Command:
    """Makes a command of `run`, which gets namespaces of its own, an empty folder and a seed."""

    @click.command(epilog="It exits 1 if any guarantee was broken.")
    @click.option("--seed", default=1, show_default=True)
    @click.option("--keep", type=Path, help="A new folder, in which the logs stay.")
    @functools.wraps(run)
    def main(keep: Path | None, **options: object) -> None:
        enclose()
        with tempfile.TemporaryDirectory() as scratch:
            folder = (keep or Path(scratch, "trial")).resolve()
            folder.mkdir()
            broken = run(folder, **options)
        for what, cases in broken.items():
            if cases:
                print(f"{what}:", *cases[:10], file=sys.stderr)
        sys.exit(any(broken.values()))

    return main


def verdict(broken: Broken) -> Iterator[tuple[str, str]]:
    return ((f"**{what}**", f"**{len(cases):,}**") for what, cases in broken.items())
