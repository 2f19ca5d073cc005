"""srun, for one task: a job of its own, or a step of the job that it is called in."""

import itertools
import os
import signal
import stat
import sys
from pathlib import Path
from typing import NoReturn

from slacktide._slurm import environment
from slacktide._slurm.options import Given, Options, launchers_folder, names, warn
from slacktide._slurm.request import HONOURED, NOT_LISTED, Request, interpret, merge
from slacktide.errors import InvalidInput

# These say how tasks share a node or find each other, which means nothing for one task.
_MOOT = """
    cpu-bind= cpu_bind= mpi= exact overlap whole u|unbuffered K|kill-on-bad-exit? W|wait=
    E|preserve-env X|disable-status quit-on-interrupt r|relative= resv-ports? slurmd-debug=
"""
_REFUSED = """
    pty? multi-prog jobid= het-group= bcast? prolog= epilog= task-prolog= task-epilog= I|immediate?
"""
OPTIONS = Options("srun [OPTIONS] COMMAND...", HONOURED, f"{NOT_LISTED} {_MOOT} {_REFUSED} l|label")


def main(arguments: list[str]) -> int:
    flags, command = OPTIONS.parse(arguments)
    if not command:
        raise InvalidInput("No command given to execute.")
    if spool := os.environ.get(environment.SPOOL):
        flags = _within_job(flags)
    if refused := [name for name in names(_REFUSED) if name in flags]:
        raise InvalidInput(f"--{refused[0]} is not supported: srun runs one task, with no terminal")
    request = interpret(merge([flags]))
    if request.tasks > 1:
        raise InvalidInput(
            f"this would start {request.tasks} tasks, and srun starts only one here: "
            "give it -n 1, or use an array or mpirun"
        )
    if "label" in flags:
        warn(["no effect on Slacktide: --label"])
    if spool:
        _become_step(request, command, Path(spool))
    return _run_as_job(request, command)


def _within_job(flags: Given) -> Given:
    """Without those that only name the job's own node, or share out what it has."""
    own = {"nodelist": os.environ.get("SLURMD_NODENAME"), "jobid": os.environ.get("SLURM_JOB_ID")}
    kept = {
        name: value
        for name, value in flags.items()
        if name not in ("exclusive", "mem", "mem-per-cpu", "mem-per-gpu") and value != own.get(name)
    }
    return {"ntasks": os.environ.get("SLURM_NTASKS", "1"), **kept}


def _run_as_job(request: Request, command: list[str]) -> int:
    # A step is spared these imports.
    from slacktide._cli.foreground import run_in_foreground
    from slacktide._client import connect
    from slacktide._slurm import launch

    if "input" not in request.given and _has_input():
        warn(["the task does not get standard input: name a file with --input"])
    connection = connect()
    return run_in_foreground(connection, launch.submission(connection, request, None, command))


def _has_input() -> bool:
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(0).st_mode)


def _become_step(request: Request, command: list[str], spool: Path) -> NoReturn:
    given = request.given
    warn(request.warnings)
    warn(f"a step has no --{name} of its own" for name in ("time", "signal") if name in given)
    env = environment.exported(given.get("export", ""), os.environ, launchers_folder())
    env |= environment.step_variables(_register(spool))
    env |= {environment.SPOOL: str(spool), "SLURM_TASK_PID": str(os.getpid())}
    env["SLURM_STEP_NODELIST"] = env["SLURMD_NODENAME"] = os.environ.get("SLURMD_NODENAME", "")
    if "cpus-per-task" in given:
        env["SLURM_CPUS_PER_TASK"] = given["cpus-per-task"]
    if given.get("chdir"):
        os.chdir(given["chdir"])
        env["PWD"] = os.getcwd()
    _redirect(request, env)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidInput(f"cannot run {command[0]!r}: {cause}") from None


def _register(spool: Path) -> int:
    """Take the next step number, and leave our id where --signal will look for it."""
    try:
        for step in itertools.count(len(list(spool.glob("step-*")))):
            try:
                with (spool / f"step-{step}").open("x") as file:
                    file.write(str(os.getpid()))
                break
            except FileExistsError:
                continue
    except FileNotFoundError:
        # The job is being stopped, and this step is part of its clearing up.
        return 0
    return step


def _redirect(request: Request, env: dict[str, str]) -> None:
    def variable(names: tuple[str, ...], default: str, digits: int) -> str:
        return next((env[name] for name in names if name in env), default).zfill(digits)

    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if request.append else os.O_TRUNC)
    for option, streams in (("input", [0]), ("output", [1, 2]), ("error", [2])):
        if (pattern := request.given.get(option, "all")).lower() in ("all", "0", ""):
            continue
        path = environment.fill_pattern(pattern, str, variable)
        flags = os.O_RDONLY if option == "input" else writing
        opened = os.open(os.devnull if pattern.lower() == "none" else path, flags, 0o666)
        for stream in streams:
            os.dup2(opened, stream)
