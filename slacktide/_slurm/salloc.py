"""salloc holds a job's nodes while a command runs here, whose srun starts steps on them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from slacktide._client.client import connect, send
from slacktide._client.job import Job
from slacktide._client.task_process import TaskAddress, TaskProcess
from slacktide._rpc.connection import Connection
from slacktide._slurm import environment, launch, unsupported
from slacktide._slurm.options import Given, OptionParser, from_variables, variables_named, warn
from slacktide._slurm.request import HONOURED, interpret, merge
from slacktide._slurm.script import Script
from slacktide.errors import Refused, SlacktideError
from slacktide.spec import Interactive, TaskState

OPTIONS = OptionParser(
    "salloc [OPTIONS] [COMMAND...]", f"{HONOURED} no-shell", f"{unsupported.OF_BOTH} no-bell"
)
_VARIABLES = {
    **variables_named(
        "SALLOC",
        """account constraint cpus-per-gpu exclusive gpus gpus-per-node gpus-per-task gres
        mem-per-cpu mem-per-gpu overcommit partition qos reservation""",
    ),
    "SALLOC_MEM_PER_NODE": "mem",
    "SALLOC_TIMELIMIT": "time",
}
# The job lasts as long as its input does, so it ends even if salloc is killed.
_HOLDER = Script("#!/bin/sh\nexec cat\n")
_LASTING_HOLDER = Script("#!/bin/sh\nexec sleep 999999999\n")
_POLL_SECONDS = 0.1
# These describe a process on the job's first node, which the command is not.
_OF_A_TASK = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID"),
    *("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS"),
)


def main(arguments: list[str]) -> int:
    flags, command = OPTIONS.parse(arguments)
    name = {"job-name": "interactive"}
    fixed = {"no-requeue": "", "output": "none", "input": "", "checkpoint": "none"}
    given = merge([name, from_variables(_VARIABLES, os.environ), flags, fixed])
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    connection = connect()
    job = _submit(connection, given)
    try:
        _await_start(job, given)
        if "no-shell" in given:
            return 0
        its_input, lifeline = os.pipe()
        with TaskProcess(connection, TaskAddress(job.id), None, stdin=its_input) as holder:
            env = _variables(connection, job)
            threading.Thread(target=_report_end, args=(job,), daemon=True).start()
            code = _run(command or [os.environ.get("SHELL") or "/bin/sh"], env)
            _say(given, f"Relinquishing job allocation {job.id}")
            os.close(lifeline)
            while not holder.wait(_POLL_SECONDS):
                # A frozen job would not see the end of its input.
                if TaskState.SUSPENDED in job.status().counts:
                    job.cancel()
                    break
            return code
    except BaseException:
        job.cancel()
        raise


def _submit(connection: Connection, given: Given) -> Job:
    lasts = "no-shell" in given
    script = _LASTING_HOLDER if lasts else _HOLDER
    submission = launch.submission(connection, interpret(given), script, ["salloc"])
    if not lasts:
        stage = replace(submission.spec.stages[0], interactive=Interactive.INPUT)
        submission = replace(submission, spec=replace(submission.spec, stages=[stage]))
    job = send(connection, submission)
    warn(job.warnings)
    return job


def _await_start(job: Job, given: Given) -> None:
    turns = 0
    while (status := job.status()).started_at is None or TaskState.ASSIGNED in status.counts:
        if status.state.ended:
            raise Refused(f"job {job.id} ended before it began: see `slacktide why {job.id}`")
        if (turns := turns + 1) == 20:
            _say(given, f"job {job.id} queued and waiting for resources")
        time.sleep(_POLL_SECONDS * (1 if turns < 20 else 10))
    _say(given, f"Granted job allocation {job.id}")


def _variables(connection: Connection, job: Job) -> Mapping[str, str]:
    """Ours, and those that describe the job."""
    listing = bytearray()
    command = ["/usr/bin/env", "-0"]
    with TaskProcess(connection, TaskAddress(job.id), command, stdout=listing.extend) as process:
        process.wait()
    pairs = (entry.partition("=")[::2] for entry in os.fsdecode(bytes(listing)).split("\0"))
    return {
        **environment.without_other_jobs(os.environ),
        **{k: v for k, v in pairs if k.startswith("SLURM_") and k not in _OF_A_TASK},
        environment.ALLOCATION: str(job.id),
        # MPICH would give its ranks this host's GPUs. Its srun passes on the other variables.
        "HYDRA_ENV": "none",
    }


def _run(command: list[str], env: Mapping[str, str]) -> int:
    # The terminal's keys are for the command.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    child = subprocess.Popen(command, env=env)
    try:
        status = child.wait()
    except SystemExit:
        child.send_signal(signal.SIGHUP)
        raise
    return 128 - status if status < 0 else status


def _report_end(job: Job) -> None:
    with contextlib.suppress(SlacktideError, OSError):
        if job.wait().state != "succeeded":
            warn([f"Job allocation {job.id} has been revoked: see `slacktide why {job.id}`"])


def _say(given: Given, news: str) -> None:
    if "quiet" not in given:
        print(f"salloc: {news}", file=sys.stderr)
