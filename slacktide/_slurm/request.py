"""What the options of sbatch and srun ask for, and which of them cannot be honoured."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from slacktide._slurm import CLUSTER_NAME, values
from slacktide._slurm.options import Given, listed, names
from slacktide._text import quoted
from slacktide.errors import InvalidInput
from slacktide.spec import OnShrink

T = TypeVar("T")

HONOURED = """
    J|job-name= p|partition= t|time= c|cpus-per-task= n|ntasks= N|nodes= ntasks-per-node=
    mincpus= mem= mem-per-cpu= gres= G|gpus= gpus-per-node= gpus-per-task= cpus-per-gpu=
    mem-per-gpu= ntasks-per-gpu= C|constraint= d|dependency= o|output= e|error= i|input=
    open-mode= D|chdir= export= H|hold signal= nice? on-shrink= Q|quiet
"""
# What happens here anyway.
_IMPLIED = "v|verbose kill-on-invalid-dep= tasks-per-node= workdir= b|begin= M|clusters= cluster="
_WITHOUT_EFFECT = """
    A|account= q|qos= mail-type= mail-user= comment= wckey= reservation= L|licenses= x|exclude=
    exclusive? s|oversubscribe O|overcommit contiguous spread-job use-min-nodes switches= prefer=
    m|distribution= hint= threads-per-core= cores-per-socket= sockets-per-node= ntasks-per-core=
    ntasks-per-socket= B|extra-node-info= S|core-spec= thread-spec= cpu-freq= gpu-freq= gpu-bind=
    mem-bind= gres-flags= tmp= time-min= priority= profile= acctg-freq= network= power= propagate?
    k|no-kill? reboot delay-boot= mcs-label= get-user-env? wait-all-nodes=
"""
_REFUSED = """
    w|nodelist= F|nodefile= deadline= uid= gid= container= container-image= bb= bbf=
    export-file= gpus-per-socket= cluster-constraint=
