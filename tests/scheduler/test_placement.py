import pytest

from slacktide_rm.journal.writer import Journal
from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.model.work import BetterNodeWait
from slacktide_scheduler.settings import Order, PlacementName
from tests.virtual import GIB, VirtualCluster, cluster_of

HOUR = 3600

each_placement = pytest.mark.parametrize(
    "placement", [PlacementName.LEVELS, PlacementName.SLACKSCHED]
)


def dip(cluster, name, low, times=12):
    """The node falls to so many cores for ten minutes in every half hour."""
    high = cluster.agents[name].hello.capacity.millicores / 1000
    for _ in range(times):
        cluster.advance(1200)
        cluster.resize(name, low)
        cluster.advance(600)
        cluster.resize(name, high)


def unsteady_and_steady(cores=4, **settings):
    cluster = cluster_of(cores, cores, **{"order": Order.FIFO, **settings})
    dip(cluster, "n1", 0)
    return cluster


def with_the_steady_node_busy_for(seconds, **settings):
    cluster = unsteady_and_steady(**settings)
    first = cluster.submit(cores=4, estimate=HOUR, takes=HOUR, priority=5)
    assert cluster.where(first) == ["n2"]
    cluster.advance(HOUR - seconds)
    return cluster


def last_grant(cluster):
    return [decision for decision in cluster.decisions if isinstance(decision, Grant)][-1]


@each_placement
def test_a_long_task_goes_to_the_steady_node_and_says_what_else_it_weighed(placement):
    cluster = unsteady_and_steady(placement=placement)
    cluster.submit(estimate=HOUR)
    grant = last_grant(cluster)
    steady, unsteady = grant.candidates
    assert (steady.node, unsteady.node) == (grant.allocation.node.name, "n1")
    assert unsteady.chance < 0.6 < 0.9 < steady.chance == grant.chance
    assert HOUR <= steady.expected_seconds < unsteady.expected_seconds


def test_slacksched_follows_its_formulas():
    cluster = cluster_of(4, placement=PlacementName.SLACKSCHED)
    for gap, cores in ((100, 2), (200, 4), (300, 3), (400, 2)):
        cluster.advance(gap)
        cluster.resize("n1", cores)
    cluster.advance(150)
    cluster.submit(estimate=200)
    # Three changes in four were shrinks. Three gaps are longer than 150 s, and one than 350 s.
    chance = 1 - 3 / 4 * (1 - (1 + 1) / (1 + 3))
    expected = 200 + (1 - chance) / chance * 100
    assert last_grant(cluster).candidates == (("n1", chance, 0, pytest.approx(expected)),)


def test_a_short_task_leaves_the_steady_cores_to_long_ones():
    cluster = unsteady_and_steady()
    assert cluster.where(cluster.submit(estimate=10)) == ["n1"]


def test_a_task_of_unknown_length_takes_the_safest_free_place_and_never_waits():
    cluster = unsteady_and_steady()
    assert cluster.where(cluster.submit(cores=4, tasks=2)) == ["n2", "n1"]


def test_a_busy_node_is_safe_below_the_level_that_it_falls_to():
    cluster = cluster_of(8, 8, order=Order.FIFO)
    dip(cluster, "n2", 0, times=4)
    dip(cluster, "n1", 4)
    job = cluster.submit(cores=4, tasks=2, estimate=HOUR, priority=4)
    assert cluster.where(job) == ["n1", "n2"]


def test_tasks_of_lower_priority_do_not_raise_a_level():
    def chance_beside(priority):
        cluster = cluster_of(8, order=Order.FIFO)
        dip(cluster, "n1", 4)
        cluster.submit(cores=4, estimate=10 * HOUR, priority=priority)
        cluster.submit(cores=4, estimate=HOUR)
        return last_grant(cluster).chance

    assert chance_beside(3) < 0.4 < 0.8 < chance_beside(2)


def test_a_neighbour_that_ends_soon_hardly_raises_a_level():
    cluster = cluster_of(8, order=Order.FIFO)
    dip(cluster, "n1", 4)
    cluster.submit(cores=4, estimate=100)
    cluster.submit(cores=4, estimate=HOUR)
    assert last_grant(cluster).chance > 0.8


