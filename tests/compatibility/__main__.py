"""Adds what has become public to the record: python -m tests.compatibility"""

import sys

import click

from tests.compatibility import record
from tests.compatibility.areas import AREAS


@click.command()
@click.option("--unreleased", is_flag=True, help="Nothing recorded was ever released: start over.")
def main(unreleased):
    """Record new public names. An area in which something broke is left as it is."""
    broken = []
    for area, describe in AREAS.items():
        current = record.gathered(describe())
        broken += record.update(area, current, unreleased=unreleased)
    sys.exit("\n".join(["These would break users:", *broken]) if broken else 0)


main()
