"""Works out the variables that a job gets, as far as a submit knows them. Its node adds more."""

import re
from collections.abc import Mapping

from slacktide._formats.indices import parse_array
from slacktide._formats.slurm_jobs import SPOOL, THREADS
from slacktide._slurm import values
from slacktide._slurm.request import SlurmRequest

# In the shell of salloc: the job in which srun starts its steps.
ALLOCATION = "SLACKTIDE_SLURM_ALLOCATION"

# What a job gets though it exports nothing. A script's login profile then adds to it.
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG", "SLACKTIDE_HOME", "SLACKTIDE_SERVER")
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_OF_ANOTHER_JOB = re.compile(
    r"SLURM_(ARRAY_|JOB|STEP|CPUS_|MEM_PER_|GPUS|NTASKS|NPROCS|RESTART_COUNT|OVERCOMMIT)"
    r"|SLURM_(CPU|GPU|MEM)_BIND|SLACKTIDE_SLURM_|PMI_|PMIX_(?!MCA_|INSTALL_)"
)


def exported_names(export: str) -> set[str]:
    """With ALL, if the whole environment is passed on."""
    return {"ALL" if item.upper() == "ALL" else item.partition("=")[0] for item in _items(export)}


def _items(export: str) -> list[str]:
    return re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export) or ["ALL"]


def exported(
    export: str, environ: Mapping[str, str], commands: str
) -> tuple[dict[str, str], dict[str, str]]:
    """What `--export` passes on, and what it gives a value. `commands` is the folder with srun."""
    if "ALL" in exported_names(export):
        env = dict(environ)
    else:
        env = {
            name: value
            for name, value in environ.items()
            if name in _OF_A_LOGIN or name.startswith("SLURM_")
        }
        env["PATH"] = f"{commands}:{_LOGIN_PATH}"
    assigned = {}
    for item in _items(export):
        name, equals, value = item.partition("=")
        if equals:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            assigned[name] = value[1:-1] if is_quoted else value
        elif name in environ:
            env[name] = environ[name]
    return env, assigned


def user_chose_threads(env: Mapping[str, str]) -> bool:
    ours = env.get(THREADS if SPOOL in env else "SLACKTIDE_CORES")
    return env.get("OMP_NUM_THREADS") not in (None, ours)


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", THREADS), str(threads))


def without_other_jobs(env: Mapping[str, str]) -> dict[str, str]:
    """A job that submits a job must not pass on its own index or size."""
    return {name: value for name, value in env.items() if not _OF_ANOTHER_JOB.match(name)}


def size_variables(request: SlurmRequest) -> dict[str, str]:
    given = request.given
    env: dict[str, object] = {
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), request.nodes),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), 0),
    }
    if given.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        env["SLURM_NTASKS"] = env["SLURM_NPROCS"] = request.tasks
    if "overcommit" in given:
        env["SLURM_OVERCOMMIT"] = 1
    if "open-mode" in given:
        env["SLURM_OPEN_MODE"] = "a" if request.append else "t"
    for option in (
        *("cpus-per-task", "cpus-per-gpu", "ntasks-per-node"),
        *("gpus", "gpus-per-node", "gpus-per-task"),
    ):
        if option in given:
            # Bash would read a leading zero as octal.
            env[f"SLURM_{option.upper().replace('-', '_')}"] = given[option].lstrip("0") or 0
    for option, unit in (("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU")):
        if option in given and (size := values.parse_memory(given[option])):
            env[f"SLURM_MEM_PER_{unit}"] = size // values.MIB
    for option in ("account", "qos", "dependency"):
        if given.get(option):
            env[f"SLURM_JOB_{option.upper()}"] = given[option]
    if "gpu" in request.resources:
        env["SLURM_GPUS_ON_NODE"] = request.resources["gpu"]
    if "array" in given:
        indices = parse_array(given["array"])[0]
        env["SLURM_ARRAY_TASK_COUNT"] = len(indices)
        env["SLURM_ARRAY_TASK_MIN"] = indices.runs[0][0]
        env["SLURM_ARRAY_TASK_MAX"] = indices.runs[-1][-1]
        env["SLURM_ARRAY_TASK_STEP"] = indices.runs[0].step if len(indices.runs) == 1 else 1
    return {name: str(value) for name, value in env.items()}
