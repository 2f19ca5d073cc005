"""Runs one short trace on a live local cluster and in the simulator, and compares mean JCT.

The tasks count their seconds in short sleeps, so that one which is frozen makes no progress, and
so that a host with few cores can stand in for three nodes. Exits 1 if the two differ by over 10%.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parent.parent))

from simulator.engine import simulate
from simulator.scenario import Scenario
from simulator.traces import Capacity, Job, Stage, Step, Workload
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
        stage = Stage(
            name="main",
            millicores=rng.choice((1000, 1000, 2000)),
            estimate_seconds=estimate,
            durations=[estimate * rng.uniform(0.8, 1.2) for _ in range(rng.randint(1, 4))],
        )
        jobs.append(Job(id=str(number), submit=1 + 3.5 * number, stages=[stage]))
    nodes = {
        name: [Step(at, cores * 1000) for at, cores in steps]
        for name, steps in CORES_OVER_TIME.items()
    }
    return Scenario(Capacity(nodes), Workload(jobs), seed=seed)


def submit(cluster: LiveCluster, job: Job):
    (stage,) = job.stages
    return cluster.submit(
        [sys.executable, "-I", "-S", "-c", TASK, *map(str, stage.durations)],
        array=f"1-{len(stage.durations)}",
        cores=stage.millicores / 1000,
        estimate=stage.estimate_seconds,
    )


def replay(scenario: Scenario, cluster: LiveCluster) -> list:
    """The final status of each job."""
    nodes = scenario.capacity.nodes
    cluster.start(**{name: steps[0].millicores // 1000 for name, steps in nodes.items()})
    events = [(job.submit, job) for job in scenario.workload.jobs]
    events += [(step.time, (name, step)) for name, steps in nodes.items() for step in steps[1:]]
    began, handles = time.monotonic(), []
    for at, event in sorted(events, key=lambda pair: pair[0]):
        time.sleep(max(began + at - time.monotonic(), 0))
        match event:
            case Job():
                handles.append(submit(cluster, event))
            case (name, step):
                cluster.set_cores(name, step.millicores // 1000)
    return [handle.wait(timeout=300) for handle in handles]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="chooses the workload")
    scenario = make_scenario(parser.parse_args().seed)
    simulated = simulate(scenario)
    with tempfile.TemporaryDirectory() as folder:
        cluster = LiveCluster(Path(folder))
        try:
            jobs = replay(scenario, cluster)
        finally:
            cluster.close()
    if failed := [job.id for job in jobs if job.state != "succeeded"]:
        sys.exit(f"jobs {failed} did not succeed")
    live = fmean(job.ended_at - job.submitted_at for job in jobs)
    floor = fmean(max(job.stages[0].durations) for job in scenario.workload.jobs)
    print(f"{len(jobs)} jobs of {simulated.tasks} tasks, and {simulated.shrinks} shrinks")
    print(f"Mean JCT with no wait and no shrink: {floor:.2f} s")
    print(f"Simulated: {simulated.mean_jct:.2f} s, with {simulated.requeues} requeues")
    print(f"Live:      {live:.2f} s, with {sum(job.requeues for job in jobs)} requeues")
    print(f"Live over simulated: {live / simulated.mean_jct:.3f}")
    return int(abs(live / simulated.mean_jct - 1) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
