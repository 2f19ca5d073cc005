"""The simulator against a live cluster: `python -m benchmarks.replay`.

The tasks count their seconds in short sleeps, so that one which is frozen makes no progress, and
so that a host with few cores can stand in for three nodes.
"""

import random
import sys
import time
from statistics import fmean

import click

import slacktide
from benchmarks.markdown import table
from benchmarks.speed.rig import scratch_cluster
from slacktide.results import JobStatus
from slacktide_simulator.engine import simulate
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import CapacityTrace, Step, TraceJob, TraceStage, Workload
from tests.harness import LiveCluster

TOLERANCE = 0.10
# A sleep that ends much too late was frozen, and counts for no more than its length.
TASK = """
import os, sys, time
left = float(sys.argv[int(os.environ["SLACKTIDE_TASK"])])
while left > 0:
    began = time.monotonic()
    time.sleep(min(left, 0.05))
    slept = time.monotonic() - began
    left -= slept if slept < 0.3 else 0.05
"""
CORES_OVER_TIME = {
    "a": [(0, 4), (12, 1), (20, 4), (44, 2), (56, 4)],
    "b": [(0, 4), (26, 0), (36, 4), (62, 2), (70, 4)],
    "c": [(0, 2), (16, 4), (50, 1), (58, 4)],
}


def make_scenario(seed: int) -> Scenario:
    rng = random.Random(seed)
    jobs = []
    for number in range(20):
        estimate = rng.choice((4, 8, 12))
        stage = TraceStage(
            name="main",
            millicores=rng.choice((1000, 1000, 2000)),
            estimate_seconds=estimate,
            durations=[estimate * rng.uniform(0.8, 1.2) for _ in range(rng.randint(1, 4))],
        )
        jobs.append(TraceJob(id=str(number), submit=1 + 3.5 * number, stages=[stage]))
    nodes = {
        name: [Step(at, cores * 1000) for at, cores in steps]
        for name, steps in CORES_OVER_TIME.items()
    }
    return Scenario(CapacityTrace(nodes), Workload(jobs), seed=seed)


def submit(cluster: LiveCluster, job: TraceJob) -> slacktide.Job:
    (stage,) = job.stages
    return cluster.submit(
        [sys.executable, "-I", "-S", "-c", TASK, *map(str, stage.durations)],
        array=f"1-{len(stage.durations)}",
        cores=stage.millicores / 1000,
        estimate=stage.estimate_seconds,
    )


def replay(scenario: Scenario, cluster: LiveCluster) -> list[JobStatus]:
    """The final status of each job."""
    nodes = scenario.capacity.nodes
    cluster.start(**{name: steps[0].millicores // 1000 for name, steps in nodes.items()})
    events = [(job.submit, job) for job in scenario.workload.jobs]
    events += [(step.time, (name, step)) for name, steps in nodes.items() for step in steps[1:]]
    began, handles = time.monotonic(), []
    for at, event in sorted(events, key=lambda pair: pair[0]):
        time.sleep(max(began + at - time.monotonic(), 0))
        match event:
            case TraceJob():
                handles.append(submit(cluster, event))
            case (name, step):
                cluster.set_cores(name, step.millicores // 1000)
    return [handle.wait(timeout=300) for handle in handles]


@click.command()
@click.option("--seed", default=1, show_default=True, help="Chooses the workload.")
def main(seed: int) -> None:
    """Run one short trace live and simulated. Exit 1 if their mean JCTs differ by over 10%."""
    scenario = make_scenario(seed)
    simulated = simulate(scenario)
    with scratch_cluster() as cluster:
        jobs = replay(scenario, cluster)
    if failed := [job.id for job in jobs if job.state != "succeeded"]:
        sys.exit(f"jobs {failed} did not succeed")
    live = fmean(job.ended_at - job.submitted_at for job in jobs)
    floor = fmean(max(job.stages[0].durations) for job in scenario.workload.jobs)
    ratio = live / simulated.mean_jct
    rows = [
        ["Live", f"{live:.1f} s"],
        ["Simulated", f"{simulated.mean_jct:.1f} s"],
        ["With no wait and no shrink", f"{floor:.1f} s"],
    ]
    remark = f"Live over simulated is {ratio:.2f} (target: within {TOLERANCE:.0%})."
    table("Against a live cluster", ["Run", "Mean JCT"], rows, remark)
    sys.exit(abs(ratio - 1) > TOLERANCE)


if __name__ == "__main__":
    main()
