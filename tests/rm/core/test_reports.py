"""What the RM keeps of agents' reports, and which of them it answers."""

from itertools import pairwise

from slacktide._protocol.messages import (
    AttemptReport,
    AttemptUsage,
    Ending,
    EndKind,
    EvictionNotice,
    Report,
)
from tests.virtual import cluster_of


def answered(cluster, sequence, **fields):
    cluster.now += 1
    report = Report(sequence=sequence, **fields)
    cluster.core.members.report("n1", cluster.agents["n1"].connection, report, cluster.now)
    orders = cluster.core.step(cluster.now).orders
    return "n1" in orders and orders["n1"].acknowledged == sequence


def test_heartbeats_are_answered_only_as_often_as_the_lease_needs():
    cluster = cluster_of(1, lease_seconds=300)
    answers = [beat for beat in range(1, 100) if answered(cluster, beat)]
    assert {later - earlier for earlier, later in pairwise([0, *answers])} == {27}


def test_a_repeated_heartbeat_is_needed_exactly_when_it_would_be_answered():
    cluster = cluster_of(1, lease_seconds=300)
    for beat in range(1, 70):
        is_needed = cluster.core.members.needs_report("n1", cluster.now + 1)
        assert answered(cluster, beat) == is_needed


def test_an_ending_is_answered_and_a_start_is_not():
    cluster = cluster_of(1, lease_seconds=300)
    attempt = cluster.task(cluster.submit()).attempt.id
    answered(cluster, 1)
    assert not answered(cluster, 2, attempts=[AttemptReport(attempt, True)])
    ended = AttemptReport(attempt, ending=Ending(EndKind.EXITED, 0))
    assert answered(cluster, 3, attempts=[ended])


def test_each_heartbeat_renews_a_short_lease():
    cluster = cluster_of(1, lease_seconds=10)
    assert all(answered(cluster, beat) for beat in range(1, 10))


def test_an_eviction_notice_and_its_withdrawal_are_answered_at_once():
    cluster = cluster_of(1, lease_seconds=300)
    assert answered(cluster, 1, eviction=EvictionNotice("eviction notice", 30))
    assert answered(cluster, 2)
    assert not answered(cluster, 3)


def test_usage_is_kept_until_a_report_has_newer_figures():
    cluster = cluster_of(1)
    job = cluster.submit()
    attempt = cluster.task(job).attempt.id

    def after(**fields):
        cluster.report("n1", attempts=[AttemptReport(attempt, True, **fields)])
        kept = cluster.task(job).attempt
        return kept.cpu_seconds, kept.peak_memory_bytes

    assert after() == (None, None)
    assert after(usage=AttemptUsage(1.5, 100)) == (1.5, 100)
    assert after() == (1.5, 100)
    assert after(usage=AttemptUsage(2.0), ending=Ending(EndKind.EXITED, 0)) == (2.0, 100)


def test_nodes_get_their_orders_in_the_order_of_the_grants():
    cluster = cluster_of(*[1] * 12)
    with cluster.at_once():
        cluster.submit(tasks=12)
        step = cluster.core.step(cluster.now)
    assert list(step.orders) == [grant.allocation.node.name for grant in step.decisions]
