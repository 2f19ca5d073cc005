"""Ties a job to the terminal, as a local command is."""

import contextlib
import itertools
import signal
import threading
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING

from slacktide._cli.download import bring_back
from slacktide._cli.follow import FAILURES, describe_task
from slacktide._cli.lost_work import checkpoint_advice
from slacktide._cli.output import remark, warn
from slacktide._cli.streams import StandardStreams
from slacktide._cli.summary import summary
from slacktide._client.client import send
from slacktide._client.job import Job
from slacktide._formats.job_rules import check_job
from slacktide._host.startup import stays_ignored
from slacktide._rpc.connection import Connection
from slacktide._submit.prepare import Submission
from slacktide._submit.upload import send_files
from slacktide.errors import IncompleteOutput, InvalidInput, Refused, SlacktideError
from slacktide.results import Explanation
from slacktide.spec import Checkpoint, Interactive, JobSpec, JobState, OnShrink, TaskState

# Most runs have no console, and start sooner without its modules.
if TYPE_CHECKING:
    from slacktide._client.task_process import TaskProcess

_QUIET_SECONDS = 2
_CANCEL_SECONDS = 15
_WAITING = (TaskState.BLOCKED, TaskState.PENDING, TaskState.SUSPENDED)
# The reasons of a task that counts as running and gets nowhere. They are rare, so seldom sought.
_STUCK = ("hung_path", "storage")
_TURNS_WHILE_RUNNING = 5


class _Interrupted(BaseException):
    pass


class _Signals:
    """This handler holds the first signal back until there is a job's id to cancel."""

    def __init__(self, has_terminal: bool) -> None:
        self.received = 0
        self._armed = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or not stays_ignored(number, has_terminal=has_terminal):
                signal.signal(number, self._handle)

    def arm(self) -> None:
        self._armed = True
        if self.received:
            raise _Interrupted

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.received:
            raise KeyboardInterrupt
        self.received = number
        if self._armed:
            raise _Interrupted


def run_in_foreground(
    connection: Connection, submission: Submission, interactive: Interactive | None = None
) -> int:
    """Returns the exit code."""
    spec = _as_interactive(submission.spec, interactive) if interactive else submission.spec
    # Before signals are held back, so that Ctrl-C ends a long upload.
    spec = replace(send_files(connection, spec), streamed=True)
    signals = _Signals(interactive is Interactive.TERMINAL)
    job = send(connection, replace(submission, spec=spec))
    finished, console = threading.Event(), None
    try:
        signals.arm()
        warn(job.warnings)
        threading.Thread(target=_explain_waits, args=(job, finished), daemon=True).start()
        if interactive:
            console = _open_console(connection, job, interactive)
        if console and interactive is Interactive.TERMINAL:
            is_whole = _use_terminal(console, finished)
        else:
            is_whole = _pass_on_output(job)
            if console:
                # This raises if the input could not be read. The job says why else it ended.
                with contextlib.suppress(SlacktideError):
                    console.wait(0)
        code = _exit_code(job)
        bring_back(job, spec)
        return code or (0 if is_whole else 1)
    except _Interrupted:
        finished.set()
        _cancel(job)
        return 128 + signals.received
    except OSError:
        # Nobody reads the output any more.
        job.cancel()
        raise
    finally:
        finished.set()
        if console:
            console.close()


def _as_interactive(spec: JobSpec, kind: Interactive) -> JobSpec:
    """Input that has been read cannot be read again, so the task never starts over."""
    first = spec.stages[0]
    if first.retries or first.on_shrink is OnShrink.RESTART:
        raise InvalidInput(
            "an interactive task never starts over: drop --retries and --on-shrink restart"
        )
    stage = replace(
        first,
        interactive=kind,
        at_most_once=True,
        on_shrink=OnShrink.SUSPEND,
        checkpoint=first.checkpoint or Checkpoint.NONE,
    )
    if kind is Interactive.TERMINAL:
        from slacktide._cli.terminal import terminal_size, terminal_variables

        env = {**terminal_variables(), **stage.env}
        stage = replace(stage, terminal_size=tuple(terminal_size()), env=env)
    check_job(spec := replace(spec, stages=(stage, *spec.stages[1:])))
    return spec


def _open_console(connection: Connection, job: Job, kind: Interactive) -> "TaskProcess":
    from slacktide._cli.attached import attach
    from slacktide._client.task_process import TaskAddress, TaskProcess

    if kind is Interactive.TERMINAL:
        return attach(connection, TaskAddress(job.id), None, tty=True)
    return TaskProcess(connection, TaskAddress(job.id), None, stdin=0)


def _use_terminal(console: "TaskProcess", explained: threading.Event) -> bool:
    """Returns whether all the output was shown. Why a task never started, its job says."""
    from slacktide._cli.terminal import lent_terminal

    if not console.wait_for_start():
        with contextlib.suppress(Refused):
            console.wait()
        return False
    explained.set()
    try:
        with lent_terminal(console.resize):
            console.wait()
    except Refused as error:
        remark(f"error: {error}")
        return False
    return True


def _pass_on_output(job: Job) -> bool:
    streams = StandardStreams()
    try:
        for chunk in job._logs_in_order(follow=True, take_back=streams.take_back):
            streams.write(chunk)
    except IncompleteOutput as error:
        remark(f"error: {error}")
        return False
    return True


def _cancel(job: Job) -> None:
    job.cancel()
    # The terminal may be gone, and a node that is away stops the task when it returns.
    with contextlib.suppress(OSError):
        remark(f"cancelling job {job.id}")
        job.wait(_CANCEL_SECONDS)


def _exit_code(job: Job) -> int:
    status = job.wait()
    if advice := checkpoint_advice(status):
        remark(f"note: {advice}")
    if status.state is JobState.SUCCEEDED:
        for line in summary(status, quiet=True):
            remark(line)
        return 0
    task = next(job.tasks(state=FAILURES), None) or next(job.tasks(state="cancelled"), None)
    if task is None:
        return 1
    # A plain exit code speaks for itself, as it would in a shell.
    if sum(status.counts.values()) > 1 or task.reason not in (None, "exit_code"):
        remark(f"job {job.id}: {describe_task(task)}")
    return task.exit_code or 1


def _explain_waits(job: Job, finished: threading.Event) -> None:
    said = None
    with contextlib.suppress(SlacktideError, OSError):
        for turn in itertools.count(1):
            if finished.wait(_QUIET_SECONDS):
                return
            runs = TaskState.RUNNING in job.status().counts
            if runs and turn % _TURNS_WHILE_RUNNING:
                continue
            waits = (
                each
                for each in job.why().explanations
                if each.reason in _STUCK or (each.state in _WAITING and not runs)
            )
            wait = max(waits, key=_importance, default=None)
            if wait and (wait.state, wait.reason) != said and not finished.is_set():
                said = wait.state, wait.reason
                remark(f"job {job.id} is {wait.state}: {wait.summary}")
                if wait.remedy:
                    remark(f"  {wait.remedy}")


def _importance(wait: Explanation) -> int:
    return _WAITING.index(wait.state) if wait.state in _WAITING else len(_WAITING)