def test_a_task_waits_a_little_for_a_much_better_node():
    cluster = with_the_steady_node_busy_for(600)
    job = cluster.submit(cores=4, estimate=2 * HOUR)
    wait = cluster.why(job)
    assert isinstance(wait, BetterNodeWait)
    assert [(each.node, each.wait_seconds) for each in wait.candidates] == [("n2", 600), ("n1", 0)]
    cluster.advance(601)
    assert cluster.where(job) == ["n2"]


def test_a_place_that_one_task_waits_for_is_booked_against_the_rest():
    cluster = with_the_steady_node_busy_for(600)
    first, second = (cluster.submit(cores=4, estimate=2 * HOUR) for _ in range(2))
    assert (cluster.where(first), cluster.where(second)) == ([], ["n1"])


def test_a_task_waits_for_memory_to_come_free_on_a_better_node():
    cluster = unsteady_and_steady()
    cluster.submit(memory_bytes=60 * GIB, estimate=900)
    wait = cluster.why(cluster.submit(memory_bytes=60 * GIB, estimate=2 * HOUR))
    assert wait.candidates[0].wait_seconds == 900


def test_urgent_work_never_waits():
    cluster = with_the_steady_node_busy_for(600)
    assert cluster.where(cluster.submit(cores=4, estimate=2 * HOUR, priority=4)) == ["n1"]


def test_a_task_waits_no_longer_than_its_own_estimate():
    cluster = unsteady_and_steady()
    cluster.submit(cores=4, estimate=600)
    job = cluster.submit(cores=4, estimate=2 * HOUR)
    cluster.advance(HOUR)
    assert cluster.where(job) == []
    cluster.advance(HOUR + 1)
    assert cluster.where(job) == ["n1"]


@each_placement
@pytest.mark.parametrize("estimate", [None, 0.01, 60, 100 * HOUR])
def test_nothing_waits_on_nodes_that_never_shrank(placement, estimate):
    cluster = cluster_of(8, 2, 1, placement=placement)
    cluster.submit(cores=8, estimate=1)
    assert cluster.running(cluster.submit(tasks=5, estimate=estimate)) == 3


def test_with_no_history_short_jobs_pack_and_long_ones_spread():
    def nodes_used(estimate):
        cluster = cluster_of(4, 4, 4)
        return len({cluster.where(cluster.submit(estimate=estimate))[0] for _ in range(3)})

    assert (nodes_used(5), nodes_used(5 * HOUR)) == (1, 3)


def test_a_job_keeps_its_tasks_together_where_the_risk_is_alike():
    cluster = cluster_of(8, 8, order=Order.FIFO)
    dip(cluster, "n1", 0, times=1)
    dip(cluster, "n2", 0, times=1)
    cluster.advance(10 * HOUR)
    assert len(set(cluster.where(cluster.submit(tasks=4, estimate=HOUR)))) == 1


@each_placement
@pytest.mark.parametrize(("sample", "tasks"), [(512, 40), (30, 8)])
def test_an_array_finds_the_steady_nodes_among_too_many_to_weigh(
    placement, sample, tasks, monkeypatch
):
    monkeypatch.setattr("slacktide_scheduler.placement.matching._SAMPLE", sample)
    cluster = cluster_of(*[2] * 60, order=Order.FIFO, placement=placement)
    unsteady = {f"n{number}" for number in range(1, 61) if number % 3}
    for cores in (0, 2) * 6:
        cluster.advance(900)
        with cluster.at_once():
            for name in sorted(unsteady):
                cluster.resize(name, cores)
    job = cluster.submit(tasks=tasks, estimate=HOUR)
    assert cluster.running(job) == tasks
    assert unsteady.isdisjoint(cluster.where(job))


@each_placement
def test_history_survives_a_restart(placement, tmp_path):
    def chances(*, restart):
        journal = Journal(tmp_path / f"{restart}.db")
        cluster = VirtualCluster(placement=placement, journal=journal)
        cluster.add_node("n1", 4)
        cluster.add_node("n2", 4)
        dip(cluster, "n1", 0)
        if restart:
            cluster.restart()
            cluster.connect("n1")
            cluster.connect("n2")
        cluster.submit(estimate=HOUR)
        journal.close()
        return {each.node: each.chance for each in last_grant(cluster).candidates}

    assert chances(restart=True) == pytest.approx(chances(restart=False), abs=0.001)
