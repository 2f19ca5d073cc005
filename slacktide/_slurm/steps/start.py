"""Plans a step in the job that srun is called in, and starts it."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from slacktide._formats.slurm_jobs import SPOOL
from slacktide._host import inherited
from slacktide._slurm import environment, files, values
from slacktide._slurm.options import Given, launchers_folder, warn
from slacktide._slurm.steps import submitit, task
from slacktide._slurm.steps.messages import Share, SlurmStep
from slacktide._slurm.steps.plan import StepPlan, number, plan_step
from slacktide._slurm.steps.shares import take_shares
from slacktide.errors import InvalidInput

# A step gets these whatever it exports.
_OF_THE_JOB = re.compile(
    "SLACKTIDE_SLURM_THREADS|OMP_NUM_THREADS|(OMPI|PRTE)_MCA_(hwloc_.*|btl.*)|I_MPI_PIN"
    "|MV2_ENABLE_AFFINITY"
)
# The names of the libraries that a program needs are near its start.
_HEAD_BYTES = 2**22
_SHELL = re.compile(r"(.*/)?(ba|da|z|k|c|tc|fi|)sh")


def run_step(given: Given, command: list[str], spool: Path) -> int:
    plan = plan_step(given, os.environ)
    _refuse_what_would_differ(plan, command)
    warn(plan.request.warnings)
    shares = take_shares(plan, spool)
    step = _describe(plan, shares, submitit.adapted(command, spool), spool)
    is_here = shares[0].node == os.environ.get("SLACKTIDE_NODE", "")
    limit = plan.request.time_limit_seconds
    if limit and limit >= _job_seconds():
        limit = None
    if "pty" in given and is_here:
        task.become_task(step)
    if step.tasks == 1 and is_here and not (limit or needs_a_runner(given, command)):
        _start_session()
        task.become_task(step)
    # A step of one task is spared these imports.
    from slacktide._slurm.steps import coordinator, links

    if "pty" in given:
        return links.run_on_a_terminal(step)
    return coordinator.StepCoordinator(step, limit).run()


def needs_a_runner(given: Given, command: Sequence[str]) -> bool:
    """Whether even a lone task does. Under Slurm's variables, Open MPI cannot start by itself."""
    if "label" in given or given.get("mpi", "none") != "none":
        return True
    with contextlib.suppress(OSError, ValueError), open(shutil.which(command[0]) or "", "rb") as f:
        return f.read(4) == b"\x7fELF" and b"libmpi" in f.read(_HEAD_BYTES)
    return False


def _job_seconds() -> int:
    start, end = (number(os.environ, f"SLURM_JOB_{name}_TIME", 0) for name in ("START", "END"))
    return end - start


def _refuse_what_would_differ(plan: StepPlan, command: Sequence[str]) -> None:
    request = plan.request
    if request.alarm:
        raise InvalidInput("a step cannot have a --signal of its own: give it to sbatch")
    for name in ("wait", "kill-on-bad-exit"):
        if not (request.given.get(name) or "0").isdecimal():
            raise InvalidInput(f"--{name} takes a whole number")
    if "pty" in request.given:
        check_terminal(request.tasks, command)
        if (request.time_limit_seconds or _job_seconds()) < _job_seconds():
            raise InvalidInput("a step with --pty cannot have a shorter --time than its job")


def _is_bare_shell(command: Sequence[str]) -> bool:
    """Whether it is a shell that takes its commands from its input."""
    return bool(_SHELL.fullmatch(command[0])) and set(command[1:]) <= {"-i", "-l", "-il", "--login"}


def check_terminal(tasks: int, command: Sequence[str]) -> None:
    """Slurm gives the other tasks no input, so a shell ends there at once, and we start none."""
    if tasks > 1 and not _is_bare_shell(command):
        raise InvalidInput("--pty is for one task, or for a shell: give -n 1, or remove --pty")


def _describe(
    plan: StepPlan, shares: Sequence[Share], command: list[str], spool: Path
) -> SlurmStep:
    request, given = plan.request, plan.request.given
    step = _register(spool)
    env, assigned = environment.exported(given.get("export", ""), os.environ, launchers_folder())
    env |= {name: value for name, value in os.environ.items() if _OF_THE_JOB.fullmatch(name)}
    env |= _step_variables(step, shares, given) | {SPOOL: str(spool)}
    if not environment.user_chose_threads(env):
        env |= environment.thread_variables(plan.cores_per_task)
    return SlurmStep(
        command=command,
        given=given,
        env=env,
        assigned=assigned,
        cwd=os.path.abspath(given["chdir"]) if given.get("chdir") else _own_folder(),
        facts=files.Facts(
            name=os.environ.get("SLURM_JOB_NAME", ""),
            user=os.environ.get("SLURM_JOB_USER", ""),
            is_array="SLURM_ARRAY_TASK_ID" in os.environ,
            step=str(step),
        ),
        append=request.append,
        shares=shares,
        gpus_per_task=plan.gpus_per_task,
        limits={name: n for name, n in inherited.soft_limits().items() if name in request.limits},
        umask=inherited.umask(),
    )


def _own_folder() -> str:
    """As the script spells it, since links may lead elsewhere on another node."""
    spelled = os.environ.get("PWD", "")
    return spelled if os.path.realpath(spelled) == os.getcwd() and spelled else os.getcwd()


def _step_variables(step: int, shares: Sequence[Share], given: Given) -> dict[str, str]:
    counts = [len(share.ranks) for share in shares]
    sizes = {
        "NUM_TASKS": sum(counts),
        "NUM_NODES": len(shares),
        "TASKS_PER_NODE": values.format_repeats(counts),
    }
    env = {f"STEP_{name}": value for name, value in sizes.items()}
    env |= {"STEP_ID": step, "STEPID": step, "STEP_NODELIST": ",".join(s.node for s in shares)}
    if "preserve-env" not in given:
        env |= {"NTASKS": sum(counts), "NPROCS": sum(counts), "NNODES": len(shares)}
        env["TASKS_PER_NODE"] = sizes["TASKS_PER_NODE"]
    for option in ("cpus-per-task", "ntasks-per-node"):
        if option in given:
            env[option.upper().replace("-", "_")] = given[option]
    if address := os.environ.get("SLACKTIDE_ADDRESSES", "").partition(",")[0]:
        env["LAUNCH_NODE_IPADDR"] = address
    return {f"SLURM_{name}": str(value) for name, value in env.items()}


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
