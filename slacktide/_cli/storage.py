"""Defines `storage` and `delete`, which show and free what users keep on the server."""

import sys

import click

from slacktide._cli.arguments import job_arguments, open_client, open_connection
from slacktide._cli.output import Column, json_option, print_json, print_table, remark
from slacktide._client import batches
from slacktide._client.job import Job
from slacktide._formats.units import format_size
from slacktide.errors import Refused
from slacktide.results import JobStorage

_COLUMNS: list[Column[tuple[str, JobStorage]]] = [
    Column("ID", lambda row: row[1].id, right=True),
    Column("USER", lambda row: row[0]),
    Column("STATE", lambda row: row[1].state),
    Column("SIZE", lambda row: format_size(row[1].bytes), right=True),
    Column("NAME", lambda row: row[1].name),
]


@click.command()
@json_option
def storage(as_json: bool) -> None:
    """Show how much you keep on the server, and the 20 jobs that hold most of it.

    Files that were sent or collected count, and so do the records of jobs and their tasks. An
    admin sees every user.

    \b
    Examples:
      slacktide storage
    """
    users = open_client().storage()
    if as_json:
        print_json(users)
        return
    print_table(_COLUMNS, ((held.user, job) for held in users for job in held.largest_jobs))
    sys.stdout.flush()
    for held in users:
        size, quota = format_size(held.bytes), format_size(held.quota_bytes)
        remark(f"{held.user} keeps {size} of a quota of {quota}.")


@click.command()
@job_arguments
def delete(job_ids: tuple[int, ...]) -> None:
    """Delete jobs that have ended, with their files and environments, to free their room.

    This cannot be undone. Such a job can no longer be looked up, downloaded or retried, but
    `slacktide usage` still counts it. Its logs stay on their nodes until they age out.

    \b
    Examples:
      slacktide download 7 && slacktide delete 7
    """
    connection, ids = open_connection(), list(dict.fromkeys(job_ids))
    # One mistyped id leaves all of the jobs as they were.
    for status in batches.statuses(connection, ids) if len(ids) > 1 else ():
        if not status.state.ended:
            raise Refused(f"job {status.id} has not ended: wait for it, or cancel it first")
    for job in ids:
        Job(connection, job).delete()
        remark(f"job {job}: deleted")
