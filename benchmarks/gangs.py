"""Runs the parallel jobs of two real logs as gangs, beside EASY backfilling.

SLACKTIDE_TEST_DATA=FOLDER python -m benchmarks.gangs
"""

import heapq
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.markdown import table
from benchmarks.parts import run_parts
from slacktide._formats.units import format_duration
from slacktide_scheduler.settings import Policy
from slacktide_simulator.engine import simulate
from slacktide_simulator.fitting import fit
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import CapacityTrace, Step, Workload

DATA = Path(os.environ.get("SLACKTIDE_TEST_DATA", ""))
# Each with its processors, which are nodes of one core here.
LOGS = {"KTH": ("KTH-SP2.swf", 100), "HPC2N": ("HPC2N.swf", 240)}
# Slowdown counts no job as shorter than this, as is usual.
BOUND_SECONDS = 10.0
WIDEST_PART = 0.05


class RigidJob(NamedTuple):
    id: str
    submit: float
    seconds: float
    estimate: float
    nodes: int


def easy(jobs: Sequence[RigidJob], nodes: int) -> dict[str, float]:
    """When each job ends under EASY backfilling (Lifka, 1995), as Mu'alem and Feitelson state it.

    Jobs start in order. The first that does not fit is promised the time at which, by the
    estimates, it will. A later one may start if it ends by then, or takes only nodes left over.
    """
    arriving, ends = list(reversed(jobs)), dict[str, float]()
    waiting: list[RigidJob] = []
    # When each really ends, when it is expected to, and its nodes.
    running: list[tuple[float, float, int]] = []
    while arriving or waiting:
        now = min(
            arriving[-1].submit if arriving else math.inf, running[0][0] if running else math.inf
        )
        while running and running[0][0] <= now:
            nodes += heapq.heappop(running)[2]
        while arriving and arriving[-1].submit <= now:
            waiting.append(arriving.pop())
        promised, spare, passed = math.inf, 0, list[RigidJob]()
        for job in waiting:
            is_in_time = now + job.estimate <= promised
            if job.nodes <= nodes and (is_in_time or job.nodes <= spare):
                nodes -= job.nodes
                spare -= 0 if is_in_time else job.nodes
                ends[job.id] = now + job.seconds
                heapq.heappush(running, (ends[job.id], now + job.estimate, job.nodes))
                continue
            if not passed:
                promised, spare = _promise(job, nodes, running, now)
            passed.append(job)
        waiting = passed
    return ends


def _promise(
    job: RigidJob, free: int, running: Sequence[tuple[float, float, int]], now: float
) -> tuple[float, int]:
    """When it should fit, and how many nodes will be left over then."""
    at = now
    for expected, nodes in sorted((max(expected, now), nodes) for _, expected, nodes in running):
        if free >= job.nodes and expected > at:
            break
        at, free = expected, free + nodes
    return at, free - job.nodes


class Figures(NamedTuple):
    slowdown: float
    utilisation: float
    mean_wait: float
    longest_wait: float
    widest_mean_wait: float
    widest_longest_wait: float

    @classmethod
    def of(cls, jobs: Sequence[RigidJob], ends: Mapping[str, float], nodes: int) -> "Figures":
        """A wait is all the time in which a job does not run, and so includes suspensions."""
        waits = {job: ends[job.id] - job.submit - job.seconds for job in jobs}
        least = sorted(job.nodes for job in jobs)[-math.ceil(WIDEST_PART * len(jobs))]
        widest = [wait for job, wait in waits.items() if job.nodes >= least]
        work = sum(job.seconds * job.nodes for job in jobs)
        return cls(
            fmean(
                max((w + j.seconds) / max(j.seconds, BOUND_SECONDS), 1) for j, w in waits.items()
            ),
            work / nodes / (max(ends.values()) - jobs[0].submit),
            fmean(waits.values()),
            max(waits.values()),
            fmean(widest),
            max(widest),
        )

    def cells(self) -> list[str]:
        waits = (format_duration(round(seconds / 60) * 60) for seconds in self[2:])
        return [f"{self.slowdown:.1f}", f"{self.utilisation:.2%}", *waits]


def slowdown() -> bool:
    policy, met = Policy(), []

    def rows() -> Iterator[list[str]]:
        for name, (path, nodes) in LOGS.items():
            log = read_workload(DATA / "workloads" / "swf" / path)
            steady = [Step(log.jobs[0].submit, 1000)]
            capacity = CapacityTrace({f"node-{number:03}": steady for number in range(nodes)})
            workload = fit(log, capacity, gangs=True)
            jobs = _rigid(workload, policy)
            theirs = Figures.of(jobs, easy(jobs, nodes), nodes)
            yield [f"{name}, EASY", *theirs.cells()]
            result = simulate(Scenario(capacity, workload, policy))
            jcts = dict(zip(result.job_ids, result.jcts, strict=True))
            ours = Figures.of(jobs, {job.id: job.submit + jcts[job.id] for job in jobs}, nodes)
            yield [f"{name}, Slacktide", *ours.cells()]
            met.append(ours.slowdown <= theirs.slowdown / 2)
            met.append(round(ours.utilisation, 4) >= round(theirs.utilisation, 4))

    header = ["Log", "Slowdown", "Utilisation", "Mean wait", "Longest wait"]
    table("Gangs", [*header, "Widest: mean", "Widest: longest"], rows())
    return all(met)


def _rigid(workload: Workload, policy: Policy) -> list[RigidJob]:
    return [
        RigidJob(
            job.id,
            job.submit,
            stage.durations[0],
            stage.estimate_seconds or policy.default_estimate_seconds,
            stage.nodes,
        )
        for job in workload.jobs
        for stage in job.stages
    ]


if __name__ == "__main__":
    if "SLACKTIDE_TEST_DATA" in os.environ:
        run_parts(__doc__, slowdown)
    else:
        print("Skipped: set SLACKTIDE_TEST_DATA to the folder of traces.", file=sys.stderr)
