"""Tasks that span nodes: where and when they start, and how they give way."""

import math

import pytest

from slacktide.spec import Checkpoint, OnShrink
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm.core.jobs.updates import JobUpdate, update
from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.reports.shortfall import NodeKind
from slacktide_scheduler.settings import Absolute, Policy, QueueSettings
from tests.virtual import ADMIN, GIB, cluster_of

pytestmark = pytest.mark.usefixtures("each_cluster_size")

HOUR = 3600


def one_queue(**settings):
    return Policy(queues=(QueueSettings(name="all", **settings),))


def running_on(cluster, job):
    return sorted(name for name, process in cluster.processes(job) if process.running)


def requeues(cluster, job):
    return cluster.manager(job).record.requeues


def test_a_gang_takes_distinct_nodes_or_nothing():
    cluster = cluster_of(8, 2, policy=one_queue())
    busy = cluster.submit(cores=2, only_nodes=("n2",))
    gang = cluster.submit(cores=2, nodes=2)
    assert not cluster.processes(gang)
    cluster.finish(busy)
    assert running_on(cluster, gang) == ["n1", "n2"]


def test_a_gang_wider_than_the_cluster_keeps_no_node_idle_and_starts_when_one_joins():
    cluster = cluster_of(1, 1, policy=one_queue())
    gang = cluster.submit(nodes=3)
    cluster.advance(2 * HOUR)
    other = cluster.submit(nodes=2)
    cluster.finish(other)
    cluster.add_node("n3", 1)
    assert len(running_on(cluster, gang)) == 3


@pytest.mark.parametrize("limit", ["max", "user_max"])
def test_a_limit_counts_the_whole_gang(limit):
    cluster = cluster_of(4, 4, 4, policy=one_queue(**{limit: Absolute(6000)}))
    first = cluster.submit(cores=1)
    gang = cluster.submit(cores=2, nodes=3)
    assert not cluster.processes(gang)
    cluster.finish(first)
    assert len(running_on(cluster, gang)) == 3


def test_a_gang_prefers_one_rack():
    cluster = cluster_of(policy=one_queue())
    for name in ("a1", "b1", "c1", "b2", "a2", "b3"):
        cluster.add_node(name, 4, rack=name[0])
    assert running_on(cluster, cluster.submit(nodes=3)) == ["b1", "b2", "b3"]


def test_a_gang_leaves_its_rack_for_steady_nodes_and_has_the_chance_of_all_together():
    cluster = cluster_of(policy=one_queue())
    for name in ("a1", "a2", "b1"):
        cluster.add_node(name, 4, rack=name[0])
    for cores in [1, 4] * 20:
        cluster.advance(600)
        cluster.resize("a2", cores)
    gang = cluster.submit(cores=4, nodes=2, estimate=HOUR)
    assert running_on(cluster, gang) == ["a1", "b1"]
    [grant] = [each for each in cluster.decisions if isinstance(each, Grant)]
    chances = [member.chance for member in grant.candidates]
    assert grant.chance == pytest.approx(math.prod(chances))
    assert grant.chance < min(chances)


def test_only_work_that_ends_in_time_fills_the_nodes_that_are_being_gathered():
    cluster = cluster_of(2, 2, policy=one_queue())
    cluster.submit(cores=2, estimate=1000, takes=1000)
    gang = cluster.submit(cores=2, nodes=2, estimate=HOUR)
    cluster.advance(100)
    long = cluster.submit(estimate=950)
    short = cluster.submit(estimate=800, takes=800)
    assert (cluster.running(long), cluster.running(short)) == (0, 1)
    cluster.advance(901)
    assert running_on(cluster, gang) == ["n1", "n2"]


def test_a_shrink_of_one_member_suspends_all_and_they_resume_when_all_have_room():
    cluster = cluster_of(2, 2, policy=one_queue())
    gang = cluster.submit(cores=2, nodes=2, estimate=HOUR)
    cluster.resize("n1", 1)
    assert not running_on(cluster, gang)
    other = cluster.submit(cores=2, estimate=100)
    cluster.resize("n1", 2)
    assert not running_on(cluster, gang)
    # Its free node waits for it.
    assert not cluster.running(cluster.submit(estimate=HOUR))
    cluster.finish(other)
    assert running_on(cluster, gang) == ["n1", "n2"]
    assert requeues(cluster, gang) == 0


