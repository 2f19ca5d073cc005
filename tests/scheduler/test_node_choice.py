"""Tasks that name their nodes, and tasks that have a node to themselves."""

import contextlib

import pytest

from slacktide_rm.core.explain.tasks import warnings
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.reports.shortfall import NodeKind, shortfall
from slacktide_scheduler.settings import Absolute, QueueSettings
from tests.virtual import ONE_QUEUE, cluster_of

pytestmark = pytest.mark.usefixtures("each_cluster_size")


def test_tasks_keep_to_the_nodes_that_they_name_and_off_those_they_exclude():
    cluster = cluster_of(2, 2, 2)
    job = cluster.submit(tasks=6, only_nodes=["n1", "n2", "absent"], exclude_nodes=["n1"])
    other = cluster.submit(tasks=6, exclude_nodes=["n3"])
    assert (cluster.where(job), cluster.where(other)) == (["n2"] * 2, ["n1"] * 2)


@pytest.mark.parametrize("choice", [{"only_nodes": ["n2"]}, {"exclude_nodes": ["n1"]}])
def test_a_job_that_no_node_suits_is_warned_and_starts_when_one_joins(choice):
    cluster = cluster_of(2)
    job = cluster.submit(**choice)
    [warning] = warnings(cluster.core, cluster.manager(job), cluster.now)
    assert next(iter(choice.values()))[0] in warning
    cluster.add_node("n2", 1)
    assert cluster.where(job) == ["n2"]


def test_a_node_that_takes_the_place_of_a_named_one_is_not_taken_for_it():
    cluster = cluster_of(1)
    cluster.finish(cluster.submit(only_nodes=["n1"]))
    cluster.leave("n1")
    cluster.add_node("n2", 1)
    assert cluster.running(cluster.submit(only_nodes=["n1"])) == 0


def test_urgent_work_takes_victims_only_on_the_nodes_that_it_names():
    cluster = cluster_of(1, 1)
    cluster.submit(priority=1, only_nodes=["n1"])
    cluster.submit(priority=2, only_nodes=["n2"])
    assert cluster.where(cluster.submit(priority=5, exclude_nodes=["n1"])) == ["n2"]


def test_a_frozen_task_does_not_move_to_a_node_that_it_excludes():
    cluster = cluster_of(1, 1)
    job = cluster.submit(exclude_nodes=["n2"])
    cluster.resize("n1", 0)
    cluster.advance(600)
    assert cluster.where(job) == ["n1"]
    cluster.add_node("n3", 1)
    cluster.advance(600)
    assert cluster.where(job) == ["n3"]


def test_an_exclusive_task_waits_for_an_empty_node_and_keeps_it_as_it_grows():
    cluster = cluster_of(4)
    first = cluster.submit()
    alone = cluster.submit(exclusive=True)
    assert cluster.running(alone) == 0
    cluster.finish(first)
    later = cluster.submit()
    cluster.resize("n1", 16)
    assert (cluster.running(alone), cluster.running(later)) == (1, 0)
    cluster.finish(alone)
    assert cluster.running(later) == 1


def test_an_exclusive_task_runs_while_its_node_has_the_cores_that_it_asked_for():
    cluster = cluster_of(8)
    job = cluster.submit(cores=2, exclusive=True)
    cluster.resize("n1", 2)
    assert cluster.running(job) == 1
    cluster.resize("n1", 1)
    assert (cluster.running(job), cluster.running(cluster.submit())) == (0, 0)
    cluster.resize("n1", 2)
    assert cluster.running(job) == 1


def test_a_frozen_exclusive_task_moves_only_to_an_empty_node():
    cluster = cluster_of(2, 4)
    other = cluster.submit(only_nodes=["n2"])
    job = cluster.submit(exclusive=True)
    cluster.resize("n1", 0)
    cluster.advance(600)
    assert cluster.where(job) == ["n1"]
    cluster.finish(other)
    cluster.advance(600)
    assert (cluster.where(job), cluster.running(job)) == (["n2"], 1)


@pytest.mark.parametrize("urgent_is_exclusive", [True, False])
def test_preemption_requeues_its_victim_if_either_task_is_exclusive(urgent_is_exclusive):
    cluster = cluster_of(4)
    victim = cluster.submit(priority=1, exclusive=not urgent_is_exclusive)
    urgent = cluster.submit(priority=5, exclusive=urgent_is_exclusive)
    assert (cluster.counts(victim), cluster.running(urgent)) == ({"pending": 1}, 1)


def test_an_exclusive_task_reserves_a_node_that_others_would_never_leave_empty():
    cluster = cluster_of(4, queues=ONE_QUEUE)
    for _ in range(2):
        cluster.submit(tasks=1000, takes=10, estimate=10, cores=1.5)
        cluster.advance(5)
    job = cluster.submit(exclusive=True, estimate=10)
    cluster.advance(cluster.policy.reserve_after_seconds + 30)
    assert job in cluster.granted()


def test_an_exclusive_task_counts_for_its_whole_node_against_a_maximum():
    cluster = cluster_of(16, 4, 4, queues=(QueueSettings(name="few", max=Absolute(6000)),))
    job = cluster.submit(tasks=3, exclusive=True)
    assert cluster.where(job) in (["n2"], ["n3"])
    assert isinstance(cluster.why(job), Limit)
    assert cluster.running(cluster.submit(tasks=9)) == 2


def test_an_exclusive_task_keeps_its_node_through_a_restart(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        cluster = cluster_of(4, journal=journal)
        alone = cluster.submit(exclusive=True)
        cluster.restart()
        cluster.connect("n1")
        assert (cluster.running(alone), cluster.running(cluster.submit())) == (1, 0)


@pytest.mark.parametrize(
    ("choice", "nodes"),
    [({"exclusive": True}, 8), ({"exclude_nodes": ["n1"]}, 2), ({"only_nodes": ["n1"]}, 0)],
)
def test_new_nodes_are_wanted_only_as_far_as_the_tasks_could_use_them(choice, nodes):
    cluster = cluster_of(1)
    cluster.submit()
    cluster.submit(tasks=8, **choice)
    assert (
        shortfall(cluster.scheduler_state, [NodeKind({CORES: 4000}, {})], cluster.now).nodes
        == nodes
    )
