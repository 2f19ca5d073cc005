"""srun runs one task, as a job of its own or as a step of the job that it is called in."""

import os
import stat
from pathlib import Path

from slacktide._slurm import environment, unsupported
from slacktide._slurm.options import Given, OptionParser, from_variables, variables_named
from slacktide._slurm.request import HONOURED, SlurmRequest, interpret, merge
from slacktide._slurm.step import become_step
from slacktide.errors import InvalidInput

OPTIONS = OptionParser(
    "srun [OPTIONS] COMMAND...",
    f"{HONOURED} overlap exact E|preserve-env",
    f"{unsupported.OF_BOTH} {unsupported.OF_SRUN}",
)
_STEP_VARIABLES = {
    **variables_named(
        "SLURM",
        """ntasks open-mode overlap overcommit gpus-per-task cpu-bind gpu-bind mem-bind gpu-freq
        prolog epilog task-prolog task-epilog bcast""",
    ),
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_CONTAINER": "container",
    "SLURM_CPU_FREQ_REQ": "cpu-freq",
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
        ntasks-per-gpu ntasks-per-node partition power qos reservation signal thread-spec
        threads-per-core""",
    ),
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_TIMELIMIT": "time",
    "SLURM_NNODES": "nodes",
    "SLURM_BURST_BUFFER": "bb",
}


def main(arguments: list[str]) -> int:
    flags, command = OPTIONS.parse(arguments)
    if not command:
        raise InvalidInput("No command given to execute.")
    if spool := os.environ.get(environment.SPOOL):
        flags = _within_job(flags)
    variables = _STEP_VARIABLES if spool else _STEP_VARIABLES | _JOB_VARIABLES
    defaults = from_variables(variables, os.environ)
    if flags.keys() & {"gres", "gpus", "gpus-per-node"}:
        defaults.pop("gpus-per-task", None)
    request = interpret(merge([defaults, flags]))
    if request.tasks > 1:
        raise InvalidInput(
            f"this would start {request.tasks} tasks, and srun starts only one here: "
            "give it -n 1, or use an array or mpirun"
        )
    if spool:
        become_step(request, command, Path(spool))
    return _run_as_job(request, command)


def _within_job(flags: Given) -> Given:
    """Without those that only name the job itself, or share out its memory."""
    return {
        name: value
        for name, value in flags.items()
        if name not in ("mem", "mem-per-cpu", "mem-per-gpu")
        and (name, value) != ("jobid", os.environ.get("SLURM_JOB_ID"))
    }


def _run_as_job(request: SlurmRequest, command: list[str]) -> int:
    # A step is spared these imports.
    from slacktide._cli.foreground import run_in_foreground
    from slacktide._client.client import connect
    from slacktide._slurm import launch

    has_input = not stat.S_ISCHR(os.fstat(0).st_mode)
    if has_input and request.given.get("input", "").lower() in ("", "all", "0"):
        raise InvalidInput(
            "the task would not get this standard input: name a file with --input, or give "
            "--input=none if it needs none"
        )
    connection = connect()
    return run_in_foreground(connection, launch.submission(connection, request, None, command))
