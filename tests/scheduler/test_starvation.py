"""Nobody starves: the bounds of docs/scheduling.md, under endless streams of other work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide_scheduler.granted.node_reservations import Reservation
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.settings import Absolute, Fraction, Policy, QueueSettings, Weight
from tests.strategies import examples, one_of
from tests.virtual import GIB, ONE_QUEUE, VirtualCluster, cluster_of

pytestmark = pytest.mark.usefixtures("each_cluster_size")

# No task here runs, or is estimated to run, for longer.
LONGEST = 10


def start_bound(policy, priority, ahead=0):
    """As for a queue at the top of the tree, which has the tightest."""
    ageing = (6.1 - priority) * policy.age_after_seconds
    return max(ageing, policy.reserve_after_seconds) + 4 * (ahead + 1) * LONGEST


def finish_bound(policy, priority):
    return 2 * start_bound(policy, priority) + policy.immune_after_seconds + 2 * LONGEST


class Stream:
    """Keeps a few jobs waiting at all times. Their lengths differ, so they never end together."""

    def __init__(self, cluster, **fields):
        self.cluster, self.fields, self.jobs = cluster, fields, []

    def top_up(self):
        while sum(self.cluster.state(job) == "pending" for job in self.jobs[-4:]) < 2:
            takes = 3 + len(self.jobs) * 3.7 % (LONGEST - 3)
            self.jobs.append(self.cluster.submit(takes=takes, **self.fields))

    def flow(self, seconds, until=lambda: False):
        deadline = self.cluster.now + seconds
        while not until() and self.cluster.now < deadline:
            self.top_up()
            self.cluster.advance(min(1, deadline - self.cluster.now))
        return until()


@st.composite
def settings_and_queues(draw):
    """A policy, the queue of the job under test, and that of the stream."""
    cap = draw(one_of(Fraction(1), Absolute(4000)))
    share = draw(one_of(Weight(1), Fraction(0.1), Absolute(1000)))
    a, b = QueueSettings(name="p.a", share=share), QueueSettings(name="p.b")
    queues = draw(
        one_of(
            (QueueSettings(name="p", max=cap, children=(a, b)),),
            (QueueSettings(name="a", share=share, max=cap), QueueSettings(name="b")),
            (QueueSettings(name="a", share=share), QueueSettings(name="p", children=(b,))),
            (QueueSettings(name="a", share=share, user_max=cap), QueueSettings(name="b")),
        )
    )
    policy = Policy(
        queues=queues,
        age_after_seconds=draw(one_of(5, 20)),
        reserve_after_seconds=draw(one_of(3, 40)),
        immune_after_seconds=draw(one_of(15, 60)),
        reclaim_after_seconds=draw(one_of(15, 0)),
    )
    return policy, "a", draw(one_of("a", "b"))


def busy_cluster(policy, nodes, **stream):
    cluster = VirtualCluster(policy)
    for number, cores in enumerate(nodes):
        cluster.add_node(f"n{number}", cores, memory=cores * GIB)
    stream = Stream(cluster, **stream)
    stream.flow(6)
    return cluster, stream


NODES = one_of([4], [4, 2], [4, 4], [6])
# At 1 GiB the stream needs all the memory, so its victims are stopped and not suspended.
MEMORY = one_of(None, GIB)


@settings(max_examples=examples(6))
@given(settings_and_queues(), NODES, one_of(1, 2, 4), MEMORY, one_of(1, LONGEST))
def test_priority_1_finishes_under_an_endless_stream_of_priority_5(
    setup, nodes, cores, memory, estimate
):
    policy, queue, other = setup
    cluster, stream = busy_cluster(
        policy, nodes, priority=5, queue=other, memory_bytes=memory, estimate=estimate
    )
    job = cluster.submit(priority=1, queue=queue, cores=cores, takes=LONGEST, estimate=LONGEST)
    deadline = cluster.now + finish_bound(policy, 1)
    assert stream.flow(start_bound(policy, 1), until=lambda: job in cluster.granted())
    assert stream.flow(deadline - cluster.now, until=lambda: cluster.state(job) == "succeeded")


@settings(max_examples=examples(10))
@given(
    settings_and_queues(), NODES, one_of(3, 1, 5), one_of(1, 2, 3), one_of(1, LONGEST), one_of(0, 2)
)
def test_a_wide_task_starts_under_an_endless_stream_of_narrower_ones(
    setup, nodes, priority, width, estimate, ahead
):
    policy, queue, other = setup
    cluster, stream = busy_cluster(
        policy, nodes, priority=priority, queue=other, cores=width, estimate=estimate
    )
    wide = {"priority": priority, "cores": 4, "estimate": LONGEST, "takes": LONGEST}
    for _ in range(ahead):
        cluster.submit(queue=other, **wide)
    job = cluster.submit(queue=queue, **wide)
    bound = start_bound(policy, priority, ahead)
    assert stream.flow(bound, until=lambda: job in cluster.granted())


@settings(max_examples=examples(10))
@given(
    settings_and_queues(),
    one_of([4], [4, 2], [4, 4]),
    one_of(3, 1, 5),
    one_of(1, LONGEST),
    one_of({}, {"only_nodes": ["n0"]}),
    st.booleans(),
)
def test_an_exclusive_task_and_a_stream_of_others_do_not_starve_each_other(
    setup, nodes, priority, estimate, choice, stream_is_exclusive
):
    policy, queue, other = setup
    cluster, stream = busy_cluster(
        policy, nodes, queue=other, estimate=estimate, exclusive=stream_is_exclusive
    )
    job = cluster.submit(
        queue=queue,
        priority=priority,
        estimate=LONGEST,
        exclusive=not stream_is_exclusive,
        **choice,
    )
    assert stream.flow(start_bound(policy, priority), until=lambda: job in cluster.granted())


def test_queues_that_hold_nothing_take_turns_whatever_their_depth():
    deep = QueueSettings(name="p", children=(QueueSettings(name="p.deep"),))
    cluster = cluster_of(1, queues=(deep, QueueSettings(name="top")))
    first = cluster.submit(queue="deep", tasks=9, takes=1)
    cluster.advance(0.5)
    second = cluster.submit(queue="top", tasks=9, takes=1)
    cluster.advance(4)
    assert cluster.granted() == [first, first, second, first, second]


def test_a_task_that_is_stopped_as_soon_as_it_starts_becomes_immune_too():
    policy = Policy(queues=ONE_QUEUE, age_after_seconds=5, immune_after_seconds=15)
    cluster, stream = busy_cluster(policy, [1], priority=5, memory_bytes=GIB)
    job = cluster.submit(priority=1, takes=LONGEST)
    assert stream.flow(finish_bound(policy, 1), until=lambda: cluster.state(job) == "succeeded")


def test_waiting_raises_a_jobs_rank_above_newer_work():
    cluster = cluster_of(1, queues=ONE_QUEUE, age_after_seconds=100)
    first = cluster.submit(priority=2)
    old = cluster.submit(priority=1)
    cluster.advance(210)
    new = cluster.submit(priority=2)
    cluster.finish(first)
    assert (cluster.running(old), cluster.running(new)) == (1, 0)


def test_waiting_never_gives_the_right_to_preempt():
    cluster = cluster_of(1, queues=ONE_QUEUE, age_after_seconds=10)
    first = cluster.submit(priority=1)
    old = cluster.submit(priority=2)
    cluster.advance(1000)
    cluster.resize("n1", 1.5)
    assert cluster.manager(old).job.starved
    assert (cluster.running(first), cluster.running(old)) == (1, 0)


def test_a_task_that_was_preempted_for_long_enough_is_immune():
    cluster = cluster_of(1, queues=ONE_QUEUE, immune_after_seconds=100)
    victim = cluster.submit(priority=1)
    urgent = cluster.submit(priority=5, tasks=2)
    cluster.advance(100)
    cluster.finish(urgent)
    assert (cluster.running(victim), cluster.running(urgent)) == (1, 0)


def reserved_cluster():
    """A task of four cores has reserved the node, where one core is busy for 100 s more."""
    cluster = cluster_of(4, queues=ONE_QUEUE)
    busy = cluster.submit(estimate=160)
    wide = cluster.submit(cores=4, estimate=1)
    cluster.advance(60)
    return cluster, busy, wide


def test_a_reservation_keeps_long_tasks_out_and_why_names_it():
    cluster, busy, wide = reserved_cluster()
    long = cluster.submit(estimate=101)
    assert isinstance(cluster.why(long), Reservation)
    assert cluster.why(long).holder.job.id == wide
    cluster.finish(busy)
    assert (cluster.running(wide), cluster.running(long)) == (1, 0)


def test_a_task_that_will_end_in_time_backfills_a_reservation():
    cluster, _, _ = reserved_cluster()
    too_long = cluster.submit(estimate=101)
    short = cluster.submit(estimate=100, tasks=2)
    assert (cluster.running(too_long), cluster.running(short)) == (0, 2)


def test_cancelling_the_wide_job_ends_its_reservation():
    cluster, _, wide = reserved_cluster()
    long = cluster.submit(estimate=500)
    cluster.cancel(wide)
    assert cluster.running(long) == 1


def test_a_starved_job_takes_over_the_reservation_of_one_that_is_not():
    cluster = cluster_of(4, queues=ONE_QUEUE, age_after_seconds=100)
    cluster.submit(estimate=1000)
    first = cluster.submit(cores=4, priority=1)
    cluster.advance(60)
    cluster.submit(estimate=5000, priority=1)
    assert cluster.why(first).reservation
    second = cluster.submit(cores=4, priority=3)
    cluster.advance(310)
    assert cluster.why(second).reservation
    assert not cluster.why(first).reservation


def test_part_of_a_queues_maximum_is_kept_for_a_starved_wide_task():
    queues = (QueueSettings(name="half", max=Fraction(0.5)),)
    cluster = cluster_of(8, queues=queues, age_after_seconds=10)
    busy = cluster.submit()
    wide = cluster.submit(cores=4)
    cluster.advance(31)
    narrow = cluster.submit()
    assert isinstance(cluster.why(narrow), Limit)
    assert cluster.why(narrow).kept_for == wide
    cluster.finish(busy)
    assert cluster.running(wide) == 1


def test_nothing_is_kept_for_a_task_that_is_wider_than_its_queues_maximum():
    queues = (QueueSettings(name="half", max=Fraction(0.5)),)
    cluster = cluster_of(8, queues=queues, age_after_seconds=10)
    cluster.submit(cores=5)
    cluster.advance(100)
    assert cluster.running(cluster.submit(tasks=9)) == 4
