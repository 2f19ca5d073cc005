"""Defines `wait` and `logs`, which follow a job as it runs."""

import sys
from collections.abc import Sequence
from itertools import chain, islice

import click

from slacktide._cli import summary
from slacktide._cli.arguments import (
    job_argument,
    job_arguments,
    open_client,
    stage_option,
    task_option,
)
from slacktide._cli.lost_work import checkpoint_advice
from slacktide._cli.output import remark, tally
from slacktide._cli.streams import StandardStreams
from slacktide._client import batches
from slacktide._client.job import Job
from slacktide.errors import NotFound
from slacktide.results import TaskStatus
from slacktide.spec import JobState, TaskState

FAILURES = (TaskState.FAILED, TaskState.LOST)
_FAILURES_SHOWN = 3
_SUMMARIES_SHOWN = 5
# Each takes several calls, and nobody reads a thousand.
_JOBS_EXPLAINED = 20


@click.command()
@job_arguments
def wait(job_ids: tuple[int, ...]) -> None:
    """Wait for jobs to end, and exit 0 only if all of them succeeded.

    It rides out a restart of the server. Ctrl-C stops the waiting, not the jobs.

    \b
    Examples:
      slacktide wait 7
      slacktide wait 7 8 9 && echo done
    """
    client = open_client()
    sys.exit(wait_for([client.job(job_id) for job_id in dict.fromkeys(job_ids)]))


def wait_for(jobs: Sequence[Job]) -> int:
    """Returns the exit code."""
    connection = jobs[0]._connection
    # An unknown id must not come to light only after hours of waiting for the others.
    statuses = batches.statuses(connection, [job.id for job in jobs])
    if sys.stderr.isatty() and not all(status.state.ended for status in statuses):
        from slacktide._cli.progress import show_progress

        show_progress(jobs, statuses)
    unended = [status.id for status in statuses if not status.state.ended]
    ends = {end.id: end for end in (*statuses, *batches.wait_all(connection, unended, None))}
    failed = [job for job in jobs if ends[job.id].state is not JobState.SUCCEEDED]
    for place, job in enumerate(failed):
        ending = "failed" if ends[job.id].state is JobState.FAILED else "was cancelled"
        remark(f"job {job.id} {ending} (tasks: {tally(ends[job.id].counts)})")
        if place < _JOBS_EXPLAINED:
            _explain_failure(job)
    succeeded = [end for end in ends.values() if end.state is JobState.SUCCEEDED]
    if len(succeeded) > _SUMMARIES_SHOWN:
        remark(f"{len(succeeded):,} jobs succeeded")
    else:
        for line in chain.from_iterable(map(summary.summary, succeeded)):
            remark(line)
    if advice := checkpoint_advice(max(ends.values(), key=lambda end: end.wasted_core_seconds)):
        remark(f"note: {advice}")
    return 1 if failed else 0


def _explain_failure(job: Job) -> None:
    failures = list(islice(job.tasks(state=FAILURES), _FAILURES_SHOWN))
    for task in failures or islice(job.tasks(state=TaskState.CANCELLED), 1):
        remark(f"  {describe_task(task)}")
        if file := task.stderr_file or task.stdout_file:
            remark(f"    its output is in {file}")
    if failures:
        told = (why for why in job.why().explanations if why.state in FAILURES and why.remedy)
        for remedy in islice(dict.fromkeys(why.remedy for why in told), _FAILURES_SHOWN):
            remark(f"Remedy: {remedy}")


def describe_task(task: TaskStatus) -> str:
    cause = task.detail or task.reason
    return f"{task.stage} {task.index} {task.state}" + (f": {cause}" if cause else "")


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the tasks have ended.")
@stage_option
@task_option
@click.option(
    "--attempt", metavar="N", type=int, help="Read this attempt, counted from 1, not the latest."
)
def logs(
    job_id: int, follow: bool, stage: str | None, task: str | None, attempt: int | None
) -> None:
    """Print what a job's tasks wrote, task after task.

    Their standard output goes to standard output, byte for byte, and all else to standard error.
    With -f, the lines of tasks that run at the same time come as they are written. If a part
    of the output is missing, it prints what there is and exits 1.

    \b
    Examples:
      slacktide logs 7 -f
      slacktide logs 7 --stage map --task 3
    """
    job = open_client().job(job_id)
    status = job.status()
    check_picks_a_task(job, stage, task)
    several, streams = sum(status.counts.values()) > 1, StandardStreams()
    if (
        follow
        and attempt is None
        and next(islice(job.tasks(stage=stage, task=task), 1, None), None)
    ):
        chunks = job._logs_as_written(stage, task, streams.only_shows)
    else:
        chunks = job._logs_in_order(
            stage, task, attempt, follow=follow, take_back=streams.take_back
        )
    current = None
    for chunk in chunks:
        if several and current != (chunk.stage, chunk.index):
            remark(f"==> {chunk.stage} {chunk.index} <==")
        current = chunk.stage, chunk.index
        streams.write(chunk)
    if current is None and sys.stderr.isatty():
        remark(f"no output; job {job_id} is {job.status().state}")


def check_picks_a_task(job: Job, stage: str | None, task: str | None) -> None:
    if task and not next(job.tasks(stage=stage, task=task), None):
        raise NotFound(f"job {job.id} has no task {task}: `slacktide status {job.id}` lists them")
