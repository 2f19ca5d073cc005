"""This module makes up a capacity trace, or a workload, to suit the other."""

import heapq
import math
import random
import statistics
from collections.abc import Iterator

from slacktide_simulator.traces import (
    MAX_NODES,
    CapacityTrace,
    Step,
    TraceJob,
    TraceStage,
    Workload,
)

HOUR = 3600
DAY = 24 * HOUR
# The part of the cores that the jobs ask for.
LOAD = 0.55
SERVER_CORES = 40
FLOOR_CORES = 4
MEAN_NODE_CORES = 24
MAX_GENERATED_JOBS = 2_000
MAX_GENERATED_NODE_DAYS = 20_000


def generate_capacity(
    nodes: int, start: float, end: float, seed: int, server_cores: int = SERVER_CORES
) -> CapacityTrace:
    """Each node has what a provider's other VMs leave of a server, and all of it at the end."""
    end = min(end, start + MAX_GENERATED_NODE_DAYS * DAY / nodes)
    traces = {}
    for index in range(nodes):
        rng = random.Random(f"capacity {seed} {index}")
        steps = [Step(start, server_cores * 1000)]
        for time, free in _free_cores(rng, start - DAY, end):
            step = Step(max(round(time), start), free * server_cores // SERVER_CORES * 1000)
            if step.time == steps[-1].time:
                steps.pop()
            steps.append(step)
        traces[f"node-{index + 1:03}"] = [*steps, Step(end + 1, server_cores * 1000)]
    return CapacityTrace(traces)


def _free_cores(rng: random.Random, time: float, end: float) -> Iterator[tuple[float, int]]:
    """VMs arrive at a rate that differs between servers and drifts, and most are short-lived."""
    usual_per_hour = rng.lognormvariate(math.log(0.6), 1.0)
    free, drift_at, per_hour = SERVER_CORES, time, usual_per_hour
    departures: list[tuple[float, int]] = []
    while time < end:
        if time >= drift_at:
            per_hour, drift_at = usual_per_hour * rng.lognormvariate(0, 0.5), time + DAY
        arrival = time + rng.expovariate(per_hour / HOUR)
        time = min(arrival, drift_at, end, departures[0][0] if departures else end)
        if departures and departures[0][0] == time:
            free += heapq.heappop(departures)[1]
            yield time, free
        elif time == arrival and free - (size := rng.choice((2, 2, 4, 4, 8, 16))) >= FLOOR_CORES:
            heapq.heappush(departures, (time + rng.lognormvariate(math.log(2 * HOUR), 1.5), size))
            free -= size
            yield time, free


def capacity_for(workload: Workload, seed: int, nodes: int | None = None) -> CapacityTrace:
    """Nodes that hold the workload's widest task, and enough of them unless `nodes` is given."""
    stages = [stage for job in workload.jobs for stage in job.stages]
    widest = max((stage.millicores for stage in stages if not stage.divisible), default=0)
    server_cores = max(SERVER_CORES, math.ceil(2 * widest / 1000))
    start, last = workload.jobs[0].submit, workload.jobs[-1].submit
    longest = max(max(stage.durations) for stage in stages)
    if nodes is None:
        busy_cores = sum(job.core_seconds for job in workload.jobs) / max(last - start, longest, 1)
        node_cores = MEAN_NODE_CORES * server_cores / SERVER_CORES
        nodes = max(math.ceil(busy_cores / LOAD / node_cores), 2, *(s.nodes for s in stages))
    end = last + 2 * longest + HOUR
    return generate_capacity(min(nodes, MAX_NODES), start - DAY, end, seed, server_cores)


def workload_for(capacity: CapacityTrace, seed: int, nodes: int | None = None) -> Workload:
    """Jobs for the whole trace, or for a pool of `nodes` of it, after some history has built up."""
    rng = random.Random(f"workload {seed}")
    span = capacity.end - capacity.start or 2 * DAY
    cores = capacity.mean_cores() * (nodes / len(capacity.nodes) if nodes else 1)
    usual = statistics.median(
        max(step.millicores for step in steps) for steps in capacity.nodes.values()
    )
    widest = min(max(int(usual // 4000), 1), 8)
    time, last = capacity.start + min(span / 5, DAY), capacity.start + span * 0.8
    jobs: list[TraceJob] = []
    while time <= last and len(jobs) < MAX_GENERATED_JOBS:
        jobs.append(_job(rng, len(jobs) + 1, round(time), widest, min(span / 40, 1.5 * HOUR)))
        mean_work = statistics.fmean(job.core_seconds for job in jobs[-200:])
        time += rng.expovariate(max(cores, 0.001) * LOAD / mean_work)
    return Workload(jobs)


def _job(rng: random.Random, number: int, submit: float, widest: int, typical: float) -> TraceJob:
    """Most jobs are short, and the long ones are most of the work."""
    is_short = rng.random() < 0.5
    estimate = math.ceil(typical * rng.lognormvariate(-3.5 if is_short else 0, 0.6))
    tasks = rng.randint(1, 6) if is_short else rng.randint(4, 20)
    stage = TraceStage(
        name="main",
        millicores=1000 * (1 if is_short else rng.choice((max(widest // 2, 1), widest))),
        estimate_seconds=estimate,
        durations=[math.ceil(estimate * rng.lognormvariate(0, 0.15)) for _ in range(tasks)],
    )
    return TraceJob(id=str(number), submit=submit, stages=[stage], user=f"user-{rng.randint(1, 5)}")
