"""Reloads, restarts, and jobs that cannot start."""

import contextlib

import pytest

from slacktide.errors import Refused
from slacktide_rm.core.deadlines import Deadlines
from slacktide_rm.core.explain import tasks
from slacktide_rm.journal import Journal
from slacktide_scheduler.reports.diagnosis import NoNodes, NoSuchLabel, TooLarge
from slacktide_scheduler.settings import Fraction, Order
from slacktide_scheduler.settings import QueueSettings as Queue
from tests.virtual import GIB, VirtualCluster, cluster_of, stage


@pytest.fixture
def journal(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        yield journal


def test_a_reload_applies_new_maxima_to_new_tasks_and_stops_none():
    cluster = cluster_of(4, queues=(Queue(name="a"),))
    job = cluster.submit(tasks=9)
    cluster.reload(queues=(Queue(name="a", max=Fraction(0.5)),))
    assert cluster.running(job) == 4
    for _ in range(3):
        cluster.finish(job)
    assert cluster.running(job) == 2


def test_a_reload_can_add_a_queue_that_then_claims_its_share():
    cluster = cluster_of(4, queues=(Queue(name="a"),), order=Order.FIFO)
    cluster.submit(tasks=9)
    cluster.reload(queues=(Queue(name="a"), Queue(name="b")))
    job = cluster.submit(tasks=9, queue="b")
    cluster.advance(15)
    assert cluster.running(job) == 2


@pytest.mark.parametrize("queue", [Queue(name="b"), Queue(name="a", children=(Queue(name="a.x"),))])
def test_a_reload_that_would_orphan_jobs_is_refused_and_changes_nothing(queue):
    cluster = cluster_of(1, queues=(Queue(name="a"),))
    job = cluster.submit(tasks=2)
    with pytest.raises(Refused, match="queue a still has 1 job"):
        cluster.reload(queues=(queue,))
    cluster.finish(job)
    assert cluster.running(job) == 1


def test_a_restart_keeps_running_suspended_waiting_and_blocked_work(journal):
    cluster = cluster_of(2, journal=journal)
    job = cluster.submit(stage("a", tasks=3), stage("b", after=["a"]), takes=10)
    urgent = cluster.submit(priority=5, takes=10)
    later = cluster.submit(after=[job], takes=1)
    cluster.restart()
    cluster.advance(12)
    cluster.connect("n1")
    cluster.advance(60)
    assert {cluster.state(each) for each in (job, urgent, later)} == {"succeeded"}
    assert {task.attempts for task in cluster.tasks.values()} == {1}


def test_after_a_long_absence_of_the_rm_each_lease_is_counted_afresh(journal):
    cluster = cluster_of(1, journal=journal)
    job = cluster.submit()
    cluster.now += 5000
    cluster.restart()
    cluster.advance(329)
    cluster.connect("n1")
    assert (cluster.running(job), cluster.task(job).attempts) == (1, 1)


def test_a_restart_keeps_ids_holds_drains_and_learned_estimates(journal):
    cluster = cluster_of(1, journal=journal)
    first = cluster.submit(takes=7)
    cluster.advance(7)
    cluster.drain("n1")
    held = cluster.submit()
    cluster.hold(held)
    cluster.restart()
    cluster.connect("n1")
    assert cluster.node_state("n1") == "drained"
    cluster.undrain("n1")
    job = cluster.submit()
    assert (job, cluster.running(held), cluster.running(job)) == (held + 1, 0, 1)
    assert cluster.task(job).attempt.id > cluster.task(first).attempt.id
    assert cluster.manager(job).stages[0].request.estimate == 7


@pytest.mark.parametrize(
    ("needs", "gap"),
    [
        ({"cores": 9}, TooLarge("cores", 9000, 8000, peak=True)),
        ({"memory_bytes": 65 * GIB}, TooLarge("memory", 65 * GIB, 64 * GIB, peak=True)),
        ({"resources": {"gpu": 1}}, TooLarge("gpu", 1, 0, peak=True)),
        ({"require": {"disk": "ssd"}}, NoSuchLabel("disk", "ssd")),
    ],
)
def test_a_job_that_no_node_could_hold_is_warned_and_holds_up_no_other(needs, gap):
    cluster = cluster_of(8)
    job = cluster.submit(priority=5, **needs)
    assert tasks.warnings(cluster.core, cluster.manager(job), cluster.now)
    cluster.advance(10_000)
    assert cluster.why(job) == gap
    assert cluster.running(cluster.submit(tasks=8, priority=1)) == 8
    cluster.add_node("large", 16, 128 * GIB, resources={"gpu": 1}, labels={"disk": "ssd"})
    assert cluster.where(job) == ["large"]


def test_why_tells_a_shrunken_cluster_from_an_empty_one():
    cluster = VirtualCluster()
    assert cluster.why(cluster.submit()) == NoNodes()
    cluster.add_node("n1", 8)
    cluster.resize("n1", 2)
    assert cluster.why(cluster.submit(cores=4)) == TooLarge("cores", 4000, 2000, peak=False)


def test_deadlines_fall_due_in_order_and_as_last_set():
    deadlines = Deadlines()
    for key, at in [("a", 1), ("b", 2), ("c", 3), ("a", 4), ("b", None), ("d", 9)]:
        deadlines.set(key, at)
    assert deadlines.earliest == 3
    assert (deadlines.pop_due(5), deadlines.earliest) == (["c", "a"], 9)
