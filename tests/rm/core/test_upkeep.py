"""Drains that outlast absences, and the drain that a node gives itself before an eviction."""

import contextlib

import pytest

from slacktide._protocol.messages import EvictionNotice
from slacktide.errors import NotFound
from slacktide_rm.core.explain import nodes
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.journal import Journal
from tests.virtual import ADMIN, VirtualCluster

WEEK = 7 * 86400
NOTICE = EvictionNotice("eviction notice", 20)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        virtual = VirtualCluster(journal=journal)
        virtual.add_node("n1", 1)
        yield virtual


@pytest.mark.parametrize("drained_while_away", [False, True])
def test_a_drained_node_is_still_drained_after_weeks_away(cluster, drained_while_away):
    steps = [cluster.drain, cluster.leave]
    for step in reversed(steps) if drained_while_away else steps:
        step("n1")
    cluster.advance(WEEK)
    cluster.restart()
    cluster.advance(WEEK)
    member = cluster.core.members.find("n1")
    assert "undrain n1" in nodes.reasons(cluster.core, member, cluster.now, Asker(ADMIN))[-1]
    cluster.connect("n1")
    assert (cluster.node_state("n1"), cluster.running(cluster.submit())) == ("drained", 0)


@pytest.mark.parametrize("how", ["undrained", "deleted"])
def test_a_drained_node_that_is_gone_for_good_can_be_taken_off_the_list(cluster, how):
    cluster.drain("n1")
    cluster.leave("n1")
    cluster.advance(WEEK)
    if how == "undrained":
        cluster.undrain("n1")
    else:
        cluster.core.members.forget("n1", cluster.now)
    cluster.advance(1)
    with pytest.raises(NotFound):
        cluster.node_state("n1")


@pytest.mark.parametrize("restart", [False, True])
def test_an_evicted_nodes_task_moves_just_after_the_notice_ends_and_not_before(cluster, restart):
    job = cluster.submit()
    cluster.report("n1", eviction=NOTICE)
    cluster.disconnect("n1")
    if restart:
        cluster.restart()
    cluster.advance(24)
    assert cluster.node_state("n1") == "silent"
    cluster.advance(2)
    assert (cluster.node_state("n1"), cluster.counts(job)) == ("lost", {"pending": 1})
    assert cluster.task(job).failures == 0


def test_a_withdrawn_notice_gives_the_node_its_whole_lease_again(cluster):
    cluster.report("n1", eviction=NOTICE)
    cluster.report("n1")
    assert cluster.running(cluster.submit()) == 1
    cluster.disconnect("n1")
    cluster.advance(300)
    assert cluster.node_state("n1") == "silent"


def test_an_operators_drain_and_a_notice_do_not_lift_each_other(cluster):
    cluster.report("n1", eviction=NOTICE)
    cluster.undrain("n1")
    assert cluster.node_state("n1") == "drained"
    cluster.drain("n1")
    cluster.report("n1")
    assert cluster.node_state("n1") == "drained"
