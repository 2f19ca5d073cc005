"""srun runs tasks: as a step of the job that it is in or is given, or as a job of its own."""

import contextlib
import os
import select
import signal
from pathlib import Path

from slacktide._formats.slurm_jobs import SCRIPT_PID, SPOOL
from slacktide._formats.text import is_utf8
from slacktide._host.members import OF_ONE_NODE
from slacktide._slurm import environment, joining, unsupported, values
from slacktide._slurm.options import (
    Given,
    OptionParser,
    cause_of,
    from_variables,
    names,
    variables_named,
    warn,
)
from slacktide._slurm.request import HONOURED, MEMORY, SlurmRequest, interpret, merge
from slacktide._slurm.steps.start import check_terminal, needs_a_runner, run_step
from slacktide._slurm.steps.task import CannotRun
from slacktide.errors import InvalidInput, SlacktideError
from slacktide.spec import Interactive, OnShrink

# These concern a step's streams and its tasks' fates, and not the job that it is in.
_OF_A_STEP = "l|label u|unbuffered K|kill-on-bad-exit? W|wait= pty? mpi="
OPTIONS = OptionParser(
    "srun [OPTIONS] COMMAND...",
    f"{HONOURED} {_OF_A_STEP} overlap exact E|preserve-env r|relative= jobid=",
    f"{unsupported.OF_BOTH} {unsupported.OF_SRUN}",
)
# What the srun within a job of srun's own is told. The rest shapes the job.
_PASSED_IN = (
    *names(_OF_A_STEP),
    *("input", "output", "error", "open-mode", "distribution", "gpus-per-task", "overcommit"),
)
_STEP_VARIABLES = {
    **variables_named(
        "SLURM",
        """distribution wait open-mode overlap overcommit gpus-per-task cpu-bind gpu-bind mem-bind
        gpu-freq prolog epilog task-prolog task-epilog bcast""",
    ),
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_CONTAINER": "container",
    "SLURM_CPU_FREQ_REQ": "cpu-freq",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_LABELIO": "label",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_STDERRMODE": "error",
    "SLURM_WORKING_DIR": "chdir",
    "SLURM_REMOTE_CWD": "chdir",
}
# Within a job, these describe that job.
_JOB_VARIABLES = {
    **variables_named(
        "SLURM",
        """account clusters constraint core-spec cpus-per-gpu dependency exclusive gpus
        gpus-per-node gres gres-flags immediate job-name mem-per-cpu mem-per-gpu network
        ntasks ntasks-per-gpu ntasks-per-node partition power qos reservation signal thread-spec
        threads-per-core""",
    ),
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_TIMELIMIT": "time",
    "SLURM_NNODES": "nodes",
    "SLURM_BURST_BUFFER": "bb",
}


def main(arguments: list[str]) -> int:
    in_slurm_job = SPOOL in os.environ or environment.ALLOCATION in os.environ
    # Any task that spans nodes has them for its launcher, so there srun starts a step.
    in_other_gang = "SLACKTIDE_NODES" in os.environ and not in_slurm_job
    if os.environ.pop(joining.JOINING, None) or in_other_gang:
        joining.join_job()
    try:
        return _run(arguments)
    except (CannotRun, BrokenPipeError):
        raise
    except (SlacktideError, OSError) as error:
        # A job that the script submits, or a process on another node, may inherit the variable.
        *place, script = os.environ.get(SCRIPT_PID, "").split(" ")
        if place != [os.environ.get(f"SLACKTIDE_{name}") for name in ("JOB", "NODE")]:
            raise
        # Few scripts check, and one that went on would end as COMPLETED with its work undone.
        warn([cause_of(error), "this step could not run, so the job is ended"], "error")
        os.kill(int(script), signal.SIGKILL)
        return 1