"""
NOT_LISTED = f"{_IMPLIED} {_WITHOUT_EFFECT} {_REFUSED}"

_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_INSTEAD = {
    "afternotok": "use afterany, and let the script ask sacct how that job ended",
    "aftercorr": "use afterok to wait for the whole array, or after_each in a job file",
    "nodelist": "give those nodes a label, and use --constraint",
}
_RIVALS = (_MEMORY, ("requeue", "no-requeue"))


@dataclass(slots=True, kw_only=True)
class Dependencies:
    after: list[int] = field(default_factory=list)
    after_any: list[int] = field(default_factory=list)
    singleton: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    # With the options that need no reading, such as the job's name.
    given: Given
    tasks: int
    cores: int
    memory_bytes: int | None
    resources: Mapping[str, int]
    time_limit_seconds: int | None
    alarm: values.Alarm | None
    dependencies: Dependencies
    priority: int
    on_shrink: OnShrink | None
    append: bool
    warnings: tuple[str, ...]


def merge(layers: Iterable[Given]) -> Given:
    """Later ones win, and --mem in one also overrides --mem-per-cpu in an earlier one."""
    merged: Given = {}
    for layer in layers:
        if len(both := [name for name in _MEMORY if name in layer]) > 1:
            raise InvalidInput(f"give --{both[0]} or --{both[1]}, not both")
        for name, value in layer.items():
            for rival in next((group for group in _RIVALS if name in group), ()):
                merged.pop(rival, None)
            merged[_OLD_NAMES.get(name, name)] = value
    return merged


def interpret(given: Given) -> Request:
    _refuse_what_would_differ(given)
    warnings = []
    if ignored := [f"--{name}" for name in names(_WITHOUT_EFFECT) if name in given]:
        warnings.append(f"no effect on Slacktide: {', '.join(ignored)}")
    tasks = _count(given, "ntasks") or _count(given, "ntasks-per-node")
    resources = _resources(given, tasks or 1, warnings)
    gpus = resources.get("gpu", 0)
    tasks = tasks or _count(given, "ntasks-per-gpu") * gpus or 1
    if tasks > (_count(given, "ntasks-per-node") or tasks):
        raise InvalidInput("--ntasks above --ntasks-per-node needs several nodes: a job has one")
    cores = max(
        tasks * (_count(given, "cpus-per-task") or 1),
        gpus * _count(given, "cpus-per-gpu"),
        _count(given, "mincpus"),
    )
    return Request(
        given=given,
        tasks=tasks,
        cores=cores,
        memory_bytes=_memory(given, cores, gpus, warnings),
        resources=resources,
        time_limit_seconds=_read(given, "time", values.parse_time_limit),
        alarm=_read(given, "signal", values.parse_alarm),
        dependencies=_read(given, "dependency", parse_dependencies) or Dependencies(),
        priority=_read(given, "nice", _priority) or 3,
        on_shrink=_read(given, "on-shrink", lambda text: OnShrink(_one_of(text, *OnShrink))),
        append=_read(given, "open-mode", lambda t: _one_of(t, "append", "truncate")) == "append",
        warnings=tuple(warnings),
    )


def parse_dependencies(text: str) -> Dependencies:
    if "?" in text:
        raise InvalidInput("a job cannot wait for just one of several: join them with commas")
    found = Dependencies()
    for condition in listed(text):
        kind, *ids = (f"afterany:{condition}" if condition[0].isdigit() else condition).split(":")
        jobs = {"afterok": found.after, "afterany": found.after_any}.get(kind.lower())
        if condition.lower() == "singleton":
            found.singleton = True
        elif jobs is None:
            instead = _INSTEAD.get(kind.lower(), "use afterok, afterany or singleton")
            raise InvalidInput(f"{quoted(kind)} is not supported: {instead}")
        else:
            jobs += map(_whole_job, ids or [""])
    return found


def _whole_job(text: str) -> int:
    job, tasks = values.parse_job_id(text)
    if tasks:
        raise InvalidInput(f"a job cannot wait for part of an array: wait for all of job {job}")
    return job


def _refuse_what_would_differ(given: Given) -> None:
    for name in names(_REFUSED):
        if given.get(name):
            instead = _INSTEAD.get(name, "remove it")
            raise InvalidInput(f"--{name} is not supported, and the job would differ: {instead}")
    if (_read(given, "nodes", lambda text: values.parse_count(text.partition("-")[0])) or 1) > 1:
        raise InvalidInput(
            f"--nodes={given['nodes']}: a job runs on one node here. Use --nodes=1, or an array"
        )
    if given.get("begin", "now").lower() not in ("now", "now+0"):
        raise InvalidInput("--begin is not supported: use --hold, and later `scontrol release`")
    if not {CLUSTER_NAME, "all"}.intersection(listed(given.get("clusters") or "all")):
        raise InvalidInput(f"--clusters: the only cluster here is {CLUSTER_NAME}")


def _resources(given: Given, tasks: int, warnings: list[str]) -> dict[str, int]:
    wanted = [(item, 1) for item in listed(given.get("gres", "")) if item.lower() != "none"]
    for name, times in (("gpus", 1), ("gpus-per-node", 1), ("gpus-per-task", tasks)):
        if given.get(name):
            wanted.append((f"gpu:{given[name]}", times))
    resources = {}
    for item, times in wanted:
        match = re.fullmatch(r"(?:gres[:/])?([\w-]+)(?::([\w.-]+?))??(?::([0-9]{1,9}))?", item)
        if not match or re.fullmatch(r"[0-9]+[kmgtp]b?", match[2] or "", re.I):
            raise InvalidInput(
                f"{quoted(item)} is not a resource and a count: write one like gpu:2"
            )
        if match[2]:
            warnings.append(f"resources have no types here: any {match[1]} stands for {match[2]}")
        resources[match[1]] = int(match[3] or 1) * times
    return {name: count for name, count in resources.items() if count}


def _memory(given: Given, cores: int, gpus: int, warnings: list[str]) -> int | None:
    if "mem-per-gpu" in given and not gpus:
        raise InvalidInput("--mem-per-gpu needs a GPU: add --gpus")
    for name, times in zip(_MEMORY, (1, cores, gpus), strict=True):
        if size := _read(given, name, values.parse_memory):
            return size * times
        if size == 0:
            warnings.append(f"--{name}=0 sets no limit, but does not reserve the node's memory")
    return None


def _priority(nice: str) -> int:
    if not re.fullmatch(r"([-+]?[0-9]{1,10})?", nice):
        raise InvalidInput(f"{quoted(nice)} is not a whole number")
    amount = int(nice or 100)
    return 3 - (amount > 0) + (amount < 0)


def _one_of(text: str, *choices: str) -> str:
    if text.lower() not in choices:
        raise InvalidInput(f"{quoted(text)} is not {' or '.join(choices)}")
    return text.lower()


def _count(given: Given, name: str) -> int:
    """0 if it is not given."""
    return _read(given, name, values.parse_count) or 0


def _read(given: Given, name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(given[name]) if name in given else None
    except InvalidInput as error:
        raise InvalidInput(f"--{name}: {error}") from None
