"""Makes the environment and the files of one of a step's tasks, on the node where it runs."""

import contextlib
import os
import re
import resource
import signal
import stat
from collections.abc import Mapping
from typing import NoReturn

from slacktide._formats.output_files import earlier_suffix
from slacktide._host.members import OF_ONE_NODE
from slacktide._slurm import files
from slacktide._slurm.options import listed
from slacktide._slurm.steps.messages import Share, SlurmStep
from slacktide._slurm.steps.plan import number
from slacktide.errors import InvalidInput

STREAMS = ("input", "output", "error")
_OF_AN_OUTER_STEP = re.compile("PMI_|PMIX_(?!MCA_|INSTALL_)")


class CannotRun(InvalidInput):
    """The task's program is missing, which fails its step on Slurm too."""


def own_share(step: SlurmStep) -> Share:
    node = os.environ.get("SLACKTIDE_NODE", "")
    return next(share for share in step.shares if share.node == node)


def enter(step: SlurmStep) -> None:
    """Takes on srun's folder, umask and limits."""
    os.chdir(step.cwd)
    os.umask(step.umask)
    for name, soft in step.limits.items():
        limit = getattr(resource, f"RLIMIT_{name.upper()}")
        # Past the node's hard limit, the job's own stays.
        with contextlib.suppress(ValueError, OverflowError):
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))


def task_environment(step: SlurmStep, share: Share, rank: int) -> dict[str, str]:
    env = {
        name: value
        for name, value in step.env.items()
        if not (OF_ONE_NODE.fullmatch(name) or _OF_AN_OUTER_STEP.match(name))
    }
    # Whatever is exported, or a task would take other jobs' cores and GPUs for its own.
    env |= {name: value for name, value in os.environ.items() if OF_ONE_NODE.fullmatch(name)}
    if os.path.isdir(step.env.get("TMPDIR", "")):
        env["TMPDIR"] = step.env["TMPDIR"]
    local = share.ranks.index(rank)
    env |= {
        "PWD": step.cwd,
        "SLURMD_NODENAME": share.node,
        "SLURM_NODEID": str(step.shares.index(share)),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local),
        "SLURM_GTIDS": ",".join(map(str, share.ranks)),
        "SLURM_CPUS_ON_NODE": env.get("SLACKTIDE_CORES", "1"),
    }
    is_first = env.get("SLACKTIDE_NODE_RANK", "0") == "0"
    if "SLURM_JOB_GPUS" in env and not (is_first or "SLURM_STEP_ID" in os.environ):
        env["SLURM_JOB_GPUS"] = env.get("CUDA_VISIBLE_DEVICES", "")
    if share.gpus is not None:
        names = listed(env.get("SLURM_JOB_GPUS", ""))
        gpus = [names[place] for place in share.gpus]
        env["SLURM_STEP_GPUS"] = ",".join(gpus)
        each = step.gpus_per_task
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[local * each :][:each] if each else gpus)
    return env | dict(step.assigned)


def path_of(step: SlurmStep, option: str, rank: int, env: Mapping[str, str]) -> str | None:
    """The file that --input, --output or --error names for this task."""
    pattern = files.named(step.given, option, step.facts)
    facts = step.facts._replace(rank=rank, node_id=number(env, "SLURM_NODEID", 0))
    return pattern and files.path_in_job(pattern, facts, env)


def open_stream(option: str, path: str, *, append: bool) -> int:
    if option == "input":
        return os.open(path, os.O_RDONLY)
    if not append:
        _keep_earlier_attempts(path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
    return os.open(path, flags, 0o666)


def redirect(option: str, path: str, *, append: bool) -> None:
    """Errors go with the output, unless they are redirected afterwards."""
    opened = open_stream(option, path, append=append)
    for stream in {"input": [0], "output": [1, 2], "error": [2]}[option]:
        os.dup2(opened, stream)


def become_task(step: SlurmStep) -> NoReturn:
    """For a step of one task."""
    enter(step)
    env = task_environment(step, own_share(step), 0) | {"SLURM_TASK_PID": str(os.getpid())}
    for option in STREAMS:
        if path := path_of(step, option, 0, env):
            redirect(option, path, append=step.append)
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(step.command[0], list(step.command), env)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CannotRun(f"cannot run {step.command[0]!r}: {cause}") from None


def _keep_earlier_attempts(path: str) -> None:
    """Under the name that the node gives the earlier output of the job itself."""
    if (attempt := number(os.environ, "SLACKTIDE_ATTEMPT", 1)) == 1:
        return
    kept = path + earlier_suffix(attempt - 1)
    with contextlib.suppress(FileNotFoundError):
        found = os.lstat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size and not os.path.lexists(kept):
            os.rename(path, kept)