def _run(arguments: list[str]) -> int:
    flags, command = OPTIONS.parse(arguments)
    if not command:
        raise InvalidInput("No command given to execute.")
    spool = os.environ.get(SPOOL)
    job = flags.pop("jobid", "") or os.environ.get(environment.ALLOCATION)
    if job and not (spool and job == os.environ.get("SLURM_JOB_ID")):
        return _run_in_job(job, flags, command)
    if spool:
        # Steps share their job's memory.
        flags = {name: value for name, value in flags.items() if name not in MEMORY}
    variables = _STEP_VARIABLES if spool else _STEP_VARIABLES | _JOB_VARIABLES
    defaults = from_variables(variables, os.environ)
    if flags.keys() & {"gres", "gpus", "gpus-per-node"}:
        defaults.pop("gpus-per-task", None)
    given = merge([defaults, flags])
    if spool:
        return run_step(given, command, Path(spool))
    return _run_as_job(interpret(given), command)


def _spelled(given: Given) -> list[str]:
    return [
        f"--{name}={value}" if value or OPTIONS.takes_value(name) else f"--{name}"
        for name, value in given.items()
    ]


def _run_in_job(text: str, flags: Given, command: list[str]) -> int:
    """Starts another srun on the job's first node."""
    # A step is spared these imports.
    from slacktide._cli.attached import run_attached
    from slacktide._client.task_process import TaskAddress, connect_for_job
    from slacktide._slurm import launch

    job, index = values.parse_job_id(text)
    if index and not index.isdecimal():
        raise InvalidInput("--jobid takes one job, or one task of an array")
    if not all(map(is_utf8, (*command, *flags.values(), os.getcwd()))):
        raise InvalidInput("an argument or the folder is not UTF-8: rename or convert it")
    env = {
        name: value
        for name, value in environment.without_other_jobs(os.environ).items()
        if is_utf8(name + value) and not OF_ONE_NODE.fullmatch(name)
    }
    return run_attached(
        connect_for_job(job),
        TaskAddress(job, index=int(index) if index else None),
        launch.joining_command([*_spelled(flags), "--", *command]),
        env=env,
        cwd=os.getcwd(),
        stdin=_has_input(flags),
        tty="pty" in flags and os.isatty(0),
    )


def _run_as_job(request: SlurmRequest, command: list[str]) -> int:
    from slacktide._cli.foreground import run_in_foreground
    from slacktide._client.client import connect
    from slacktide._slurm import launch

    given = request.given
    if "pty" in given:
        check_terminal(request.tasks, command)
    interactive = None
    runs_again = request.on_shrink is OnShrink.RESTART or request.checkpoint not in (None, "none")
    if os.isatty(0) and "pty" in given:
        interactive = Interactive.TERMINAL
    elif _has_input(given) and _is_input_meant(given, runs_again):
        if runs_again:
            raise InvalidInput(
                "a job that is given input cannot start again or move: give --input=none, "
                "or drop --checkpoint and --on-shrink"
            )
        interactive = Interactive.INPUT
    options = None
    if request.tasks > 1 or needs_a_runner(given, command):
        passed = {name: value for name, value in given.items() if name in _PASSED_IN}
        options = _spelled({"ntasks": str(request.tasks), "export": "ALL"} | passed)
    connection = connect()
    submission = launch.submission(connection, request, None, command, options)
    return run_in_foreground(connection, submission, interactive)


def _is_input_meant(given: Given, runs_again: bool) -> bool:
    """A job that has input can never start over, which is too much to pay for none."""
    if os.isatty(0):
        return "input" in given or not runs_again
    source = select.poll()
    source.register(0, select.POLLIN)
    # That alone is a pipe which was closed with nothing in it.
    return source.poll(0) != [(0, select.POLLHUP)]


def _has_input(given: Given) -> bool:
    source = given.get("input", "").lower()
    if source not in ("", "all") and not source.isdecimal():
        return False
    if os.isatty(0):
        # To read its terminal would stop an srun that is in the background.
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
        return True
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))
