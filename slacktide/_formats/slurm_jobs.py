"""This is what sbatch and srun tell a job's node, and the variables that only the node can set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# These three travel among the job's variables, which other users cannot see. They hold a
# `StartPlan` as JSON, bash code that starts the job, and the parts of its script.
PLAN = "SLACKTIDE_SLURM_PLAN"
START = "SLACKTIDE_SLURM_START"
SCRIPT_PART = "SLACKTIDE_SLURM_SCRIPT_"
# What a job's command begins with. The name of its script or program follows.
WRAPPER = ("/bin/bash", "-pc", f'eval "${START}"')
# The folder with the script's copy. Only processes within a job have this variable.
SPOOL = "SLACKTIDE_SLURM_SPOOL"
SCRIPT_NAME = "slurm_script"
# The job, node and process id of a batch script, for an srun that must end it.
SCRIPT_PID = "SLACKTIDE_SLURM_PID"
# What we set OMP_NUM_THREADS to, which tells it from a number that the user chose.
THREADS = "SLACKTIDE_SLURM_THREADS"
# Scripts use $SLURM_JOB_ID as a number that no other task has, so an array's task gets
# its job's id times this, plus its index.
TASK_ID_FACTOR = 10**10
# A job on several nodes drops these, so that mpirun starts a rank for each of Slurm's tasks, and
# not for each core.
RANK_FOR_EACH_CORE = (
    *("OMPI_MCA_ras", "PRTE_MCA_ras", "HYDRA_HOST_FILE"),
    *("OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"),
)

# Linux allows 128 KiB in one variable, and a character takes up to four bytes.
_PART_CHARACTERS = 30_000
# Slurm expects a job with no time limit to end in a year.
_YEAR_SECONDS = 365 * 86_400


@dataclass(frozen=True, slots=True)
class StartPlan:
    """A plan says how a node starts a job of sbatch or srun."""

    # The cores that the submit asked for, or 0 if the job has a whole node.
    cores: int
    sets_threads: bool
    # If `START` would only exec the script, the node runs it with this interpreter at once. That
    # takes the programs in `needs`, and `START` knows what to do without them.
    interpreter: Sequence[str] = ()
    needs: Sequence[str] = ()


def script_parts(text: str) -> dict[str, str]:
    """Their names sort in order. Bytes that are not UTF-8, lone surrogates here, are escaped."""
    parts = {}
    for start in range(0, len(text), _PART_CHARACTERS):
        part = text[start : start + _PART_CHARACTERS].replace("\\", "\\\\")
        escaped = part.encode(errors="surrogateescape").decode(errors="backslashreplace")
        parts[f"{SCRIPT_PART}{start:07}"] = escaped
    return parts


def script_in(env: Mapping[str, str]) -> bytes:
    """Empty if the job has none."""
    escaped = "".join(env[name] for name in sorted(env) if name.startswith(SCRIPT_PART))
    return escaped.encode().decode("unicode_escape", "replace").encode("latin-1", "replace")


def identity_variables(
    env: Mapping[str, str], user: str, uid: int, gid: int, host: str, now: float
) -> dict[str, str]:
    """`env` is what the task has without them."""
    job, node = env["SLACKTIDE_JOB"], env["SLACKTIDE_NODE"]
    found = {}
    if env.get("SLURM_ARRAY_TASK_COUNT"):
        found = {"SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": env["SLACKTIDE_TASK"]}
        job = str(int(job) * TASK_ID_FACTOR + _number(env, "SLACKTIDE_TASK"))
    if (attempt := _number(env, "SLACKTIDE_ATTEMPT")) > 1:
        found["SLURM_RESTART_COUNT"] = str(attempt - 1)
    if env.get("SLURM_GPUS_ON_NODE"):
        found["SLURM_JOB_GPUS"] = env.get("CUDA_VISIBLE_DEVICES", "")
    nodes = env.get("SLACKTIDE_NODES") or node
    seconds = _number(env, "SLACKTIDE_TIME_LIMIT") or _YEAR_SECONDS
    return found | {
        "SLURM_JOB_ID": job,
        "SLURM_JOBID": job,
        "SLURM_JOB_USER": user,
        "SLURM_JOB_UID": str(uid),
        "SLURM_JOB_GID": str(gid),
        "SLURM_JOB_START_TIME": str(int(now)),
        "SLURM_JOB_END_TIME": str(int(now) + seconds),
        "SLURMD_NODENAME": node,
        "SLURM_NODELIST": nodes,
        "SLURM_JOB_NODELIST": nodes,
        "HOSTNAME": env.get("HOSTNAME", host),
        "TMPDIR": env.get("TMPDIR") or "/tmp",
    }


def granted_variables(env: Mapping[str, str], plan: StartPlan) -> dict[str, str]:
    """Sizes come from the node, since a retry may have changed them."""
    cores, nodes = _number(env, "SLACKTIDE_CORES"), _number(env, "SLURM_NNODES") or 1
    tasks = stated_tasks = _number(env, "SLURM_NTASKS")
    per_task = _number(env, "SLURM_CPUS_PER_TASK")
    found: dict[str, int | str] = {
        "SLURM_CPUS_ON_NODE": cores,
        "SLURM_JOB_CPUS_PER_NODE": _shared_out(cores * nodes, nodes),
    }
    if plan.cores:
        for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU"):
            if name in env:
                found[name] = _part(_number(env, name) * cores, plan.cores)
    elif not tasks:
        tasks = nodes * _part(cores, per_task)
    found["SLURM_TASKS_PER_NODE"] = _shared_out(tasks or nodes, nodes)
    if mib := _number(env, "SLACKTIDE_MEMORY_LIMIT") >> 20:
        if env.get("SLURM_MEM_PER_CPU"):
            found["SLURM_MEM_PER_CPU"] = _part(mib, cores)
        elif env.get("SLURM_MEM_PER_GPU"):
            found["SLURM_MEM_PER_GPU"] = _part(mib, _number(env, "SLURM_GPUS_ON_NODE"))
        else:
            found["SLURM_MEM_PER_NODE"] = mib
    if plan.sets_threads:
        # The node would give all the job's cores to each of its tasks.
        threads = found.get("SLURM_CPUS_PER_TASK", per_task)
        threads = threads or _part(cores, -(-stated_tasks // nodes))
        found["OMP_NUM_THREADS"] = found[THREADS] = threads
    return {name: str(value) for name, value in found.items()}


def _number(env: Mapping[str, str], name: str) -> int:
    """0 for anything else, since a user may export what they like."""
    text = env.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else 0


def _part(whole: int, among: int) -> int:
    return max(whole // max(among, 1), 1)


def _shared_out(total: int, nodes: int) -> str:
    """Each node's part, as in `4(x2),3`."""
    each, larger = divmod(total, nodes)
    parts = (each + 1, larger), (each, nodes - larger)
    return ",".join(f"{n}(x{times})" if times > 1 else str(n) for n, times in parts if times)