def test_a_gang_whose_patience_ends_starts_over_once_and_may_use_its_other_nodes_again():
    cluster = cluster_of(2, 2, policy=one_queue())
    gang = cluster.submit(cores=2, nodes=2, memory_bytes=60 * GIB)
    cluster.advance(600)
    cluster.add_node("n3", 2)
    cluster.resize("n1", 1)
    cluster.advance(60)
    assert not running_on(cluster, gang)
    cluster.advance(HOUR)
    assert running_on(cluster, gang) == ["n2", "n3"]
    assert requeues(cluster, gang) == 1


def test_two_stranded_gangs_do_not_keep_their_memory_from_each_other():
    cluster = cluster_of(2, 2, 2, 2, policy=one_queue())
    gangs = [cluster.submit(cores=2, nodes=2, memory_bytes=60 * GIB, takes=100) for _ in "ab"]
    for gang in gangs:
        cluster.resize(running_on(cluster, gang)[0], 0)
    cluster.advance(HOUR)
    assert [cluster.state(gang) for gang in gangs] == ["succeeded"] * 2


def test_a_gang_that_saves_itself_leaves_a_draining_node():
    cluster = cluster_of(2, 2, policy=one_queue())
    gang = cluster.submit(cores=2, nodes=2, checkpoint=Checkpoint.SELF)
    cluster.drain("n2")
    cluster.advance(100)
    assert running_on(cluster, gang) == ["n1", "n2"]
    cluster.add_node("n3", 2)
    cluster.advance(100)
    assert running_on(cluster, gang) == ["n1", "n3"]


def test_urgent_work_suspends_a_lone_task_before_a_gang_and_a_gang_as_a_whole():
    cluster = cluster_of(1, 1, 1, policy=one_queue())
    lone, gang = cluster.submit(), cluster.submit(nodes=2)
    cluster.submit(priority=5)
    assert (cluster.running(lone), len(running_on(cluster, gang))) == (0, 2)
    second = cluster.submit(priority=5)
    assert not running_on(cluster, gang)
    cluster.finish(second)
    assert len(running_on(cluster, gang)) == 2


def test_an_urgent_gang_takes_victims_only_if_it_gets_all_its_nodes():
    cluster = cluster_of(1, 1, policy=one_queue())
    low, high = cluster.submit(), cluster.submit(priority=5)
    gang = cluster.submit(nodes=2, priority=4)
    assert cluster.running(low) == 1
    cluster.finish(high)
    assert (cluster.running(low), len(running_on(cluster, gang))) == (0, 2)


def test_a_gang_whose_devices_are_needed_on_one_node_is_requeued_once():
    cluster = cluster_of(policy=one_queue())
    for name in "abc":
        cluster.add_node(name, 4, resources={"gpu": 1})
    gang = cluster.submit(nodes=3, resources={"gpu": 1})
    urgent = cluster.submit(nodes=2, resources={"gpu": 1}, priority=5)
    assert not cluster.processes(gang)
    cluster.finish(urgent)
    assert (len(running_on(cluster, gang)), requeues(cluster, gang)) == (3, 1)


def test_a_short_gang_has_a_turn_on_the_nodes_of_a_long_one():
    cluster = cluster_of(1, 1, 1)
    long = cluster.submit(nodes=3, estimate=10 * HOUR)
    short = cluster.submit(nodes=2, estimate=300, takes=200, user="bob")
    assert (len(running_on(cluster, long)), len(running_on(cluster, short))) == (0, 2)
    cluster.advance(201)
    assert (len(running_on(cluster, long)), requeues(cluster, long)) == (3, 0)


