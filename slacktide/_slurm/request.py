"""Works out what the options of sbatch and srun ask for."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from slacktide._formats.begin import parse_slurm_begin
from slacktide._formats.limits import LIMITS
from slacktide._formats.text import quoted
from slacktide._formats.units import parse_duration
from slacktide._slurm import hostlist, unsupported, values
from slacktide._slurm.options import Given, check_cluster, listed
from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, OnShrink

T = TypeVar("T")

HONOURED = """
    J|job-name= p|partition= t|time= c|cpus-per-task= n|ntasks= N|nodes=
    ntasks-per-node,tasks-per-node= mincpus= O|overcommit mem= mem-per-cpu= gres= G|gpus=
    gpus-per-node= gpus-per-task= cpus-per-gpu= mem-per-gpu= ntasks-per-gpu= C|constraint=
    w|nodelist= F|nodefile= x|exclude= exclusive? d|dependency= o|output= e|error= i|input=
    open-mode= D|chdir,workdir= export= propagate? H|hold signal= nice? Q|quiet
    b|begin= on-shrink= checkpoint= grace= max-memory= max-failures= mail-type= mail-user=
"""

MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_INSTEAD = {
    "afternotok": "use afterany, and let the script ask sacct how that job ended",
    "aftercorr": "use afterok to wait for the whole array, or after_each in a job file",
}
_RIVALS = (
    MEMORY,
    ("requeue", "no-requeue"),
    ("exclusive", "oversubscribe"),
    ("nodelist", "nodefile"),
)
_MAX_NODE_FILE_CHARACTERS = 2**20
_MAX_TASKS = 1_000_000


@dataclass(slots=True, kw_only=True)
class Dependencies:
    after: list[int] = field(default_factory=list)
    after_any: list[int] = field(default_factory=list)
    singleton: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class SlurmRequest:
    """A request is what sbatch or srun was asked for, checked and in Slacktide's units."""

    # With the options that need no reading, such as the job's name.
    given: Given
    nodes: int
    tasks: int
    # The most on one node. The sizes that follow are those of each node.
    tasks_per_node: int
    cores: int
    memory_bytes: int | None
    resources: Mapping[str, int]
    # Of the resources that must be of one model, such as h100 for a gpu.
    models: Mapping[str, str]
    only_nodes: Sequence[str]
    exclude_nodes: Sequence[str]
    exclusive: bool
    # The names of the submitter's resource limits that the job gets.
    limits: Sequence[str]
    time_limit_seconds: int | None
    alarm: values.EarlySignal | None
    dependencies: Dependencies
    begin_at: float | None
    priority: int
    on_shrink: OnShrink | None
    checkpoint: Checkpoint | None
    grace_seconds: float | None
    max_memory_bytes: int | None
    max_failures: int | None
    append: bool
    warnings: tuple[str, ...]


def merge(layers: Iterable[Given]) -> Given:
    """Later ones win, and --mem in one also overrides --mem-per-cpu in an earlier one."""
    merged: Given = {}
    for layer in layers:
        if len(both := [name for name in MEMORY if name in layer]) > 1:
            raise InvalidInput(f"give --{both[0]} or --{both[1]}, not both")
        for name, value in layer.items():
            for rival in next((group for group in _RIVALS if name in group), ()):
                merged.pop(rival, None)
            merged[name] = value
    return merged


def interpret(given: Given) -> SlurmRequest:
    warnings = unsupported.check(given)
    check_cluster(given)
    excluded = _read(given, "exclude", _node_names) or []
    only_nodes = _only_nodes(given, excluded)
    nodes, tasks = _nodes_and_tasks(given, len(set(only_nodes) - set(excluded)), warnings)
    resources, models = _resources(given, nodes, _rounded_up(tasks or nodes, nodes))
    gpus = resources.get("gpu", 0)
    tasks = tasks or _count(given, "ntasks-per-gpu") * gpus * nodes or nodes
    if tasks > _MAX_TASKS:
        raise InvalidInput(f"{tasks:,} tasks are above the limit of {_MAX_TASKS:,}")
    tasks_per_node = _rounded_up(tasks, nodes)
    cores = max(
        (1 if "overcommit" in given else tasks_per_node) * (_count(given, "cpus-per-task") or 1),
        gpus * _count(given, "cpus-per-gpu"),
        _count(given, "mincpus"),
    )
    memory = _memory(given, cores, gpus)
    _read(given, "exclusive", lambda text: text and _one_of(text, "exclusive", "user", "mcs"))
    # A size of 0 is all the node's memory, which leaves none for another job.
    exclusive = "exclusive" in given or memory == 0
    if exclusive and "mem-per-cpu" in given:
        # That is for each of the node's cores, however many it turns out to have.
        memory = None
    return SlurmRequest(
        given=given,
        nodes=nodes,
        tasks=tasks,
        tasks_per_node=tasks_per_node,
        cores=cores,
        memory_bytes=memory or None,
        resources=resources,
        models=models,
        only_nodes=only_nodes,
        exclude_nodes=excluded,
        exclusive=exclusive,
        limits=_limits(given.get("propagate", "")),
        time_limit_seconds=_read(given, "time", values.parse_time_limit),
        alarm=_read(given, "signal", values.parse_alarm),
        dependencies=_read(given, "dependency", parse_dependencies) or Dependencies(),
        begin_at=_read(given, "begin", lambda text: parse_slurm_begin(text, time.time())),
        priority=_read(given, "nice", _priority) or 3,
        on_shrink=_read(given, "on-shrink", lambda text: OnShrink(_one_of(text, *OnShrink))),
        checkpoint=_read(given, "checkpoint", lambda text: Checkpoint(_one_of(text, *Checkpoint))),
        grace_seconds=_read(given, "grace", parse_duration),
        max_memory_bytes=_read(given, "max-memory", values.parse_memory),
        max_failures=_read(given, "max-failures", values.parse_count),
        append=bool(_read(given, "open-mode", _appends)),
        warnings=tuple(warnings),
    )


