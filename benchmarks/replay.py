"""The simulator against a live cluster: `python -m benchmarks.replay`.

The tasks count their seconds in short sleeps, so that one which is frozen makes no progress, and
so that a host with few cores can stand in for three nodes.
"""

import dataclasses
import random
import sys
import time
from statistics import fmean, median

import click

import slacktide
from benchmarks.markdown import table
from benchmarks.moves import Mover
from benchmarks.speed.rig import scratch_cluster
from slacktide.results import JobStatus
from slacktide.spec import Checkpoint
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
# With moves, tasks are longer, and shrinks last while another node has room.
LASTING_SHRINKS = {
    "a": [(0, 8), (10, 0), (50, 8)],
    "b": [(0, 8), (32, 1), (75, 8)],
    "c": [(0, 1), (8, 10), (54, 2), (80, 10)],
}


def make_scenario(seed: int, *, moves: bool) -> Scenario:
    rng = random.Random(seed)
    jobs = []
    for number in range(16 if moves else 20):
        estimate = rng.choice((10, 15, 20) if moves else (4, 8, 12))
        stage = TraceStage(
            name="main",
            millicores=rng.choice((1000, 1000, 2000)),
            estimate_seconds=estimate,
            durations=[
                estimate * rng.uniform(0.8, 1.2) for _ in range(rng.randint(1, 2 if moves else 4))
            ],
        )
        jobs.append(TraceJob(id=str(number), submit=1 + 3.5 * number, stages=[stage]))
    nodes = {
        name: [Step(at, cores * 1000) for at, cores in steps]
        for name, steps in (LASTING_SHRINKS if moves else CORES_OVER_TIME).items()
    }
    return Scenario(CapacityTrace(nodes), Workload(jobs), seed=seed)


def measure_move_seconds() -> float:
    """On a cluster of its own, so that the replay's scheduler knows no more than the simulated."""
    with scratch_cluster() as cluster:
        mover = Mover(cluster, 0, shared=False)
        return median(mover.move() for _ in range(3))


def submit(cluster: LiveCluster, job: TraceJob, checkpoint: Checkpoint | None) -> slacktide.Job:
    (stage,) = job.stages
    return cluster.submit(
        [sys.executable, "-I", "-S", "-c", TASK, *map(str, stage.durations)],
        array=f"1-{len(stage.durations)}",
        cores=stage.millicores / 1000,
        estimate=stage.estimate_seconds,
        checkpoint=checkpoint,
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
                handles.append(submit(cluster, event, scenario.checkpoint))
            case (name, step):
                cluster.set_cores(name, step.millicores // 1000)
    return [handle.wait(timeout=300) for handle in handles]


@click.command()
@click.option("--seed", default=1, show_default=True, help="Chooses the workload.")
@click.option("--moves", is_flag=True, help="Let tasks move. It needs root and CRIU.")
def main(seed: int, moves: bool) -> None:
    """Run one short trace live and simulated. Exit 1 if their mean JCTs differ by over 10%."""
    scenario = unmoved = make_scenario(seed, moves=moves)
    if moves:
        seconds = measure_move_seconds()
        scenario = dataclasses.replace(unmoved, checkpoint=Checkpoint.PROCESS, move_seconds=seconds)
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
    if moves:
        rows.insert(2, ["Simulated with no checkpoints", f"{simulate(unmoved).mean_jct:.1f} s"])
        remark += (
            f" There were {sum(job.moves for job in jobs)} moves live and {simulated.moves}"
            f" simulated, each taken to last {scenario.move_seconds:.1f} s."
        )
    table("Against a live cluster", ["Run", "Mean JCT"], rows, remark)
    sys.exit(abs(ratio - 1) > TOLERANCE)


if __name__ == "__main__":
    main()