def test_a_false_estimate_gains_no_more_than_a_short_turn():
    cluster = cluster_of(1, 1)
    long = cluster.submit(nodes=2, estimate=10 * HOUR)
    liar = cluster.submit(nodes=2, estimate=300, user="bob")
    cluster.advance(602)
    assert (len(running_on(cluster, long)), len(running_on(cluster, liar))) == (2, 0)
    cluster.finish(long)
    assert len(running_on(cluster, liar)) == 2


def test_work_that_fills_a_suspended_gangs_node_cannot_keep_it_frozen():
    cluster = cluster_of(1, 1, policy=one_queue())
    gang = cluster.submit(nodes=2, estimate=10 * HOUR)
    cluster.submit(priority=5, estimate=300, takes=300)
    unknown, liar = cluster.submit(user="cy"), cluster.submit(estimate=200, user="bob")
    assert (cluster.running(unknown), cluster.running(liar)) == (0, 1)
    cluster.advance(402)
    assert (len(running_on(cluster, gang)), cluster.running(liar)) == (2, 0)


def test_a_stream_of_short_gangs_delays_a_long_one_by_a_bounded_time():
    cluster = cluster_of(1, 1)
    long = cluster.submit(nodes=2, estimate=10 * HOUR, takes=2 * HOUR)
    cluster.submit(nodes=2, tasks=100, estimate=300, takes=300, user="bob")
    cluster.advance(2 * HOUR + cluster.policy.immune_after_seconds + 301)
    assert cluster.state(long) == "succeeded"


@pytest.mark.parametrize(
    ("policy", "host", "guest"),
    [
        (one_queue(preemptible=False), {}, {}),
        (one_queue(), {"memory_bytes": 64 * GIB}, {}),
        (one_queue(), {"priority": 4}, {}),
        (one_queue(), {"at_most_once": True}, {}),
        (one_queue(), {"on_shrink": OnShrink.RESTART}, {}),
        (one_queue(), {}, {"estimate": None}),
        (one_queue(), {"nodes": 1, "tasks": 2}, {}),
    ],
)
def test_no_short_turn_is_taken_from(policy, host, guest):
    cluster = cluster_of(1, 1, policy=policy)
    long = cluster.submit(**{"nodes": 2, "estimate": 10 * HOUR, **host})
    cluster.submit(**{"nodes": 2, "estimate": 300, "user": "bob", **guest})
    assert len(running_on(cluster, long)) == 2


@pytest.mark.parametrize(
    ("free", "tasks", "nodes"),
    [((), 1, 4), ((64,), 1, 3), ((), 8, 4), ((), 16, 8), ((2,) * 4, 2, 4)],
)
def test_the_demand_for_a_gang_is_as_many_distinct_nodes_as_it_lacks(free, tasks, nodes):
    cluster = cluster_of(*free, policy=one_queue())
    cluster.submit(cores=2, nodes=4, tasks=tasks)
    found = cluster.core.scheduler.shortfall([NodeKind({"cores": 16_000}, {})], cluster.now)
    assert found.nodes == nodes


def test_a_turn_does_not_grow_with_a_time_limit_that_is_raised_during_it():
    cluster = cluster_of(1, 1)
    long = cluster.submit(nodes=2, estimate=10 * HOUR)
    guest = cluster.submit(nodes=2, time_limit_seconds=300, user="bob")
    change = JobUpdate(limits=NewLimits(time_limit_seconds=20 * HOUR))
    update(cluster.core, cluster.manager(guest), change, ADMIN, cluster.now)
    cluster.advance(2 * cluster.policy.immune_after_seconds + 2)
    assert (len(running_on(cluster, long)), len(running_on(cluster, guest))) == (2, 0)


def test_a_gang_that_outstayed_its_turn_does_not_get_the_nodes_by_waiting_there():
    cluster = cluster_of(1, 1)
    long = cluster.submit(nodes=2, estimate=10 * HOUR)
    liar = cluster.submit(nodes=2, estimate=30, user="bob")
    cluster.advance(HOUR)
    cluster.submit(nodes=2, estimate=30, takes=10, user="bob")
    cluster.advance(20)
    assert (len(running_on(cluster, long)), len(running_on(cluster, liar))) == (2, 0)
    cluster.finish(long)
    assert len(running_on(cluster, liar)) == 2
