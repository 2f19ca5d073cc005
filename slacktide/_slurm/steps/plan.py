"""Works out how many tasks a step has, on how many nodes, and what each of them takes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slacktide._formats.units import counted
from slacktide._slurm import hostlist, values
from slacktide._slurm.options import Given, listed
from slacktide._slurm.request import SlurmRequest, interpret
from slacktide.errors import InvalidInput


class StepRoom(NamedTuple):
    """This is what a job has on a node, or what a step needs there."""

    cores: int
    gpus: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StepPlan:
    """This is a step that has yet to be given its nodes."""

    request: SlurmRequest
    # All the job's nodes, in order.
    rooms: Mapping[str, StepRoom]
    # Those that it may use.
    candidates: Sequence[str]
    # These two have an item for each node of the step.
    ranks: Sequence[Sequence[int]]
    needs: Sequence[StepRoom]
    cores_per_task: int
    gpus_per_task: int


def number(env: Mapping[str, str], variable: str, default: int) -> int:
    text = env.get(variable, "")
    return int(text) if text.isdecimal() else default


def plan_step(given: Given, env: Mapping[str, str]) -> StepPlan:
    """`env` describes the job."""
    rooms = _rooms(env)
    request = interpret(_with_the_jobs_size(given, env, rooms))
    candidates = _candidates(request, list(rooms))
    ranks = _distributed(request)
    cores = _cores_per_task(request, env, min(rooms[node].cores for node in candidates))
    gpus = request.resources.get("gpu", 0)
    gpus_per_task = gpus // request.tasks_per_node if given.get("gpus-per-task") else 0
    most = StepRoom(
        *(max(sizes) for sizes in zip(*(rooms[node] for node in candidates), strict=True))
    )
    for wanted, there, what in ((request.cores, most.cores, "core"), (gpus, most.gpus, "GPU")):
        if wanted > there and not (what == "core" and "overcommit" in given):
            raise InvalidInput(
                f"the step asks for {counted(wanted, what)} on a node, and its job has {there}"
            )
    return StepPlan(
        request=request,
        rooms=rooms,
        candidates=candidates,
        ranks=ranks,
        needs=[
            StepRoom(min(cores * len(here), most.cores), gpus_per_task * len(here) or gpus)
            for here in ranks
        ],
        cores_per_task=cores,
        gpus_per_task=gpus_per_task,
    )


def _rooms(env: Mapping[str, str]) -> dict[str, StepRoom]:
    nodes = listed(env.get("SLACKTIDE_NODES", "")) or [env.get("SLACKTIDE_NODE", "")]
    cores = values.parse_repeats(env.get("SLURM_JOB_CPUS_PER_NODE", "")) or [1]
    gpus = len(listed(env.get("SLURM_JOB_GPUS", "")))
    return {node: StepRoom(n, gpus) for node, n in zip(nodes, itertools.cycle(cores))}


def _with_the_jobs_size(
    given: Given, env: Mapping[str, str], rooms: Mapping[str, StepRoom]
) -> Given:
    """A step has its job's nodes and tasks, but for what its own options imply."""
    given = dict(given)
    if not given.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        is_narrowed = given.keys() & {"nodes", "nodelist", "nodefile", "exclude", "relative"}
        if is_narrowed and env.get("SLURM_NTASKS_PER_NODE") and "SLURM_STEP_ID" not in env:
            given["ntasks-per-node"] = env["SLURM_NTASKS_PER_NODE"]
        elif env.get("SLURM_NTASKS"):
            given["ntasks"] = env["SLURM_NTASKS"]
    if "nodes" not in given:
        named = len(interpret(given).only_nodes)
        left = set(rooms) - set(hostlist.expand(given.get("exclude", "")))
        nodes = named or len(left) - number(given, "relative", 0)
        if "SLURM_STEP_ID" in env:
            nodes = min(nodes, number(env, "SLURM_STEP_NUM_NODES", nodes))
        given["nodes"] = str(max(1, min(nodes, number(given, "ntasks", nodes))))
    return given


def _candidates(request: SlurmRequest, nodes: Sequence[str]) -> list[str]:
    if strangers := [node for node in request.only_nodes if node not in nodes]:
        raise InvalidInput(f"{strangers[0]} is not one of the job's nodes, {','.join(nodes)}")
    if (relative := request.given.get("relative")) and not relative.isdecimal():
        raise InvalidInput("--relative is the number of one of the job's nodes, from 0")
    found = [
        node
        for node in nodes[int(relative or 0) :]
        if node in (request.only_nodes or [node]) and node not in request.exclude_nodes
    ]
    if len(found) < request.nodes:
        raise InvalidInput(
            f"the step asks for {counted(request.nodes, 'node')}, and its job has {len(found)} "
            "that it may use"
        )
    return found[: request.nodes] if relative else found


def _distributed(request: SlurmRequest) -> list[Sequence[int]]:
    tasks, nodes = request.tasks, request.nodes
    cyclic = [range(node, tasks, nodes) for node in range(nodes)]
    if request.given.get("distribution", "").lower().startswith("cyclic"):
        return list(cyclic)
    ends = itertools.accumulate(map(len, cyclic), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _cores_per_task(request: SlurmRequest, env: Mapping[str, str], node_cores: int) -> int:
    """Those that it asks for, or else those of one of its job's tasks, as far as they go round."""
    asked = max(1, request.cores // request.tasks_per_node)
    if "cpus-per-task" in request.given:
        return asked
    if request.given.keys() & {"exact", "exclusive"}:
        share = 1
    elif "SLURM_STEP_ID" in env:
        share = number(env, "OMP_NUM_THREADS", 1)
    else:
        job_nodes = number(env, "SLURM_JOB_NUM_NODES", 1) or 1
        share = node_cores // (-(-number(env, "SLURM_NTASKS", 1) // job_nodes) or 1)
    share = number(env, "SLURM_CPUS_PER_TASK", share)
    return max(asked, min(share, node_cores // request.tasks_per_node))
