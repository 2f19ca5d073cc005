"""What the RM tells an acquirer: the nodes that waiting tasks could use, and each node's work."""

import pytest

from slacktide.errors import Refused
from slacktide_scheduler.reports.shortfall import NodeKind, Shortfall, shortfall
from slacktide_scheduler.settings import Absolute, Fraction, QueueSettings
from tests.virtual import GIB, cluster_of

FOUR_CORES = NodeKind({"cores": 4_000, "memory": 16 * GIB}, {})


def demand(cluster, kinds=(FOUR_CORES,)):
    return shortfall(cluster.scheduler_state, kinds, cluster.now)


def one_queue(*cores, **settings):
    return cluster_of(*cores, queues=(QueueSettings(name="all", **settings),))


@pytest.mark.parametrize(
    ("tasks", "fields", "nodes"),
    [(9, {}, 3), (3, {"cores": 3}, 3), (4, {"memory_bytes": 8 * GIB}, 2), (40, {"cores": 0.1}, 1)],
)
def test_an_empty_cluster_needs_the_nodes_that_would_hold_its_tasks(tasks, fields, nodes):
    cluster = cluster_of()
    cluster.submit(tasks=tasks, **fields)
    assert demand(cluster) == Shortfall(tasks, nodes)


def test_running_tasks_and_those_past_an_arrays_limit_need_no_node():
    cluster = cluster_of(4)
    cluster.submit(array="1-1000%6")
    assert demand(cluster) == Shortfall(2, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"cores": 5},
        {"memory_bytes": 17 * GIB},
        {"resources": {"gpu": 1}},
        {"require": {"arch": "arm"}},
    ],
)
def test_a_task_that_no_such_node_could_hold_is_no_demand(fields):
    cluster = cluster_of()
    cluster.submit(**fields)
    assert demand(cluster) == Shortfall()
    roomy = NodeKind({"cores": 8_000, "gpu": 1}, {"arch": "arm"})
    assert demand(cluster, [FOUR_CORES, roomy]) == Shortfall(1, 1)


def test_one_node_is_enough_to_learn_what_a_provider_gives():
    cluster = cluster_of()
    cluster.submit(tasks=500, cores=64)
    assert demand(cluster, []) == Shortfall(500, 1)


def test_holding_or_cancelling_a_job_withdraws_its_demand():
    cluster = cluster_of()
    job = cluster.submit(tasks=8)
    cluster.hold(job)
    assert demand(cluster) == Shortfall()
    cluster.hold(job, False)
    assert demand(cluster) == Shortfall(8, 2)
    cluster.cancel(job)
    assert demand(cluster) == Shortfall()


@pytest.mark.parametrize("maximum", ["max", "user_max"])
@pytest.mark.parametrize(("cores", "tasks"), [((), 6), ((4,), 2), ((4, 4), 0)])
def test_demand_stops_at_a_maximum_in_cores(maximum, cores, tasks):
    cluster = one_queue(*cores, **{maximum: Absolute(6_000)})
    cluster.submit(tasks=100)
    cluster.submit(tasks=100)
    assert demand(cluster) == Shortfall(tasks, -(-tasks // 4))


@pytest.mark.parametrize("maximum", ["max", "user_max"])
def test_tasks_held_by_a_percentage_ask_for_no_node_but_keep_those_there_are(maximum):
    cluster = one_queue(4, **{maximum: Fraction(0.5)})
    cluster.submit(tasks=100)
    assert demand(cluster) == Shortfall(held_by_fraction=True)


def test_a_cluster_too_small_for_one_task_of_a_queue_needs_a_node_until_it_starts():
    cluster = one_queue(max=Fraction(0.5))
    job = cluster.submit(tasks=100, cores=4)
    for name in ("n1", "n2"):
        assert demand(cluster).nodes == 1
        cluster.add_node(name, 4)
    assert (cluster.running(job), demand(cluster).nodes) == (1, 0)


def test_a_task_above_what_its_queue_could_ever_hold_is_no_demand():
    child = QueueSettings(name="a.b", max=Fraction(0.1))
    cluster = cluster_of(queues=(QueueSettings(name="a", max=Absolute(4_000), children=(child,)),))
    cluster.submit()
    assert demand(cluster) == Shortfall()


@pytest.mark.parametrize(("cores", "tasks"), [((), 2), ((1,), 1), ((4,), 0)])
def test_jobs_past_a_queues_active_ones_are_no_demand(cores, tasks):
    cluster = one_queue(*cores, max_active_jobs=2)
    for _ in range(10):
        cluster.submit()
    assert demand(cluster).tasks == tasks


def test_a_node_counts_the_work_of_attempts_that_succeeded():
    cluster = cluster_of(4)
    job = cluster.submit(tasks=2, cores=2)
    cluster.advance(10)
    cluster.finish(job)
    cluster.finish(job, exit_code=1)
    assert cluster.core.members.find("n1").record.useful_core_seconds == pytest.approx(20)


def test_a_deleted_node_frees_its_tasks_at_once_but_a_connected_one_is_not_believed_deleted():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.drain("n1", deadline=100)
    members = cluster.core.members
    with pytest.raises(Refused, match="still connected"):
        members.forget("n1", cluster.now)
    cluster.disconnect("n1")
    members.forget("n1", cluster.now)
    cluster.settle()
    assert (cluster.task(job).state, members.by_name) == ("pending", {})
