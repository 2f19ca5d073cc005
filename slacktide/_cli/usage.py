"""Defines `usage`, which reports core-hours by user and queue."""

import csv
import sys
import time
from collections.abc import Iterable

import click

from slacktide._cli.arguments import open_connection
from slacktide._cli.output import Column, json_option, print_json, print_table, remark
from slacktide._client.usage import fetch_usage, parse_period
from slacktide._formats.text import printable
from slacktide.results import Usage

_COLUMNS: list[Column[Usage]] = [
    Column("USER", lambda row: row.user),
    Column("QUEUE", lambda row: row.queue),
    Column("CORE-HOURS", lambda row: f"{row.core_hours:.4f}", right=True),
    Column("RECENT", lambda row: f"{row.recent_share:.0%}", right=True),
]


@click.command()
@click.option(
    "--since", metavar="WHEN", help="The period's start. Default: 30 days before its end."
)
@click.option("--until", metavar="WHEN", help="Its end. A day is included whole. Default: now.")
@click.option("--user", metavar="NAME", help="Only this user.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@json_option
def usage(
    since: str | None, until: str | None, user: str | None, as_csv: bool, as_json: bool
) -> None:
    """Show core-hours by user and queue: the cores that tasks held, times how long they ran.

    Tasks that still run count, and so do attempts that failed or were thrown away. Time spent
    suspended does not. WHEN is a date, a time, a month, or how long ago. It is local unless it
    names a zone, and is rounded down to the minute.

    RECENT is the user's part of everybody's recent use, whatever the queue or period. It counts
    GPUs and memory too, and fades with time. Those with less go first.

    \b
    Examples:
      slacktide usage
      slacktide usage --since 7d --user ana
      slacktide usage --since 2026-03-01 --until 2026-03-31 --csv
      slacktide usage --since "last month" --until "last month"
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    period = parse_period(since, until)
    rows = [row for row in fetch_usage(open_connection(), period) if user in (None, row.user)]
    if as_json:
        print_json(rows)
    elif as_csv:
        print_csv(rows)
    else:
        print_table(_COLUMNS, rows)
        sys.stdout.flush()
        total = sum(row.core_hours for row in rows)
        end = "now" if period.until is None else _local(period.until)
        remark(f"{total:,.4f} core-hours in all, from {_local(period.since)} until {end}.")


def print_csv(rows: Iterable[Usage]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["user", "queue", "core_hours"])
    writer.writerows([_as_text(r.user), _as_text(r.queue), f"{r.core_hours:.6f}"] for r in rows)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _local(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at))
