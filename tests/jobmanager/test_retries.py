"""Automatic retries, and `retry`."""

import pytest

from slacktide._protocol.messages import EndKind
from slacktide.errors import InvalidInput, Refused
from slacktide_jobmanager.sizes import NewLimits
from slacktide_scheduler.settings import QueueSettings
from tests.virtual import GIB, cluster_of, stage


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (EndKind.EXITED, "exit_code"),
        (EndKind.TIME_LIMIT, "time_limit"),
        (EndKind.OUT_OF_MEMORY, "out_of_memory"),
        (EndKind.INPUT_FAILED, "input_failed"),
    ],
)
def test_a_failing_task_is_tried_once_more_for_each_retry(kind, reason):
    cluster = cluster_of(1)
    job = cluster.submit(retries=2)
    for number in (1, 2, 3):
        assert cluster.processes(job)[0][1].launch.number == number
        cluster.finish(job, exit_code=1, kind=kind)
    assert (cluster.state(job), cluster.task(job).cause.reason) == ("failed", reason)


def test_a_command_that_cannot_start_fails_at_once_whatever_its_retries():
    cluster = cluster_of(1)
    job = cluster.submit(retries=5)
    cluster.finish(job, exit_code=127, kind=EndKind.START_FAILED, detail="no command work")
    assert (cluster.state(job), cluster.task(job).cause.detail) == ("failed", "no command work")


def test_a_task_that_is_evicted_many_times_keeps_its_id_and_uses_no_retry():
    cluster = cluster_of(1, restart_on_shrink=True)
    job = cluster.submit()
    for _ in range(15):
        cluster.finish(job, kind=EndKind.EVICTED)
        cluster.resize("n1", 0)
        assert cluster.counts(job) == {"pending": 1}
        cluster.resize("n1", 1)
    cluster.finish(job)
    task = cluster.task(job)
    assert (task.state, task.attempts, task.failures) == ("succeeded", 31, 0)
    assert len(task.story) <= 20


def failed_map_reduce(cluster):
    job = cluster.submit(stage("map", tasks=3), stage("reduce", after=["map"]))
    cluster.finish(job)
    cluster.finish(job, exit_code=137, kind=EndKind.OUT_OF_MEMORY)
    cluster.finish(job)
    assert cluster.state(job) == "failed"
    return job


def test_retry_reruns_what_failed_with_new_limits_and_revives_its_dependants():
    cluster = cluster_of(4)
    job = failed_map_reduce(cluster)
    assert cluster.retry(job, memory_bytes=8 * GIB) == 2
    [(_, process)] = cluster.processes(job)
    assert (process.launch.index, process.amount("memory")) == (2, 8 * GIB)
    cluster.finish(job)
    assert cluster.processes(job)[0][1].launch.stage.memory_bytes is None
    cluster.finish(job)
    assert (cluster.state(job), cluster.counts(job)) == ("succeeded", {"succeeded": 4})


def test_a_second_failure_cancels_the_revived_dependants_again():
    cluster = cluster_of(4)
    job = cluster.submit(stage("map", tasks=2), stage("reduce", after=["map"]))
    for _ in range(2):
        cluster.finish(job, index=1, exit_code=1)
        assert cluster.counts(job) == {"failed": 1, "running": 1, "cancelled": 1}
        assert cluster.retry(job) == 2


def test_retry_with_nothing_to_rerun_changes_nothing():
    cluster = cluster_of(4)
    job = failed_map_reduce(cluster)
    assert cluster.retry(job, "reduce") == 0
    assert (cluster.state(job), cluster.core.jobs.managers) == ("failed", {})


def test_retry_with_bad_limits_changes_nothing():
    cluster = cluster_of(4, queues=(QueueSettings(name="q", max_task_millicores=2000),))
    job = failed_map_reduce(cluster)
    with pytest.raises(Refused, match="at most 2 cores"):
        cluster.retry(job, millicores=3000)
    with pytest.raises(InvalidInput):
        cluster.retry(job, time_limit_seconds=-1)
    assert not cluster.core.jobs.managers


def test_retry_revives_a_cancelled_array():
    cluster = cluster_of(2)
    job = cluster.submit(each_input=["/a", "/b", "/c", "/d"], takes=1)
    cluster.advance(1)
    cluster.cancel(job)
    assert cluster.retry(job) == 2
    cluster.advance(1)
    assert cluster.counts(job) == {"succeeded": 4}


def test_retry_waits_for_a_cancel_to_finish():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.lag("n1")
    cluster.cancel(job)
    with pytest.raises(Refused, match="still being cancelled"):
        cluster.retry(job)


def test_a_job_that_was_cancelled_for_another_is_revived_after_that_one():
    cluster = cluster_of(2)
    first = cluster.submit()
    second = cluster.submit(after=[first])
    cluster.finish(first, exit_code=1)
    with pytest.raises(Refused, match=f"comes after job {first}, so retry that one"):
        cluster.retry(second)
    cluster.retry(first)
    cluster.retry(second)
    assert cluster.counts(second) == {"blocked": 1}
    cluster.finish(first)
    assert cluster.running(second) == 1


def test_a_retry_in_the_same_pass_as_the_jobs_end_revives_it():
    cluster = cluster_of(1)
    job = cluster.submit(cores=2)
    with cluster.at_once():
        cluster.cancel(job)
        cluster.retry(job, millicores=1000)
    assert cluster.running(job) == 1


def test_two_retries_that_read_the_same_failures_rerun_each_once():
    cluster = cluster_of(4)
    job = cluster.submit(tasks=2)
    cluster.finish(job, exit_code=1)
    stale = cluster.task(job)
    cluster.retry(job)
    manager = cluster.manager(job)
    assert cluster.core.jobs.retry(manager, "", [stale], NewLimits(), {}, cluster.now) == 0


def test_a_queues_time_limit_counts_afresh_from_a_retry_even_after_a_reload():
    cluster = cluster_of(1, queues=(QueueSettings(name="q", max_job_seconds=100),))
    job = cluster.submit()
    cluster.advance(100)
    assert cluster.task(job).cause.reason == "job_time_limit"
    cluster.retry(job)
    cluster.reload(cluster.policy)
    cluster.advance(99)
    assert cluster.state(job) == "running"
    cluster.advance(1)
    assert cluster.state(job) == "cancelled"
