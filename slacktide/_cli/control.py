"""Defines the commands that change a job."""

import sys
from collections.abc import Callable, Iterator

import click

from slacktide._cli.arguments import (
    JOB_ID,
    Command,
    job_argument,
    job_arguments,
    open_client,
    open_connection,
    stage_option,
    state_option,
    task_option,
)
from slacktide._cli.follow import wait_for
from slacktide._cli.output import remark, warn
from slacktide._client import batches
from slacktide._client.selection import cancel_listed, set_held
from slacktide._formats.signals import signal_name
from slacktide._formats.units import counted
from slacktide.errors import Refused

_MOST_JOBS_NAMED = 20


def _filter(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    """Click would keep the last of two, and drop a condition that the user gave."""

    def one(_ctx: click.Context, _param: click.Parameter, given: tuple[str, ...]) -> str | None:
        if len(set(given)) > 1:
            raise click.BadParameter("give it only once")
        return given[0] if given else None

    return click.option(flag, metavar=metavar, help=help, multiple=True, callback=one)


def _set_held(job_ids: tuple[int, ...], *, held: bool) -> Iterator[int]:
    """One mistyped id leaves all of the jobs as they were."""
    connection, ids = open_connection(), list(dict.fromkeys(job_ids))
    if len(ids) > 1:
        batches.statuses(connection, ids)
    return set_held(connection, ids, held=held)


@click.command()
@click.argument("job_ids", metavar="[ID]...", type=JOB_ID, nargs=-1)
@stage_option
@task_option
@_filter("--name", "NAME", "Your jobs with this whole name.")
@_filter("--queue", "QUEUE", "Your jobs in this queue, or below it.")
@_filter("--node", "NODE", "Your tasks that are on this node now.")
@state_option("jobs")
@_filter("--user", "NAME", "This user's jobs, instead of yours.")
@click.option("--all-users", is_flag=True, help="Everybody's jobs that match, not only yours.")
def cancel(
    job_ids: tuple[int, ...],
    stage: str | None,
    task: str | None,
    states: list[str],
    all_users: bool,
    **filters: str | None,
) -> None:
    """Stop jobs, or some of their tasks, with every process that they started.

    Give their ids, or options that they must all match. `slacktide jobs` takes the same ones, so
    you can look first.

    \b
    Examples:
      slacktide cancel 7 8
      slacktide cancel 7 --stage map --task 50-100
      slacktide cancel --name sweep --state pending
    """
    selects = all_users or states or any(value is not None for value in filters.values())
    if bool(job_ids) == bool(selects):
        click.get_current_context().fail("give either jobs' ids, or options that select jobs")
    if job_ids:
        lost = cancel_listed(open_connection(), job_ids, stage, task)
    elif stage is not None or task is not None:
        click.get_current_context().fail("--stage and --task go with jobs' ids")
    elif not (lost := open_client().cancel(None, state=states, all_users=all_users, **filters)):
        whose = "job" if all_users or filters["user"] else "job of yours"
        remark(f"no unfinished {whose} matches, so nothing was cancelled")
    if len(lost) > _MOST_JOBS_NAMED:
        jobs = counted(sum(map(bool, lost.values())), "job")
        remark(f"cancelled {counted(sum(lost.values()), 'task')} of {jobs}")
        return
    for job in dict.fromkeys(job_ids) or sorted(lost):
        tasks = lost[job]
        outcome = f"cancelled {counted(tasks, 'task')}" if tasks else "nothing left to cancel"
        remark(f"job {job}: {outcome}")


@click.command()
@job_argument
@click.argument("name", metavar="SIGNAL")
@stage_option
@task_option
def signal(job_id: int, name: str, stage: str | None, task: str | None) -> None:
    """Send a signal to every process of a job's running tasks.

    A suspended task gets it when it resumes, and one that has not started does not get it. It
    exits 1 if no task got it.

    \b
    Examples:
      slacktide signal 7 USR1
      slacktide signal 7 TERM --stage train --task 3
    """
    if not (tasks := open_client().job(job_id).signal(name, stage=stage, task=task)):
        which = "such task" if stage or task else "task"
        raise Refused(f"job {job_id} has no {which} running: see `slacktide status {job_id}`")
    remark(f"job {job_id}: sent {signal_name(name)} to {counted(tasks, 'task')}")


@click.command()
@job_argument
@stage_option
@task_option
@click.option("--each-row", metavar="SHEET", help="Corrected values for the rows of those tasks.")
@click.option("--cores", metavar="N", help="New cores for each task.")
@click.option("--memory", metavar="SIZE", help="New memory for each task, like 8G.")
@click.option("--time-limit", metavar="TIME", help="A new time limit, like 4h.")
@click.option("--wait", is_flag=True, help="Wait for the job, and exit 0 only if it succeeds.")
def retry(job_id: int, wait: bool, **changes: str | None) -> None:
    """Rerun only the tasks that did not succeed, and revive what depended on them.

    \b
    Examples:
      slacktide retry 7
      slacktide retry 7 --memory 16G --wait
      slacktide retry 7 --stage align --task 3,8
      slacktide retry 7 --each-row fixed.csv
    """
    job = open_client().job(job_id)
    retried = job.retry(**changes)
    revived = ", ".join(map(str, retried.revived_jobs))
    remark(
        f"job {job.id}: retrying {counted(retried.tasks, 'task')}"
        + (f"; revived the jobs that depend on it: {revived}" if revived else "")
    )
    warn(retried.warnings)
    if wait:
        sys.exit(wait_for([job]))


@click.command()
@job_argument
@click.option("--name", metavar="NAME", help="A new name.")
@click.option("--queue", metavar="QUEUE", help="Move a job that waits to this queue.")
@click.option("--begin", metavar="WHEN", help="Start no sooner than this, like 22:00, 2h or now.")
@stage_option
@click.option("--cores", metavar="N", help="New cores for each task that waits.")
@click.option("--memory", metavar="SIZE", help="New memory for each task that waits, like 8G.")
@click.option("--time-limit", metavar="TIME", help="A new limit, or none, also for running tasks.")
def update(job_id: int, **changes: str | None) -> None:
    """Change a job that has not ended, within the rules of its queue.

    A time limit is the whole of a task's run time, with what it has used already.

    \b
    Examples:
      slacktide update 7 --cores 4 --memory 16G --queue long
      slacktide update 7 --stage train --time-limit 12h
    """
    job = open_client().job(job_id)
    job.update(**changes)
    remark(f"job {job.id}: updated")
    warn(job.warnings)


@click.command()
@job_arguments
def hold(job_ids: tuple[int, ...]) -> None:
    """Start no more tasks of a job until it is released. Those that run go on.

    \b
    Examples:
      slacktide hold 7
    """
    for job in _set_held(job_ids, held=True):
        remark(f"job {job}: held until `slacktide release {job}`")


@click.command()
@job_arguments
def release(job_ids: tuple[int, ...]) -> None:
    """Let a held job start tasks again.

    \b
    Examples:
      slacktide release 7
    """
    for job in _set_held(job_ids, held=False):
        remark(f"job {job}: released")


@click.command()
@job_argument
@click.argument("level", metavar="N", type=int)
def priority(job_id: int, level: int) -> None:
    """Set a job's priority, from 1 to 5, the most urgent.

    A job at 3 or above that finds no room suspends tasks of lower priority.

    \b
    Examples:
      slacktide priority 7 5
    """
    remark(f"job {job_id}: priority {open_client().job(job_id).set_priority(level).priority}")
