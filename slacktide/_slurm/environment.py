"""The variables that a job gets, and the names of its files, as far as a submit knows them."""

import re
from collections.abc import Callable, Mapping

from slacktide._indices import parse_array
from slacktide._slurm import values
from slacktide._slurm.request import Request

# The folder with the script's copy. Only processes within a job have this variable.
SPOOL = "SLACKTIDE_SLURM_SPOOL"

# Slurm gives a job that exports nothing the environment of a login.
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG", "SLACKTIDE_HOME", "SLACKTIDE_SERVER")
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_OF_ANOTHER_JOB = re.compile(
    r"SLURM_(ARRAY_|JOB|STEP|CPUS_|MEM_PER_|GPUS|NTASKS|NPROCS|RESTART_COUNT)"
    r"|SLACKTIDE_SLURM_|HOSTNAME$"
)
_PLACEHOLDER = re.compile(r"%([0-9]{0,9})([%AaJjNnstux])")
_VARIABLES = {
    "A": ("SLURM_ARRAY_JOB_ID", "SLURM_JOB_ID"),
    "a": ("SLURM_ARRAY_TASK_ID",),
    "J": ("SLURM_JOB_ID",),
    "j": ("SLURM_JOB_ID",),
    "N": ("SLURMD_NODENAME",),
    "n": ("SLURM_NODEID",),
    "s": ("SLURM_STEP_ID",),
    "t": ("SLURM_PROCID",),
    "u": ("SLURM_JOB_USER",),
    "x": ("SLURM_JOB_NAME",),
}
# Slurm's own words for a job that is no array, and for a script that is no step.
_OTHERWISE = {"a": "4294967294", "s": "batch"}


def exported(export: str, environ: Mapping[str, str], commands: str) -> dict[str, str]:
    """What `--export` passes on. `commands` is the folder with srun."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export) or ["ALL"]
    if any(item.upper() == "ALL" for item in items):
        env = dict(environ)
    else:
        env = {
            name: value
            for name, value in environ.items()
            if name in _OF_A_LOGIN or name.startswith("SLURM_")
        }
        env["PATH"] = f"{commands}:{_LOGIN_PATH}"
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            env[name] = value[1:-1] if is_quoted else value
        elif name in environ:
            env[name] = environ[name]
    return env


def without_other_jobs(env: Mapping[str, str]) -> dict[str, str]:
    """A job that submits a job must not pass on its own index, size or host."""
    return {name: value for name, value in env.items() if not _OF_ANOTHER_JOB.match(name)}


def size_variables(request: Request) -> dict[str, str]:
    given = request.given
    env: dict[str, object] = {
        "SLURM_CPUS_ON_NODE": request.cores,
        "SLURM_JOB_CPUS_PER_NODE": request.cores,
        "SLURM_TASKS_PER_NODE": request.tasks,
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), 1),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), 0),
    }
    if given.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        env["SLURM_NTASKS"] = env["SLURM_NPROCS"] = request.tasks
    for option in ("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "gpus", "gpus-per-node"):
        if option in given:
            env[f"SLURM_{option.upper().replace('-', '_')}"] = given[option]
    for option, unit in (("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU")):
        if option in given:
            env[f"SLURM_MEM_PER_{unit}"] = values.parse_memory(given[option]) // values.MIB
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


def step_variables(step: int) -> dict[str, str]:
    ones = ("NTASKS", "NPROCS", "STEP_NUM_NODES", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE")
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(step)),
        **{f"SLURM_{name}": "1" for name in ones},
    }


def fill_pattern(
    pattern: str,
    text: Callable[[str], str],
    variable: Callable[[tuple[str, ...], str, int], str],
) -> str:
    """Join the parts of a file name such as `%x-%4a.out`.

    `variable` gets the variables to try in turn, a default, and the digits to pad a number to.
    """
    if "\\" in pattern:
        return text(pattern.replace("\\", ""))
    literal, *rest = _PLACEHOLDER.split(pattern)
    parts = [text(literal)]
    for width, letter, literal in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if letter == "%":
            parts.append(text("%"))
        else:
            digits = min(int(width or 0), 10) if letter in "AaJjnt" else 0
            parts.append(variable(_VARIABLES[letter], _OTHERWISE.get(letter, ""), digits))
        parts.append(text(literal))
    return "".join(parts)