def node_range(given: Given) -> tuple[int, int | None]:
    """The fewest and the most nodes that --nodes allows."""
    ends = _read(given, "nodes", lambda text: list(map(values.parse_count, text.split("-", 1))))
    if ends and ends[0] > ends[-1]:
        raise InvalidInput("--nodes: write the smaller number first")
    return (ends[0], ends[-1]) if ends else (1, None)


def _nodes_and_tasks(given: Given, named: int, warnings: list[str]) -> tuple[int, int]:
    """The fewest nodes that will do, and the tasks if an option counts them."""
    least, most = node_range(given)
    tasks, per_node = _count(given, "ntasks"), _count(given, "ntasks-per-node")
    nodes = max(least if most else named or 1, _rounded_up(tasks, per_node) if per_node else 1)
    if most and nodes > most:
        raise InvalidInput(
            f"{tasks} tasks at --ntasks-per-node={per_node} need {nodes} nodes: raise --nodes"
        )
    if 0 < tasks < nodes:
        warnings.append(f"{nodes} nodes are more than the tasks, so --nodes is set to {tasks}")
        nodes = tasks
    if 0 < named < nodes:
        raise InvalidInput(f"--nodelist must name all {nodes} nodes here, or more to choose from")
    return nodes, tasks or per_node * nodes


def _rounded_up(total: int, parts: int) -> int:
    return -(-total // parts)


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


def _only_nodes(given: Given, excluded: Sequence[str]) -> list[str]:
    named = _read(given, "nodelist", _node_names) or _read(given, "nodefile", _nodes_in_file) or []
    if named and set(excluded).issuperset(named):
        raise InvalidInput("--exclude leaves none of the nodes in --nodelist")
    return named


def _node_names(text: str) -> list[str]:
    return _nodes_in_file(text) if "/" in text else list(dict.fromkeys(hostlist.expand(text)))


def _nodes_in_file(path: str) -> list[str]:
    if not path:
        return []
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_NODE_FILE_CHARACTERS + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {quoted(path)}: {error.strerror}") from None
    if len(text) > _MAX_NODE_FILE_CHARACTERS:
        raise InvalidInput(f"{quoted(path)} is too long for a list of nodes")
    return list(dict.fromkeys(hostlist.expand(re.sub("#.*", "", text))))


def _limits(propagate: str) -> Sequence[str]:
    asked = listed(propagate.lower()) or ["all"]
    if unknown := set(asked) - {"all", "none", *LIMITS}:
        raise InvalidInput(
            f"--propagate: a job cannot get the limit {quoted(min(unknown).upper())}: use ALL, "
            f"NONE, or some of {', '.join(LIMITS).upper()}"
        )
    return [name for name in LIMITS if name in asked or "all" in asked]


def _appends(mode: str) -> bool:
    """$SLURM_OPEN_MODE has only the first letter."""
    return mode != "t" and (mode == "a" or _one_of(mode, "append", "truncate") == "append")


def _resources(given: Given, nodes: int, tasks: int) -> tuple[dict[str, int], dict[str, str]]:
    """The amounts on a node that has `tasks` tasks, and the models."""
    wanted = [(item, 1, 1) for item in listed(given.get("gres", "")) if item.lower() != "none"]
    for name, times, among in (
        ("gpus", 1, nodes),
        ("gpus-per-node", 1, 1),
        ("gpus-per-task", tasks, 1),
    ):
        if given.get(name):
            wanted.append((f"gpu:{given[name]}", times, among))
    resources: dict[str, int] = {}
    models: dict[str, str] = {}
    for item, times, among in wanted:
        match = re.fullmatch(r"(?:gres[:/])?([\w-]+)(?::([\w.-]+?))??(?::([0-9]{1,9}))?", item)
        if not match or re.fullmatch(r"[0-9]+[kmgtp]b?", match[2] or "", re.I):
            raise InvalidInput(
                f"{quoted(item)} is not a resource and a count: write one like gpu:2"
            )
        if match[2] and models.setdefault(match[1], match[2]) != match[2]:
            raise InvalidInput(f"a node has one model of {match[1]} here: ask for only one")
        resources[match[1]] = _rounded_up(int(match[3] or 1) * times, among)
    resources = {name: count for name, count in resources.items() if count}
    return resources, {name: model for name, model in models.items() if name in resources}


def _memory(given: Given, cores: int, gpus: int) -> int | None:
    if "mem-per-gpu" in given and not gpus:
        raise InvalidInput("--mem-per-gpu needs a GPU: add --gpus")
    for name, times in zip(MEMORY, (1, cores, gpus), strict=True):
        if (size := _read(given, name, values.parse_memory)) is not None:
            return size * times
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
