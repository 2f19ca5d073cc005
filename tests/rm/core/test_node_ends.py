"""A node with a known end takes only what will finish or can move, and is empty in time."""

from dataclasses import replace

import pytest

from slacktide._protocol.messages import EvictionNotice
from slacktide.spec import Checkpoint
from slacktide_rm.journal.writer import Journal
from slacktide_scheduler.reports.diagnosis import NodesEnding
from slacktide_scheduler.settings import Order
from tests.virtual import ONE_QUEUE, cluster_of

HOUR = 3600


def end_in(cluster, seconds, name="n1"):
    cluster.core.members.drain_at(name, "new disk", cluster.now + seconds, cluster.now)
    cluster.settle()


def announce(cluster, seconds, name="n1"):
    agent = cluster.agents[name]
    agent.hello = replace(agent.hello, end=seconds and EvictionNotice("its lifetime", seconds))
    cluster.connect(name)


EITHER_WAY = pytest.mark.parametrize("give_end", [end_in, announce])


@EITHER_WAY
@pytest.mark.parametrize(
    ("fields", "starts"),
    [
        ({"estimate": 1700}, True),
        ({"time_limit_seconds": 1700}, True),
        ({"estimate": 1900}, False),
        ({"estimate": 1900, "nodes": 2}, False),
        ({"estimate": 1900, "checkpoint": Checkpoint.SELF}, True),
        ({"estimate": 1900, "checkpoint": Checkpoint.PROCESS}, True),
        ({}, True),
        ({"at_most_once": True}, False),
    ],
)
def test_it_takes_what_will_finish_or_can_move(give_end, fields, starts):
    cluster = cluster_of(2, *[2] * (fields.get("nodes", 1) - 1))
    give_end(cluster, 1800)
    job = cluster.submit(**fields)
    assert bool(cluster.running(job)) == starts
    assert starts or isinstance(cluster.why(job), NodesEnding)


def test_a_process_cannot_move_from_a_node_without_criu():
    cluster = cluster_of()
    cluster.add_node("n1", 2, checkpoint_obstacle="no criu")
    end_in(cluster, 1800)
    assert not cluster.running(cluster.submit(estimate=1900, checkpoint=Checkpoint.PROCESS))


@pytest.mark.parametrize(("left", "starts"), [(1800, False), (2 * HOUR, True)])
def test_a_task_of_unknown_length_waits_for_a_node_with_an_hour_left(left, starts):
    cluster = cluster_of(1, 1)
    end_in(cluster, left)
    cluster.submit(estimate=3 * HOUR)
    assert bool(cluster.running(cluster.submit(name="new"))) == starts


@pytest.mark.parametrize("later", [{"estimate": 1100}, {"checkpoint": Checkpoint.SELF}])
def test_a_job_that_may_not_use_it_hides_none_that_may(later):
    cluster = cluster_of(1, queues=ONE_QUEUE, order=Order.FIFO)
    end_in(cluster, 1200)
    with cluster.at_once():
        cluster.submit(estimate=2000)
        job = cluster.submit(**{"estimate": 2000, **later})
    assert cluster.running(job) == cluster.running() == 1


def test_a_reservation_is_given_up_when_its_holder_would_outlast_the_node():
    cluster = cluster_of(2, queues=ONE_QUEUE)
    cluster.submit(estimate=500)
    cluster.submit(cores=2, estimate=2 * HOUR)
    cluster.advance(100)
    assert cluster.scheduler_state.reservations.starts
    end_in(cluster, HOUR)
    assert cluster.running(cluster.submit(estimate=2000))


@EITHER_WAY
def test_each_task_leaves_as_late_as_is_safe_and_uses_no_retry(give_end):
    cluster = cluster_of(8)
    movable = cluster.submit(checkpoint=Checkpoint.PROCESS)
    graceful = cluster.submit(grace_seconds=120)
    plain, once = cluster.submit(), cluster.submit(at_most_once=True)
    give_end(cluster, HOUR)
    cluster.add_node("n2", 8)

    def stays(job):
        attempt = cluster.task(job).attempt
        return attempt.node == "n1" and not attempt.stop

    for seconds, staying in ((2999, 4), (2, 3), (468, 3), (2, 2), (118, 2), (2, 1)):
        cluster.advance(seconds)
        assert [job for job in (once, plain, graceful, movable) if stays(job)] == [
            *(once, plain, graceful, movable)[:staying]
        ]
    cluster.advance(9)
    assert [cluster.where(job) for job in (movable, graceful, plain)] == [["n2"]] * 3
    assert cluster.task(movable).kept_run_seconds >= 3000
    assert not any(cluster.task(job).failures for job in (movable, graceful, plain))
    cluster.finish(once)
    assert cluster.node_state("n1") == "drained"


@EITHER_WAY
def test_the_end_survives_a_restart_of_the_server(give_end, tmp_path):
    journal = Journal(tmp_path / "journal.db")
    cluster = cluster_of(2, journal=journal)
    early = cluster.submit()
    give_end(cluster, HOUR)
    end = cluster.core.members.find("n1").record.end
    cluster.advance(1000)
    cluster.restart()
    announce(cluster, 2600 if give_end is announce else None)
    assert cluster.core.members.find("n1").record.end == end
    assert not cluster.running(cluster.submit(estimate=3000))
    cluster.advance(2600)
    assert cluster.counts(early) == {"pending": 1}
    journal.close()


@pytest.mark.parametrize("after", [0, 2 * HOUR])
def test_undrain_calls_off_an_admins_end_and_the_agent_its_own(after):
    cluster = cluster_of(2)
    end_in(cluster, HOUR)
    announce(cluster, 1.5 * HOUR)
    job = cluster.submit(estimate=3 * HOUR)
    cluster.advance(after)
    cluster.undrain("n1")
    assert not cluster.running(job)
    announce(cluster, None)
    cluster.advance(2 * HOUR)
    assert cluster.running(job)


def test_room_on_a_node_that_ends_too_soon_does_not_meet_the_demand_for_nodes():
    cluster = cluster_of(4)
    end_in(cluster, HOUR)
    cluster.submit(tasks=3, estimate=2 * HOUR)
    assert cluster.core.scheduler.shortfall([], cluster.now).tasks == 3
