"""Defines the arguments and options that several commands take."""

import re
from collections.abc import Callable
from typing import TypeVar

import click

from slacktide._cli.output import remark
from slacktide._client.client import Client
from slacktide._rpc.connection import Connection

Command = TypeVar("Command", bound=Callable[..., object])


class _JobId(click.ParamType):  # type: ignore[type-arg]  # Not generic in click 8.2.
    name = "id"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", value.strip()):
            self.fail(f"{value[:40]!r} is not a job's id: `slacktide jobs` lists them", param, ctx)
        return int(value)


JOB_ID = _JobId()

job_argument = click.argument("job_id", metavar="ID", type=JOB_ID)
job_arguments = click.argument("job_ids", metavar="ID...", type=JOB_ID, nargs=-1, required=True)
stage_option = click.option("--stage", metavar="NAME", help="Only this stage.")
task_option = click.option("--task", metavar="RANGE", help="Only these tasks, like 7 or 1-10,15.")
input_option = click.option("-i", "stdin", is_flag=True, help="Pass on standard input.")
terminal_option = click.option("-t", "tty", is_flag=True, help="Give it a terminal. Implies -i.")


def state_option(what: str) -> Callable[[Command], Command]:
    return click.option(
        "--state",
        "states",
        metavar="STATE",
        multiple=True,
        callback=lambda _ctx, _param, given: [state for each in given for state in each.split(",")],
        help=f"Only {what} in this state. Repeat it, or list several with commas.",
    )


def open_client() -> Client:
    """A client that lasts as long as the command, and says when the server is away."""
    client = click.get_current_context().with_resource(Client())
    client._connection.on_outage = remark
    return client


def open_connection() -> Connection:
    """Opens a client's connection, for the calls that a client does not offer."""
    return open_client()._connection
