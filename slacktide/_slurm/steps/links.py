"""Starts a step's runners: as a child on this node, and through the server on any other."""

import base64
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from slacktide._cli.streams import write_all
from slacktide._slurm.steps.messages import SlurmStep, StepChannel
from slacktide._slurm.steps.runner import STEP_VARIABLE, in_background
from slacktide.errors import SlacktideError

if TYPE_CHECKING:
    from slacktide._client.task_process import TaskAddress
    from slacktide._rpc.connection import Connection

_RUNNER = ("-EP", "-m", "slacktide._slurm.steps")
_REMOTE_RUNNER = ("/bin/bash", "-pc", 'exec "$SLACKTIDE_PYTHON" "$@"', "srun", *_RUNNER)


class RunnerLink(NamedTuple):
    """This is srun's hold on one runner."""

    channel: StepChannel
    # Waits for the runner's end, and returns any cause that is known.
    wait: Callable[[], object]


def start_runner(node: str) -> RunnerLink:
    if node != os.environ.get("SLACKTIDE_NODE", ""):
        return _start_remote(node)
    child = subprocess.Popen(
        [sys.executable, *_RUNNER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin
    assert child.stdout

    def wait() -> None:
        child.wait()

    return RunnerLink(StepChannel(child.stdout, child.stdin), wait)


def run_on_a_terminal(step: SlurmStep) -> int:
    from slacktide._cli.attached import run_attached

    env = {STEP_VARIABLE: base64.b64encode(pickle.dumps(step)).decode()}
    address = _address(step.shares[0].node)
    return run_attached(_connection(), address, _REMOTE_RUNNER, env=env, tty=os.isatty(0))


def _start_remote(node: str) -> RunnerLink:
    from slacktide._client.task_process import TaskProcess

    (its_input, outgoing), (incoming, its_output) = os.pipe(), os.pipe()
    process = TaskProcess(
        _connection(),
        _address(node),
        _REMOTE_RUNNER,
        stdin=its_input,
        stdout=functools.partial(write_all, its_output),
        stderr=functools.partial(write_all, 2),
    )
    causes: list[object] = []

    def watch() -> None:
        try:
            causes.append((ending := process.wait()) and ending.detail)
        except SlacktideError as error:
            causes.append(str(error))
        os.close(its_output)
        # Whoever still writes to it must not be left blocked.
        while os.read(its_input, 2**16):
            pass

    in_background(watch)
    channel = StepChannel(os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb"))
    return RunnerLink(channel, causes.pop)


# A step on one node is spared the imports of these.
@functools.cache
def _connection() -> "Connection":
    from slacktide._client.task_process import connect_for_job

    return connect_for_job(int(os.environ["SLACKTIDE_JOB"]))


def _address(node: str) -> "TaskAddress":
    from slacktide._client.task_process import TaskAddress

    # Within a task, the stage and the index are the caller's own.
    return TaskAddress(int(os.environ["SLACKTIDE_JOB"]), node=node)
