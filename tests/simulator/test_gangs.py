"""Parallel jobs as gangs, and the yardstick that they are measured against."""

from benchmarks.gangs import RigidJob, easy
from slacktide_simulator.engine import simulate
from slacktide_simulator.fitting import fit
from slacktide_simulator.readers.swf import parse_swf
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import CapacityTrace, Step


def log(*jobs):
    """Each job is its submit time, run time and processors."""
    rows = (
        f"{number} {submit} 0 {seconds} {count} -1 -1 {count} {seconds} -1 1 1 1 -1 -1 -1 -1 -1"
        for number, (submit, seconds, count) in enumerate(jobs, 1)
    )
    return parse_swf("\n".join(rows), "a log")


def steady(*cores):
    return CapacityTrace({f"n{n}": [Step(0, count * 1000)] for n, count in enumerate(cores)})


def test_a_parallel_job_spans_the_fewest_nodes_that_hold_it_or_is_skipped():
    workload = fit(log((0, 9, 8), (0, 9, 12), (0, 9, 40)), steady(8, 4, 4), gangs=True)
    stages = [job.stages[0] for job in workload.jobs]
    assert [(stage.nodes, stage.millicores) for stage in stages] == [(1, 8000), (3, 4000)]
    assert "Skipped 1 job" in workload.notes[-1]


def test_a_gang_runs_only_while_all_of_its_nodes_have_room():
    shrinking = [Step(0, 2000), Step(50, 1000), Step(55, 2000)]
    capacity = CapacityTrace({"a": [Step(0, 2000)], "b": shrinking})
    result = simulate(Scenario(capacity, fit(log((0, 100, 4)), capacity, gangs=True)))
    assert (result.jcts, result.suspensions, result.requeues) == ([105], 1, 0)
    assert [forecast.spared for forecast in result.forecasts] == [False]


def test_easy_lets_a_job_pass_only_if_it_cannot_delay_the_first_in_line():
    jobs = [
        RigidJob("running", 0, 100, 100, 2),
        RigidJob("first in line", 1, 10, 10, 4),
        RigidJob("takes the spare node", 2, 500, 500, 1),
        RigidJob("would delay it", 3, 5, 200, 1),
        RigidJob("ends in time", 4, 50, 90, 2),
    ]
    assert easy(jobs, nodes=5) == {
        "running": 100,
        "first in line": 110,
        "takes the spare node": 502,
        "would delay it": 115,
        "ends in time": 54,
    }
