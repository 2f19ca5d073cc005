"""Providers create, delete and list the machines that nodes run on."""

import re
from typing import Protocol

from slacktide_acquirer.config import NodeSettings
from slacktide_acquirer.events import Listing

JOIN_VARIABLE = "SLACKTIDE_JOIN"

# An invite, whether as it is or encoded once more, is a long run of such characters.
_SECRET_LIKE = re.compile(r"slacktide1_\S*|[A-Za-z0-9_+=%-]{48,}")
_MAX_WORDS = 400


class ProviderError(Exception):
    """The call did not succeed. The message is fit for a log."""


class InDoubt(ProviderError):
    """No answer came, so the call may yet take effect."""


class Provider(Protocol):
    """A provider is a source of machines. Its calls block, time out, and may run at once."""

    def create(self, name: str, invite: str) -> None: ...

    def delete(self, name: str) -> None:
        """It may be called again, and for a machine that never came to exist."""
        ...

    def list(self) -> Listing: ...


def agent_flags(name: str, node: NodeSettings) -> list[str]:
    flags = [f"--name={name}"]
    flags += (f"--resource={key}={amount}" for key, amount in node.resources.items())
    flags += (f"--label={key}={value}" for key, value in node.labels.items())
    return flags


def last_words(output: bytes) -> str:
    """The end of a program's output, on one line and with no invite in it."""
    lines = _SECRET_LIKE.sub("[hidden]", output.decode(errors="replace")).strip().splitlines()
    return " ".join(" ".join(lines[-2:]).split())[-_MAX_WORDS:] or "it printed nothing"
