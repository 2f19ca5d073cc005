"""Urgent work."""

import pytest

from slacktide_jobmanager.records import Reason
from slacktide_scheduler.decisions import Preempt
from slacktide_scheduler.settings import Fraction, QueueSettings
from tests.virtual import GIB, ONE_QUEUE, VirtualCluster, cluster_of


def victims(cluster):
    return [d.allocation.job.id for d in cluster.decisions if isinstance(d, Preempt)]


def test_an_urgent_task_suspends_another_which_resumes_with_its_progress():
    cluster = cluster_of(1)
    victim = cluster.submit(takes=100)
    cluster.advance(60)
    urgent = cluster.submit(priority=5, takes=30)
    assert (cluster.counts(victim), cluster.running(urgent)) == ({"suspended": 1}, 1)
    assert cluster.task(victim).cause.detail == f"gave way to job {urgent}, for priority 5"
    cluster.advance(70)
    assert (cluster.state(victim), cluster.task(victim).attempts) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("running", "asking", "preempts"),
    [(1, 2, False), (3, 3, False), (5, 4, False), (2, 3, True), (4, 5, True)],
)
def test_only_priority_3_and_above_preempts_and_only_what_is_lower(running, asking, preempts):
    cluster = cluster_of(1, queues=ONE_QUEUE)
    cluster.submit(priority=running)
    assert cluster.running(cluster.submit(priority=asking)) == preempts


def test_victims_are_of_the_lowest_priority():
    cluster = cluster_of(3)
    lowest = cluster.submit(priority=1)
    cluster.submit(priority=2, tasks=2)
    cluster.submit(priority=5)
    assert victims(cluster) == [lowest]


def test_victims_are_as_few_as_will_do():
    cluster = cluster_of(4)
    wide = cluster.submit(cores=2)
    cluster.submit(tasks=2)
    cluster.submit(priority=5, cores=2)
    assert victims(cluster) == [wide]


def test_nothing_is_preempted_for_a_task_that_still_could_not_start():
    cluster = cluster_of(4)
    cluster.submit(priority=5, cores=2)
    cluster.submit(priority=1, cores=2)
    cluster.submit(priority=4, cores=3)
    assert victims(cluster) == []


def test_urgent_work_preempts_in_any_queue_up_to_its_own_maximum():
    queues = (QueueSettings(name="a", max=Fraction(0.75)), QueueSettings(name="b"))
    cluster = cluster_of(4, queues=queues)
    cluster.submit(tasks=4, queue="b")
    assert cluster.running(cluster.submit(tasks=4, queue="a", priority=5)) == 3


def test_at_its_queues_maximum_it_takes_from_inside_that_queue():
    queues = (QueueSettings(name="a", max=Fraction(0.5)), QueueSettings(name="b"))
    cluster = cluster_of(4, queues=queues)
    cluster.submit(tasks=2, queue="b", priority=1)
    inside = cluster.submit(tasks=2, queue="a")
    cluster.submit(queue="a", priority=5)
    assert victims(cluster) == [inside]


def test_victims_resume_by_priority_and_before_their_equals_start():
    cluster = cluster_of(2, queues=ONE_QUEUE)
    low, high = cluster.submit(priority=1), cluster.submit(priority=2)
    urgent = cluster.submit(priority=5, tasks=2)
    cluster.submit(priority=1, estimate=1)
    cluster.finish(urgent)
    assert (cluster.running(low), cluster.running(high)) == (0, 1)
    cluster.finish(urgent)
    assert cluster.running(low) == 1


@pytest.mark.parametrize("needs", [{"memory_bytes": 3 * GIB}, {"resources": {"gpu": 1}}])
def test_a_victim_whose_memory_or_device_is_needed_is_requeued(needs):
    cluster = VirtualCluster()
    cluster.add_node("n1", 4, memory=4 * GIB, resources={"gpu": 1})
    victim = cluster.submit(**needs)
    urgent = cluster.submit(priority=5, **needs)
    assert (cluster.counts(victim), cluster.running(urgent)) == ({"pending": 1}, 1)
    assert cluster.task(victim).cause.reason is Reason.PREEMPT
    cluster.finish(urgent)
    assert (cluster.running(victim), cluster.task(victim).failures) == (1, 0)


def gpu_cluster():
    cluster = VirtualCluster()
    cluster.add_node("n1", 2, resources={"gpu": 2})
    return cluster


def test_a_task_that_is_already_suspended_is_stopped_for_its_device():
    cluster = gpu_cluster()
    victim = cluster.submit(priority=1, cores=2, resources={"gpu": 2})
    cluster.submit(priority=3)
    assert cluster.counts(victim) == {"suspended": 1}
    urgent = cluster.submit(priority=5, resources={"gpu": 1})
    assert (cluster.counts(victim), cluster.running(urgent)) == ({"pending": 1}, 1)


def test_a_task_that_runs_at_most_once_is_never_stopped_for_another():
    cluster = gpu_cluster()
    victim = cluster.submit(resources={"gpu": 2}, at_most_once=True)
    cluster.submit(priority=5, resources={"gpu": 1})
    assert cluster.running(victim) == 1


def test_no_work_is_thrown_away_for_room_that_a_cancel_is_freeing():
    cluster = gpu_cluster()
    cancelled, other = (cluster.submit(resources={"gpu": 1}) for _ in range(2))
    cluster.lag("n1")
    cluster.cancel(cancelled)
    urgent = cluster.submit(priority=5, resources={"gpu": 1})
    cluster.catch_up("n1")
    assert (victims(cluster), cluster.running(urgent), cluster.running(other)) == ([], 1, 1)


def test_a_slow_node_does_not_cause_a_second_victim():
    cluster = cluster_of(4)
    cluster.submit(tasks=4)
    cluster.lag("n1")
    cluster.submit(priority=5)
    cluster.advance(100)
    cluster.catch_up("n1")
    assert len(victims(cluster)) == 1


def test_raising_a_waiting_jobs_priority_lets_it_preempt():
    cluster = cluster_of(1)
    first, second = cluster.submit(), cluster.submit()
    cluster.prioritise(second, 4)
    assert (cluster.counts(first), cluster.running(second)) == ({"suspended": 1}, 1)


def test_a_new_priority_reaches_the_node_and_decides_who_gives_way_to_a_shrink():
    cluster = cluster_of(2)
    older, younger = cluster.submit(), cluster.submit()
    cluster.prioritise(older, 2)
    cluster.resize("n1", 1)
    assert (cluster.running(older), cluster.running(younger)) == (0, 1)


def test_a_preempted_task_moves_on_when_its_node_can_no_longer_hold_it():
    cluster = cluster_of(2)
    victim = cluster.submit(cores=2)
    urgent = cluster.submit(priority=5)
    cluster.resize("n1", 1)
    cluster.finish(urgent)
    cluster.add_node("n2", 2)
    cluster.advance(86400)
    assert cluster.where(victim) == ["n2"]
