"""sbatch submits a script as a job."""

import os
import sys
from collections.abc import Mapping

from slacktide._client.batches import dry_run
from slacktide._client.client import connect, send
from slacktide._client.job import Job
from slacktide._slurm import launch, unsupported
from slacktide._slurm.options import (
    Answer,
    Given,
    OptionParser,
    from_variables,
    variables_named,
    warn,
)
from slacktide._slurm.request import HONOURED, SlurmRequest, interpret, merge
from slacktide._slurm.script import Script, read_script, split_directive
from slacktide.errors import InvalidInput, Unreachable
from slacktide.spec import JobState

OPTIONS = OptionParser(
    "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]",
    f"""{HONOURED} a|array= requeue no-requeue wrap= parsable W|wait test-only get-user-env?
    ignore-pbs""",
    unsupported.OF_BOTH,
)
_VARIABLES = {
    **variables_named(
        "SBATCH",
        """account batch clusters constraint container core-spec cpus-per-gpu error exclusive export
        get-user-env gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags ignore-pbs
        input job-name mem-bind mem-per-cpu mem-per-gpu network no-requeue open-mode output
        overcommit partition power qos requeue reservation signal thread-spec threads-per-core
        wait""",
    ),
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
}


def main(arguments: list[str]) -> int:
    flags, words = OPTIONS.parse(arguments)
    if words:
        words[0] = _find(words[0])
    script = _script(flags, words)
    request = read_request(script, os.environ, flags)
    given = request.given
    connection = connect()
    name = "wrap" if "wrap" in flags else "sbatch"
    # Scripts find their own folder in the Command of `scontrol show job`.
    command = [os.path.abspath(words[0]), *words[1:]] if words else [name]
    submission = launch.submission(connection, request, script, command)
    if "test-only" in given:
        trial = dry_run(connection, submission)
        warn([f"queue {trial.queue} would take the job, which was not submitted"], "test only")
        warn(trial.warnings)
        return 0
    try:
        job = send(connection, submission)
    except Unreachable:
        # The usual advice names a flag that sbatch lacks.
        raise Unreachable(
            "the server went away, and may have recorded the job: see squeue before you try again"
        ) from None
    warn(job.warnings)
    if "parsable" in given or "quiet" not in given:
        print(job.id if "parsable" in given else f"Submitted batch job {job.id}", flush=True)
    return _wait(job) if "wait" in given else 0


def read_request(script: Script, environ: Mapping[str, str], flags: Given) -> SlurmRequest:
    """Flags override variables, and variables the script."""
    directives: Given = {}
    for number, line in script.directives():
        try:
            found = OPTIONS.parse_all(split_directive(line))
        except InvalidInput as error:
            raise InvalidInput(f"line {number} of the script: {error}") from None
        except Answer:
            raise InvalidInput(f"line {number} of the script asks for help: remove it") from None
        # In the order of their last mention, which decides between rivals.
        directives = {name: v for name, v in directives.items() if name not in found} | found
    given = merge([directives, from_variables(_VARIABLES, environ), flags])
    if "ignore-pbs" not in given and (foreign := script.foreign_directive()):
        raise InvalidInput(
            f"line {foreign} of the script is for PBS or LSF, which Slurm would translate: "
            "write it as #SBATCH, or give --ignore-pbs"
        )
    return interpret(given)


def _script(flags: Given, words: list[str]) -> Script:
    if "wrap" in flags:
        if words:
            raise InvalidInput("give a script or --wrap, not both: put the whole command in quotes")
        # The colon keeps the command from being read as directives.
        return Script(f"#!/bin/sh\n:\n{flags['wrap']}\n")
    if not words:
        return read_script(sys.stdin.buffer)
    with open(words[0], "rb") as file:
        return read_script(file)


def _find(script: str) -> str:
    folders = [""] if "/" in script else ["", *os.get_exec_path()]
    return next(filter(os.path.isfile, (os.path.join(up, script) for up in folders)), script)


def _wait(job: Job) -> int:
    """The highest exit code of its tasks, or 1 if none chose to fail."""
    if job.wait().state is JobState.SUCCEEDED:
        return 0
    failed = job.tasks(state="failed")
    return max((task.exit_code or 1 for task in failed if task.reason == "exit_code"), default=1)
