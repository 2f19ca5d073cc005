"""Whose task goes next, inside a queue and under each baseline."""

import pytest

from slacktide_scheduler.passes import run
from slacktide_scheduler.reports.diagnosis import Held
from slacktide_scheduler.settings import Absolute, Order, QueueSettings
from tests.virtual import GIB, ONE_QUEUE, cluster_of, stage


def order_of_starts(jobs, cores=1, queues=ONE_QUEUE, **settings):
    """All are submitted together, and are numbered from 1."""
    cluster = cluster_of(cores, queues=queues, **settings)
    with cluster.at_once():
        for fields in jobs:
            cluster.submit(takes=1, **fields)
    cluster.advance(10)
    return cluster.granted()


def test_priority_goes_before_less_work():
    jobs = [{"priority": 2, "estimate": 1}, {"estimate": 50}, {"priority": 5, "estimate": 99}]
    assert order_of_starts(jobs) == [3, 2, 1]


def test_least_work_goes_first_and_then_the_earliest():
    jobs = [{"estimate": 10, "tasks": 2}, {"estimate": 15}, {"estimate": 5}, {"estimate": 15}]
    assert order_of_starts(jobs) == [3, 2, 4, 1, 1]


def test_work_counts_cores_and_stages_that_are_still_blocked():
    cluster = cluster_of(2, queues=ONE_QUEUE)
    with cluster.at_once():
        cluster.submit(stage("a", estimate=1), stage("b", estimate=100, after=["a"]))
        cluster.submit(cores=2, estimate=8)
        least = cluster.submit(estimate=10)
    assert cluster.granted()[0] == least


def test_a_user_below_an_equal_share_goes_before_less_work():
    jobs = [{"user": "ann", "tasks": 4, "estimate": 1}, {"user": "bob", "tasks": 4, "estimate": 99}]
    assert sorted(order_of_starts(jobs, cores=4)[:4]) == [1, 1, 2, 2]


def test_a_task_passes_one_that_does_not_fit():
    cluster = cluster_of(3, queues=ONE_QUEUE)
    cluster.submit(cores=2)
    cluster.submit(cores=2, estimate=1)
    assert cluster.running(cluster.submit(estimate=100)) == 1


def test_why_counts_the_jobs_that_will_go_first():
    cluster = cluster_of(1, queues=ONE_QUEUE)
    jobs = [cluster.submit(estimate=estimate) for estimate in (1, 30, 10, 11, 500)]
    assert [cluster.why(job).jobs_ahead for job in jobs[1:]] == [2, 0, 1, 3]


def test_fifo_is_one_line_by_submit_time():
    queues = (QueueSettings(name="a"), QueueSettings(name="b"))
    jobs = [
        {"queue": "a", "tasks": 3, "estimate": 99, "priority": 1},
        {"queue": "b", "user": "bob", "estimate": 1, "priority": 5},
    ]
    assert order_of_starts(jobs, cores=2, queues=queues, order=Order.FIFO) == [1, 1, 1, 2]


def test_fair_serves_the_user_who_holds_least():
    jobs = [{"user": "ann", "tasks": 2}, {"user": "ann", "tasks": 2}, {"user": "bob", "tasks": 2}]
    assert order_of_starts(jobs, cores=4, order=Order.FAIR) == [1, 3, 1, 3, 2, 2]


def test_capacity_shares_between_queues_and_is_first_come_inside_each():
    queues = (QueueSettings(name="a"), QueueSettings(name="b"))
    jobs = [
        {"queue": "a", "tasks": 2, "estimate": 99},
        {"queue": "a", "estimate": 1, "priority": 5},
        {"queue": "b", "tasks": 2},
    ]
    assert order_of_starts(jobs, cores=4, queues=queues, order=Order.CAPACITY) == [1, 3, 1, 3, 2]


@pytest.mark.parametrize("order", [Order.FIFO, Order.FAIR, Order.CAPACITY])
def test_no_baseline_preempts_by_priority(order):
    cluster = cluster_of(1, queues=ONE_QUEUE, order=order)
    first = cluster.submit(priority=1)
    cluster.submit(priority=5)
    cluster.advance(100)
    assert cluster.running(first) == 1


def test_a_held_job_starts_nothing_new_until_it_is_released():
    cluster = cluster_of(2)
    job = cluster.submit(tasks=4)
    cluster.hold(job)
    cluster.finish(job)
    assert cluster.counts(job) == {"succeeded": 1, "running": 1, "pending": 2}
    assert cluster.why(job) == Held()
    cluster.hold(job, False)
    assert cluster.running(job) == 2


def test_time_on_hold_does_not_raise_a_jobs_rank():
    cluster = cluster_of(1, queues=ONE_QUEUE, age_after_seconds=10)
    busy = cluster.submit()
    held = cluster.submit(priority=2)
    cluster.hold(held)
    cluster.advance(100)
    cluster.hold(held, False)
    normal = cluster.submit()
    cluster.finish(busy)
    assert cluster.running(normal) == 1


@pytest.mark.parametrize(
    ("maximum", "memory"),
    [(Absolute(None, 2 * GIB), lambda _: GIB), (Absolute(2000), lambda number: GIB + number)],
    ids=["alike and short of memory", "all different and short of cores"],
)
def test_jobs_that_one_limit_holds_are_passed_in_one_step(maximum, memory):
    cluster = cluster_of(4, queues=(QueueSettings(name="capped", max=maximum),))
    with cluster.at_once():
        jobs = [cluster.submit(memory_bytes=memory(n)) for n in range(2 * run.MAX_JOBS_SKIPPED)]
    passes = []
    cluster.on_pass = passes.append
    cluster.finish(jobs[0])
    assert cluster.granted() == jobs[:3]
    # One pass starts the next task, and one follows the report that it has started.
    assert len(passes) == 2
