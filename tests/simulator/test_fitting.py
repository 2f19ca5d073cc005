import pytest

from slacktide.errors import InvalidInput
from slacktide_simulator.fitting import fit
from slacktide_simulator.generate import LOAD, capacity_for, generate_capacity, workload_for
from slacktide_simulator.traces import CapacityTrace, Step, TraceJob, TraceStage, Workload

DAY = 86_400
NODES = CapacityTrace({"a": [Step(0, 64_000), Step(100, 40_000)], "b": [Step(0, 8_000)]})


def job(name, cores, submit=0, **fields):
    stage = TraceStage(name="main", millicores=cores * 1000, durations=[50], **fields)
    return TraceJob(id=name, submit=submit, stages=[stage])


def test_a_parallel_job_is_split_to_a_width_that_lasts_with_its_work_kept():
    fitted = fit(Workload([job("wide", 90, divisible=True), job("ok", 40, divisible=True)]), NODES)
    assert [(j.stages[0].millicores, j.tasks) for j in fitted.jobs] == [(30_000, 3), (40_000, 1)]
    assert fitted.notes == [
        "Split 1 job wider than any node usually is (40 cores) into equal tasks."
    ]


def test_a_parallel_job_is_not_left_at_a_width_that_nodes_seldom_have():
    nodes = CapacityTrace({"a": [Step(0, 40_000), Step(10, 20_000), Step(100, 40_000)]})
    (fitted,) = fit(Workload([job("wide", 40, divisible=True)]), nodes).jobs
    assert (fitted.stages[0].millicores, fitted.tasks) == (20_000, 2)


def test_a_job_with_a_task_wider_than_any_node_is_skipped_by_name():
    fitted = fit(Workload([job("wide", 65), job("ok", 64)]), NODES)
    assert [j.id for j in fitted.jobs] == ["ok"]
    assert "job 'wide' asks for 65 cores, and the most that a node has is 64" in fitted.notes[0]


def test_cores_and_memory_must_fit_on_the_same_node():
    nodes = CapacityTrace({"wide": [Step(0, 8_000, 2**30)], "deep": [Step(0, 1_000, 2**35)]})
    jobs = [job("both", 8, memory_bytes=2**35), job("deep", 1, memory_bytes=2**35)]
    assert [j.id for j in fit(Workload(jobs), nodes).jobs] == ["deep"]


def test_a_workload_of_which_nothing_fits_is_refused():
    with pytest.raises(InvalidInput, match="no job can run"):
        fit(Workload([job("wide", 65)]), NODES)


def test_a_workload_that_outlasts_the_trace_is_pointed_out():
    assert "ends before 1 of 1 job" in fit(Workload([job("late", 1, submit=500)]), NODES).notes[0]


def test_the_seed_fixes_what_is_generated():
    first, again, other = (generate_capacity(4, 0, DAY, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert workload_for(first, 1) == workload_for(first, 1) != workload_for(first, 2)


def test_a_generated_workload_fits_its_trace_and_loads_it_as_stated():
    capacity = generate_capacity(32, 0, 10 * DAY, seed=1)
    workload = workload_for(capacity, seed=1)
    busy = sum(j.core_seconds for j in workload.jobs) / (workload.jobs[-1].submit - DAY)
    assert busy / capacity.mean_cores() == pytest.approx(LOAD, rel=0.15)
    assert fit(workload, capacity).notes == []


def test_a_generated_trace_holds_the_widest_task_and_covers_every_arrival():
    workload = Workload([job("wide", 200), job("late", 1, submit=3 * DAY)])
    assert fit(workload, capacity_for(workload, seed=1)).notes == []
