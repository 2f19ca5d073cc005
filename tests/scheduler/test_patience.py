import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide.spec import OnShrink
from slacktide_scheduler.forecast.patience import best_patience
from slacktide_scheduler.settings import Order, PlacementName
from tests.virtual import cluster_of

HOUR = 3600
DAY = 24 * HOUR


def frozen_after(progress, *, outages=(), spare=4, settings=None, **fields):
    """A task on n1, whose earlier shrinks lasted so long, beside a node with cores to spare."""
    cluster = cluster_of(4, 0, **{"order": Order.FIFO, **(settings or {})})
    for seconds in outages:
        cluster.resize("n1", 0)
        cluster.advance(seconds)
        cluster.resize("n1", 4)
        cluster.advance(60)
    job = cluster.submit(cores=4, estimate=2 * HOUR, **fields)
    cluster.resize("n2", spare)
    cluster.advance(progress)
    cluster.resize("n1", 0)
    return cluster, job


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 30) | st.just(math.inf), st.integers(1, 5))),
    st.integers(0, 60),
)
def test_no_patience_costs_less_than_the_one_chosen(outages, restart):
    def cost(patience):
        return sum(
            weight * (seconds if seconds <= patience else patience + restart)
            for seconds, weight in outages
        )

    assert cost(best_patience(outages, restart)) == min(map(cost, range(40)))


@pytest.mark.parametrize("placement", PlacementName)
@pytest.mark.parametrize("progress", [1, 60, HOUR])
def test_with_no_history_a_task_rides_out_a_brief_shrink(placement, progress):
    cluster, job = frozen_after(progress, settings={"placement": placement})
    cluster.advance(5 + progress / 2)
    cluster.resize("n1", 4)
    assert (cluster.where(job), cluster.running(job)) == (["n1"], 1)


@pytest.mark.parametrize("placement", PlacementName)
@pytest.mark.parametrize("progress", [1, 60, HOUR])
def test_with_no_history_a_task_moves_after_about_the_time_it_has_run(placement, progress):
    cluster, job = frozen_after(progress, settings={"placement": placement})
    cluster.advance(20 + 2 * progress)
    assert (cluster.where(job), cluster.running(job)) == (["n2"], 1)


def test_a_task_soon_moves_from_a_node_whose_shrinks_last_for_days():
    cluster, job = frozen_after(600, outages=[DAY] * 5)
    cluster.advance(120)
    assert cluster.where(job) == ["n2"]


def test_a_task_waits_out_the_shrinks_that_its_node_is_known_for():
    cluster, job = frozen_after(HOUR, outages=[600] * 5)
    cluster.advance(600)
    assert cluster.where(job) == ["n1"]


def test_hours_of_progress_outweigh_a_shrink_that_is_merely_the_longest_yet():
    cluster, job = frozen_after(HOUR, outages=[2] * 20)
    cluster.advance(600)
    assert cluster.where(job) == ["n1"]


def test_a_task_stays_for_a_neighbour_that_is_about_to_end():
    cluster, first = frozen_after(0, outages=[DAY] * 5, spare=0)
    cluster.cancel(first)
    cluster.resize("n1", 4)
    cluster.submit(cores=2, estimate=1000, takes=1000)
    job = cluster.submit(cores=2, estimate=2 * HOUR)
    cluster.resize("n2", 4)
    cluster.advance(800)
    cluster.resize("n1", 2)
    cluster.advance(201)
    assert (cluster.where(job), cluster.running(job)) == (["n1"], 1)


def test_a_task_keeps_its_progress_until_there_is_somewhere_to_go():
    cluster, job = frozen_after(600, outages=[DAY] * 5, spare=2)
    cluster.advance(DAY)
    assert cluster.counts(job)["suspended"] == 1
    cluster.resize("n2", 4)
    assert cluster.where(job) == ["n2"]


def test_only_as_many_tasks_give_up_as_there_are_places():
    cluster = cluster_of(4, 0, order=Order.FIFO)
    job = cluster.submit(tasks=4, estimate=HOUR)
    cluster.advance(60)
    cluster.resize("n1", 0)
    cluster.advance(HOUR)
    cluster.resize("n2", 1)
    assert cluster.where(job) == ["n1", "n1", "n1", "n2"]


def test_a_place_is_kept_from_later_jobs_while_the_stop_is_on_its_way():
    cluster, job = frozen_after(600, outages=[DAY] * 5, spare=0)
    cluster.advance(HOUR)
    later = cluster.submit(cores=4, estimate=HOUR)
    cluster.lag("n1")
    cluster.resize("n2", 4)
    cluster.submit(cores=4, estimate=HOUR)
    cluster.catch_up("n1")
    assert (cluster.where(job), cluster.where(later)) == (["n2"], [])


def test_a_task_does_not_give_up_for_a_place_that_goes_to_more_urgent_work():
    cluster, job = frozen_after(
        600, outages=[DAY] * 5, spare=0, settings={"order": Order.SHORT_FIRST}
    )
    urgent = cluster.submit(cores=4, estimate=HOUR, priority=5)
    cluster.resize("n2", 4)
    assert (cluster.where(job), cluster.where(urgent)) == (["n1"], ["n2"])


def test_a_task_that_may_run_only_once_stays_frozen():
    cluster, job = frozen_after(1, outages=[DAY] * 5, at_most_once=True)
    cluster.advance(DAY)
    assert cluster.where(job) == ["n1"]


def test_a_task_of_a_held_job_stays_frozen_until_the_job_is_released():
    cluster, job = frozen_after(60)
    cluster.hold(job)
    cluster.advance(DAY)
    assert cluster.where(job) == ["n1"]
    cluster.hold(job, held=False)
    assert cluster.where(job) == ["n2"]


def test_a_task_that_asks_to_restart_is_stopped_even_with_nowhere_to_go():
    cluster, job = frozen_after(HOUR, spare=0, on_shrink=OnShrink.RESTART)
    assert cluster.where(job) == []


def test_a_preempted_task_moves_once_its_node_is_too_small_for_it():
    cluster = cluster_of(4, 0)
    job = cluster.submit(cores=4, estimate=HOUR, priority=1)
    cluster.advance(60)
    cluster.submit(cores=1, estimate=DAY, priority=5)
    cluster.resize("n2", 4)
    cluster.advance(600)
    assert cluster.where(job) == ["n1"]
    cluster.resize("n1", 1)
    assert cluster.where(job) == ["n2"]
