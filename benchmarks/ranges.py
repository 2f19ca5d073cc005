"""Measures the ranges that are forecast for jobs' ends. docs/figures.md has the method."""

import gc
import math
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks import placing
from benchmarks.completion import CASES, case
from benchmarks.markdown import table
from benchmarks.parts import run_parts
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.command import GC_THRESHOLDS
from slacktide_rm.core.outlook import Forecaster
from slacktide_scheduler.outlook.ranges import Likely
from slacktide_simulator.engine import Simulation
from slacktide_simulator.scenario import Scenario

# Of a case with more jobs, every second is asked about, or every third, and so on.
MOST_ASKED = 100
COST_CASES = (placing.arrays, 100), (placing.different_jobs, 100), (placing.different_jobs, 1_000)


class AskedJob(NamedTuple):
    record: JobRecord
    end: Likely | None
    # Now plus the estimate.
    plain: float


class AskingSimulation(Simulation):
    """A job is asked about once, after the pass that follows its submit."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, lambda: None)
        self.asked: dict[int, AskedJob] = {}
        self._every = math.ceil(len(scenario.workload.jobs) / MOST_ASKED)

    def _step(self) -> bool:
        decided, now = super()._step(), self._clock.now
        managers = self.cluster.jobs.managers.items()
        if new := [m for job, m in managers if not job % self._every and job not in self.asked]:
            forecaster = Forecaster(self.cluster, now)
            deque(forecaster.work_out(), maxlen=0)
            for manager in new:
                (stage,), record = manager.stages, manager.record
                end = forecaster.of(record).end
                self.asked[record.id] = AskedJob(record, end, now + stage.request.estimate)
        return decided


def cells(jobs: Sequence[AskedJob]) -> list[str]:
    """A job that got no range counts as a miss, and as off by as much as the plain guess."""
    ends = [(job, job.record.ended_at or 0.0) for job in jobs]
    held = fmean(bool(job.end and job.end.early <= end <= job.end.late) for job, end in ends)
    error = fmean(abs((job.end.middle if job.end else job.plain) - end) for job, end in ends)
    plain = fmean(abs(job.plain - end) for job, end in ends)
    width = fmean(job.end.late - job.end.early for job in jobs if job.end)
    return [
        *(f"{len(jobs)}", f"{held:.0%}", f"{width:,.0f}"),
        *(f"{error:,.0f}", f"{plain:,.0f}", f"{error / plain:.2f}"),
    ]


def measure(order: str) -> None:
    asked = {}
    for name in CASES:
        simulation = AskingSimulation(case(name).choose(order=order))
        simulation.run()
        asked[name] = list(simulation.asked.values())
    rows = [[name, *cells(jobs)] for name, jobs in asked.items()]
    rows.append(["**All**", *cells([job for jobs in asked.values() for job in jobs])])
    errors = ["Error of the middle (s)", "Of now plus the estimate (s)", "Ratio"]
    table(f"Ranges under {order}", ["Case", "Jobs", "In range", "Width (s)", *errors], rows)


def fifo() -> None:
    measure("fifo")


def default() -> None:
    measure("short-first")


def cost() -> None:
    """The CPU time of one forecast for a full cluster, with the server's garbage collector."""
    gc.set_threshold(*GC_THRESHOLDS)
    rows = []
    for work, nodes in COST_CASES:
        bench = placing.Bench(nodes)
        bench.submit(work(nodes, bench.rng))
        bench.fill()
        # The submits' own objects would be old by now in a server.
        gc.collect()
        cluster, steps = bench.cluster, []
        forecaster, before = Forecaster(cluster, bench.clock.now), time.thread_time()
        for _ in forecaster.work_out():
            steps.append((after := time.thread_time()) - before)
            before = after
        records = [manager.record for manager in cluster.jobs.managers.values()]
        told = fmean(bool(forecaster.of(record).end) for record in records)
        sizes = (f"{len(each):,}" for each in (records, cluster.attempts.by_id))
        times = f"{sum(steps):.1f} s", f"{max(steps) * 1000:.0f} ms"
        rows.append([work.__name__, f"{nodes:,}", *sizes, f"{told:.0%}", *times])
    header = ["Work", "Nodes", "Jobs", "Running tasks", "With a range", "CPU time", "Longest step"]
    table("One forecast", header, rows)


if __name__ == "__main__":
    if "SLACKTIDE_TEST_DATA" in os.environ:
        run_parts(__doc__, fifo, default, cost)
    else:
        print("Skipped: set SLACKTIDE_TEST_DATA to the folder of traces.", file=sys.stderr)
