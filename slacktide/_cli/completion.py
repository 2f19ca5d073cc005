"""Answers a shell that asks how a command line could go on."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NoReturn

import click
from click.shell_completion import CompletionItem, shell_complete

from slacktide._formats.text import printable

if TYPE_CHECKING:
    from slacktide._client.client import Client

# Each is a word and its description.
_Offers = Iterable[tuple[str, str]]

_PATIENCE_SECONDS = 1.0
_NEWEST_JOBS = 1_000
_MOST_JOBS = 50
# A shell may split or expand any other.
_PLAIN_WORD = re.compile(r"[\w.@+-]+", re.ASCII)
_FOR_UNENDED_JOBS = {"cancel", "exec", "hold", "priority", "release", "signal", "update"}
_PATHS = {"DIR", "FILE", "GLOB", "IMAGE", "PATH", "PATH_OR_URL", "SHEET"}


def complete(cli: click.Group, summaries: Mapping[str, str], instruction: str) -> NoReturn:
    code = shell_complete(
        _Completing(cli, summaries), {}, "slacktide", "_SLACKTIDE_COMPLETE", instruction
    )
    sys.stdout.flush()
    # A thread may still be waiting for the server.
    os._exit(code)


class _Completing(click.Group):
    """This stands in for the real group, and tells each parameter where its values come from."""

    def __init__(self, cli: click.Group, summaries: Mapping[str, str]) -> None:
        super().__init__(cli.name, params=cli.params)
        self._cli, self._summaries = cli, summaries

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Click would import every command to learn its summary."""
        options = click.Command.shell_complete(self, ctx, incomplete)
        return _items(self._summaries.items(), incomplete) + options

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self._cli.get_command(ctx, cmd_name)
        for param in command.params if command else ():
            if not isinstance(param.type, click.Choice | click.Path):
                param.shell_complete = partial(_values, param)  # type: ignore[method-assign]
        return command


def _values(param: click.Parameter, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    metavar = (param.metavar or param.name or "").strip("[].")
    if param.name == "work" or metavar in _PATHS:
        return [CompletionItem(incomplete, type="file")]
    if metavar.startswith("ID"):
        unended = ctx.info_name in _FOR_UNENDED_JOBS
        return _from_server(partial(_jobs, start=incomplete, unended=unended), incomplete)
    if metavar.upper() == "QUEUE":
        return _from_server(lambda client: ((q.name, "") for q in client.queues()), incomplete)
    if metavar.upper() == "NODE" or param.name == "node":
        return _from_server(lambda client: ((n.name, n.state) for n in client.nodes()), incomplete)
    return _items(((word, "") for word in metavar.split("|") if "|" in metavar), incomplete)


def _jobs(client: "Client", start: str, unended: bool) -> _Offers:
    from slacktide._client.selection import caller

    states = ("pending", "running") if unended else ()
    newest = islice(client.jobs(user=caller(client._connection), state=states), _NEWEST_JOBS)
    offers = ((str(job.id), f"{job.state} {job.name[:40]}") for job in newest)
    return islice((offer for offer in offers if offer[0].startswith(start)), _MOST_JOBS)


def _from_server(ask: Callable[["Client"], _Offers], incomplete: str) -> list[CompletionItem]:
    """Nothing, if it does not answer at once. A prompt is no place for an error."""
    from slacktide._client.client import Client
    from slacktide.errors import SlacktideError

    items: list[CompletionItem] = []

    def fetch() -> None:
        with contextlib.suppress(SlacktideError, OSError):
            items.extend(_items(ask(Client()), incomplete))

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return list(items)


def _items(offers: _Offers, incomplete: str) -> list[CompletionItem]:
    # In fish, click's script passes a description to `echo -e`.
    return [
        CompletionItem(word, help=printable(about).replace("\\", "/") or None)
        for word, about in offers
        if word.startswith(incomplete) and _PLAIN_WORD.fullmatch(word)
    ]
