"""Checks the names of things, and what a node offers or a task asks for by name."""

import re
from collections.abc import Iterable, Mapping

from slacktide.errors import InvalidInput

MAX_NAME = 200

_NAME = re.compile(r"\w[\w.@+-]{0,99}")
_ADDRESS = re.compile(r"[\w:][\w.:-]{0,199}", re.ASCII)


def suggestion(word: str, known: Iterable[str]) -> str:
    """`; did you mean 'x'?` if something is near, and otherwise nothing."""
    import difflib

    nearest = difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def check_name(name: str, kind: str) -> None:
    """Names of stages, nodes, users and resources end up in paths, variables and tables."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:110]!r} cannot be the name of a {kind}: use up to 100 letters, digits and "
            "_ . - + @, starting with a letter or digit"
        )


def check_address(address: str) -> None:
    """A node's address ends up in its peers' variables and host files."""
    if not _ADDRESS.fullmatch(address):
        raise InvalidInput(f"{address[:110]!r} is not an IP address or a host name")


def check_offers(resources: Mapping[str, int], labels: Mapping[str, str]) -> None:
    """Named resources and labels, whether a task asks for them or a node has them."""
    check_at_most(len(resources) + len(labels), 100, "resources and labels")
    for name, amount in resources.items():
        check_name(name, "resource")
        if name.lower() in ("cores", "memory"):
            raise InvalidInput(f"{name} is not a named resource: use --{name.lower()}")
        if not 0 < amount <= 1_000_000:
            raise InvalidInput(f"the amount of {name} must be from 1 to 1,000,000, not {amount}")
    for name, value in labels.items():
        check_name(name, "label")
        if len(value) > MAX_NAME or not value.isprintable():
            raise InvalidInput(f"label {name} must be one line of at most {MAX_NAME} characters")


def check_at_most(number: int, limit: int, what: str) -> None:
    if number > limit:
        raise InvalidInput(f"{number:,} {what} is above the limit of {limit:,}")
