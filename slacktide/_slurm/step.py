"""A step is what srun starts within a job. The srun process becomes the step's command."""

import contextlib
import fcntl
import itertools
import os
import re
import signal
import stat
import time
from pathlib import Path
from typing import NoReturn

from slacktide._formats.output_files import earlier_suffix
from slacktide._formats.units import counted
from slacktide._slurm import environment, files, submitit_step
from slacktide._slurm.options import launchers_folder, listed, warn
from slacktide._slurm.request import SlurmRequest
from slacktide.errors import InvalidInput

_POLL_SECONDS = 0.1
# A step gets these whatever it exports, or it would take other jobs' cores and GPUs for its own.
_FROM_THE_NODE = re.compile(
    "SLACKTIDE_(JOB|STAGE|TASK|ATTEMPT|NODE|CORES|(MEMORY|TIME)_LIMIT|SLURM_THREADS|CHECKPOINT)"
    "|TMPDIR|(CUDA|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|OMP_NUM_THREADS"
    "|(OMPI|PRTE)_MCA_hwloc_.*|I_MPI_PIN"
    "|MV2_ENABLE_AFFINITY"
)


def become_step(request: SlurmRequest, command: list[str], spool: Path) -> NoReturn:
    given = request.given
    _refuse_what_would_differ(request)
    warn(request.warnings)
    cores = _step_cores(request)
    gpus = _take_share(request, cores, spool)
    _start_session()
    step = _register(spool)
    env, assigned = environment.exported(given.get("export", ""), os.environ, launchers_folder())
    env |= {name: value for name, value in os.environ.items() if _FROM_THE_NODE.fullmatch(name)}
    own = environment.step_variables(step)
    if "preserve-env" in given:
        own.pop("SLURM_NTASKS")
    env |= own | {environment.SPOOL: str(spool), "SLURM_TASK_PID": str(os.getpid())}
    env["SLURM_STEP_NODELIST"] = env["SLURMD_NODENAME"] = os.environ.get("SLURMD_NODENAME", "")
    if "cpus-per-task" in given:
        env["SLURM_CPUS_PER_TASK"] = given["cpus-per-task"]
    if not environment.user_chose_threads(env):
        env |= environment.thread_variables(cores)
    if gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = env["SLURM_STEP_GPUS"] = ",".join(gpus)
    env |= assigned
    if given.get("chdir"):
        os.chdir(given["chdir"])
        env["PWD"] = os.getcwd()
    _redirect(request, step)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], submitit_step.adapted(command, spool), env)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidInput(f"cannot run {command[0]!r}: {cause}") from None


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def _refuse_what_would_differ(request: SlurmRequest) -> None:
    node = os.environ.get("SLURMD_NODENAME", "")
    if node in request.exclude_nodes or node not in (request.only_nodes or [node]):
        raise InvalidInput(f"a step runs on its job's node, which is {node}")
    job_seconds = _number("SLURM_JOB_END_TIME", 0) - _number("SLURM_JOB_START_TIME", 0)
    if (request.time_limit_seconds or job_seconds) < job_seconds:
        raise InvalidInput("a step cannot have a shorter --time than its job: use timeout")
    if request.alarm:
        raise InvalidInput("a step cannot have a --signal of its own: give it to sbatch")


def _step_cores(request: SlurmRequest) -> int:
    """Those that it asks for, or else those of one of its job's tasks."""
    if "cpus-per-task" in request.given:
        return request.cores
    if request.given.keys() & {"exact", "exclusive"}:
        share = 1
    elif "SLURM_STEP_ID" in os.environ:
        share = _number("OMP_NUM_THREADS", 1)
    else:
        share = _number("SLURM_CPUS_ON_NODE", 1) // (_number("SLURM_NTASKS", 1) or 1)
    return max(request.cores, _number("SLURM_CPUS_PER_TASK", share))


def _take_share(request: SlurmRequest, cores: int, spool: Path) -> list[str] | None:
    """Waits for cores and GPUs that no other step has. Returns the GPUs, if it named a number."""
    given = request.given
    job_cores = _number("SLURM_CPUS_ON_NODE", request.cores)
    job_gpus = listed(os.environ.get("SLURM_JOB_GPUS", ""))
    gpus = request.resources.get("gpu", 0)
    for wanted, there, what in ((request.cores, job_cores, "core"), (gpus, len(job_gpus), "GPU")):
        if wanted > there:
            raise InvalidInput(
                f"the step asks for {counted(wanted, what)}, and its job has {there}"
            )
    places = list(range(gpus))
    # A step within a step would wait for its parent. The spool is gone while a job is stopped.
    if not (given.keys() & {"overlap", "overcommit"} or "SLURM_STEP_ID" in os.environ):
        with contextlib.suppress(FileNotFoundError):
            quiet = "quiet" in given
            _lock(spool / "cores", min(cores, job_cores), job_cores, quiet=quiet)
            places = _lock(spool / "gpus", gpus, len(job_gpus), quiet=quiet)
    names_gpus = gpus or given.get("gres", "").lower() in ("none", "gpu:0")
    return [job_gpus[place] for place in places] if names_gpus else None


def _lock(path: Path, count: int, total: int, *, quiet: bool) -> list[int]:
    """Locks any `count` of the file's first `total` bytes until this process ends.

    Such locks last through an exec, and what the step leaves running does not inherit them.
    """
    if not count:
        return []
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    os.set_inheritable(file, True)
    # The next byte is the turn to collect, so that two steps never each hold half.
    fcntl.lockf(file, fcntl.LOCK_EX, 1, total)
    held: set[int] = set()
    for tries in itertools.count():
        for place in range(total):
            with contextlib.suppress(BlockingIOError, PermissionError):
                if len(held) < count:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                    held.add(place)
        if len(held) == count:
            break
        if not (tries or quiet):
            warn([f"other steps have the job's {path.name}, so this one waits: see --overlap"])
        time.sleep(_POLL_SECONDS)
    fcntl.lockf(file, fcntl.LOCK_UN, 1, total)
    return sorted(held)


def _start_session() -> None:
    """A session of its own is how `scancel --signal` tells a step from the script."""
    with contextlib.suppress(PermissionError):
        # The leader of a process group may not start one, as in a script with `set -m`.
        os.setpgid(0, os.getpgid(os.getppid()))
    with contextlib.suppress(PermissionError):
        os.setsid()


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


def _redirect(request: SlurmRequest, step: int) -> None:
    facts = files.Facts(
        name=os.environ.get("SLURM_JOB_NAME", ""),
        user=os.environ.get("SLURM_JOB_USER", ""),
        is_array="SLURM_ARRAY_TASK_ID" in os.environ,
        step=str(step),
    )
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if request.append else os.O_TRUNC)
    for option, streams in (("input", [0]), ("output", [1, 2]), ("error", [2])):
        if pattern := files.named(request.given, option, facts):
            path = files.path_in_job(pattern, facts, os.environ)
            flags = os.O_RDONLY if option == "input" else writing
            if flags & os.O_TRUNC:
                _keep_earlier_attempts(path)
            opened = os.open(path, flags, 0o666)
            for stream in streams:
                os.dup2(opened, stream)


def _keep_earlier_attempts(path: str) -> None:
    """Under the name that the node gives the earlier output of the job itself."""
    if (attempt := _number("SLACKTIDE_ATTEMPT", 1)) == 1:
        return
    kept = path + earlier_suffix(attempt - 1)
    with contextlib.suppress(FileNotFoundError):
        found = os.lstat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size and not os.path.lexists(kept):
            os.rename(path, kept)
