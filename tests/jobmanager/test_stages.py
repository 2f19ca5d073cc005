"""Arrays, inputs, stages and jobs that come after others."""

import pytest

from slacktide.errors import InvalidInput, NotFound
from slacktide_jobmanager.records import Reason
from tests.virtual import cluster_of, stage


def launched(cluster, job):
    return [(p.launch.stage.name, p.launch.index) for _, p in cluster.processes(job)]


def test_an_array_of_a_million_is_stored_and_cancelled_as_a_range():
    cluster = cluster_of(2)
    job = cluster.submit(tasks=1_000_000)
    record = cluster.manager(job).stages[0].record
    assert cluster.counts(job) == {"running": 2, "pending": 999_998}
    assert record.fresh == [(3, 1_000_001, 1)]
    assert cluster.cancel(job) == 1_000_000
    assert cluster.counts(job) == {"cancelled": 1_000_000}
    assert (len(cluster.tasks), len(record.unstarted)) == (2, 1)


def test_an_array_runs_exactly_its_indices_in_order():
    cluster = cluster_of(8)
    job = cluster.submit(array="7,0-20:10,3-4")
    assert [index for _, index in launched(cluster, job)] == [0, 3, 4, 7, 10, 20]


def test_an_arrays_limit_counts_suspended_tasks_too():
    cluster = cluster_of(8)
    job = cluster.submit(array="1-5%2", at_most_once=True)
    cluster.resize("n1", 1)
    cluster.add_node("n2", 8)
    assert cluster.counts(job) == {"running": 1, "suspended": 1, "pending": 3}
    cluster.finish(job)
    assert cluster.counts(job) == {"succeeded": 1, "running": 2, "pending": 2}


def test_each_input_gives_one_task_for_each_file_counted_from_1():
    cluster = cluster_of(2)
    job = cluster.submit(each_input=["/a", "/b", "/c"])
    cluster.finish(job)
    launches = [process.launch for _, process in cluster.processes(job)]
    assert [(launch.index, launch.input) for launch in launches] == [(2, "/b"), (3, "/c")]


def test_a_stage_starts_when_every_task_before_it_has_succeeded():
    cluster = cluster_of(8)
    job = cluster.submit(stage("join", after=["a", "b"]), stage("a", tasks=2), stage("b"))
    cluster.finish(job, stage="b")
    cluster.finish(job, stage="a")
    assert cluster.counts(job) == {"succeeded": 2, "running": 1, "blocked": 1}
    cluster.finish(job, stage="a")
    assert launched(cluster, job) == [("join", 1)]
    cluster.finish(job)
    assert cluster.state(job) == "succeeded"


def test_when_a_task_fails_the_others_go_on_and_its_dependants_are_cancelled():
    cluster = cluster_of(8)
    stages = stage("a", tasks=2), stage("b", after=["a"]), stage("c", after=["b"]), stage("other")
    job = cluster.submit(*stages)
    cluster.finish(job, stage="a", exit_code=3)
    assert cluster.counts(job) == {"failed": 1, "running": 2, "cancelled": 2}
    [batch] = cluster.manager(job).stages_by_name["c"].record.unstarted
    assert (batch.cause.reason, batch.cause.detail) == ("dependency", "stage a did not succeed")
    cluster.finish(job)
    cluster.finish(job)
    assert (cluster.state(job), cluster.task(job).exit_code) == ("failed", 3)


def test_a_cycle_is_refused_and_uses_no_id():
    cluster = cluster_of(1)
    with pytest.raises(InvalidInput, match="cycle"):
        cluster.submit(stage("a", after=["b"]), stage("b", after=["a"]))
    assert cluster.submit() == 1


def test_a_job_starts_when_all_that_it_comes_after_have_succeeded():
    cluster = cluster_of(4)
    done, first, second = (cluster.submit() for _ in range(3))
    cluster.finish(done)
    job = cluster.submit(after=[done, first, second])
    cluster.finish(second)
    assert cluster.counts(job) == {"blocked": 1}
    cluster.finish(first)
    assert cluster.running(job) == 1


def test_a_failure_cancels_the_whole_chain_of_jobs_after_it():
    cluster = cluster_of(1)
    jobs = [cluster.submit()]
    for _ in range(3):
        jobs.append(cluster.submit(after=jobs[-1:]))
    cluster.finish(jobs[0], exit_code=1)
    jobs.append(cluster.submit(after=jobs[:1]))
    assert [cluster.state(job) for job in jobs] == ["failed", *["cancelled"] * 4]


def test_a_job_cannot_come_after_one_that_does_not_exist():
    with pytest.raises(NotFound, match="no job 7"):
        cluster_of(1).submit(after=[7])


def test_cancelling_some_tasks_leaves_the_rest():
    cluster = cluster_of(2)
    job = cluster.submit(tasks=10)
    assert cluster.cancel(job, tasks="2-8") == 7
    assert launched(cluster, job) == [("main", 1), ("main", 9)]
    assert cluster.task(job, 2).cause.reason is Reason.CANCELLED
    cluster.durations[job] = 1
    cluster.advance(2)
    assert (cluster.state(job), cluster.counts(job)["succeeded"]) == ("cancelled", 3)


def test_cancelling_a_stage_cancels_its_dependants_and_no_other():
    cluster = cluster_of(2)
    job = cluster.submit(stage("a"), stage("b"), stage("c", after=["a"]))
    with pytest.raises(NotFound, match="has no stage 'd'"):
        cluster.cancel(job, "d")
    cluster.cancel(job, "a")
    assert cluster.counts(job) == {"cancelled": 2, "running": 1}


def test_a_job_is_not_cancelled_until_its_node_has_stopped_it():
    cluster = cluster_of(1)
    job, waiting = cluster.submit(), cluster.submit()
    cluster.lag("n1")
    cluster.cancel(job)
    assert (cluster.state(job), cluster.state(waiting)) == ("running", "pending")
    cluster.catch_up("n1")
    assert (cluster.state(job), cluster.state(waiting)) == ("cancelled", "running")


@pytest.mark.parametrize(("exit_code", "state"), [(0, "succeeded"), (1, "cancelled")])
def test_a_task_that_ends_as_it_is_cancelled_keeps_a_success_and_is_not_retried(exit_code, state):
    cluster = cluster_of(1)
    job = cluster.submit(retries=3)
    cluster.lag("n1")
    cluster.cancel(job)
    cluster.finish(job, exit_code=exit_code)
    cluster.catch_up("n1")
    assert cluster.counts(job) == {state: 1}
