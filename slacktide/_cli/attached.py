"""Defines `exec`, which ties a command inside a task to this process's streams and signals."""

import contextlib
import signal
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from types import FrameType

import click

from slacktide._cli.arguments import input_option, job_argument, terminal_option
from slacktide._cli.output import remark
from slacktide._cli.streams import write_all
from slacktide._cli.terminal import (
    EscapeWatch,
    hint_at_unread_input,
    lent_terminal,
    tell,
    terminal_size,
    terminal_variables,
)
from slacktide._client.task_process import TaskAddress, TaskProcess, connect_for_job
from slacktide._host.startup import stays_ignored
from slacktide._rpc.connection import Connection
from slacktide.errors import SlacktideError

# As with ssh, so that it is not taken for one of the command's usual codes.
_OWN_FAILURE = 255
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


class _HungUp(BaseException):
    pass


def attach(
    connection: Connection,
    address: TaskAddress,
    command: Sequence[str] | None,
    *,
    env: Mapping[str, str] | None = None,
    clear_env: bool = False,
    cwd: str = "",
    stdin: bool = True,
    tty: bool = False,
) -> TaskProcess:
    """A process that has this one's standard streams."""
    return TaskProcess(
        connection,
        address,
        command,
        env={**(terminal_variables() if tty else {}), **(env or {})},
        clear_env=clear_env,
        cwd=cwd,
        stdin=0 if stdin or tty else None,
        stdout=partial(write_all, 1),
        stderr=partial(write_all, 2),
        terminal=terminal_size() if tty else None,
        on_input=EscapeWatch() if tty else None,
        on_notice=tell,
    )


def run_attached(
    connection: Connection,
    address: TaskAddress,
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    clear_env: bool = False,
    cwd: str = "",
    stdin: bool = True,
    tty: bool = False,
) -> int:
    """Returns the exit code."""
    process = attach(
        connection, address, command, env=env, clear_env=clear_env, cwd=cwd, stdin=stdin, tty=tty
    )

    def pass_on(number: int, _frame: FrameType | None) -> None:
        # One that cannot be reached must not keep its caller from leaving.
        if number in _ENDING and (tty or number == signal.SIGHUP or not process.is_running):
            raise _HungUp(number)
        process.send_signal(number)

    try:
        with process, contextlib.ExitStack() as stack:
            for number in _PASSED_ON:
                if not stays_ignored(number, has_terminal=tty):
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
            if tty and process.wait_for_start():
                stack.enter_context(lent_terminal(process.resize))
            ended = process.wait()
    except _HungUp as hung_up:
        return 128 + int(hung_up.args[0])
    assert ended
    if ended.detail:
        tell(ended.detail)
    return ended.code


@click.command("exec")
@job_argument
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--stage", metavar="NAME", default="", help="The task's stage.")
@click.option(
    "--task", metavar="N", type=click.IntRange(0, 2**63), help="The task, if several run."
)
@click.option("--node", metavar="NAME", default="", help="The node, of a task that has several.")
@input_option
@terminal_option
def exec(
    job_id: int,
    command: tuple[str, ...],
    stage: str,
    task: int | None,
    node: str,
    stdin: bool,
    tty: bool,
) -> None:
    """Run a command inside a running task, with its account, folder, variables, limits and GPUs.

    It is frozen, counted and ended with the task. The exit code is the command's, or 255 if it
    could not be started there or was lost. Within a task, this needs no login for that task's job.

    \b
    Examples:
      slacktide exec 7 -- nvidia-smi
      slacktide exec 7 --task 12 -t -- bash
      slacktide exec 7 -- tar -c results | tar -x
    """
    if not (stdin or tty):
        hint_at_unread_input()
    try:
        with contextlib.closing(connect_for_job(job_id)) as connection:
            connection.on_outage = tell
            address = TaskAddress(job_id, stage, task, node)
            sys.exit(run_attached(connection, address, command, stdin=stdin, tty=tty))
    except SlacktideError as error:
        remark(f"error: {error}")
        sys.exit(_OWN_FAILURE)
