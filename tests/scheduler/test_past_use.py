"""Fair share remembers what each user has held."""

import pytest

from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.explain.obstacles import Question, in_words
from slacktide_rm.journal import usage
from slacktide_rm.journal.reader import Reader
from slacktide_rm.journal.writer import Journal
from slacktide_scheduler.settings import Order
from tests.virtual import ONE_QUEUE, VirtualCluster, cluster_of

HOUR, DAY = 3600, 86400
GPU = {"resources": {"gpu": 1}}
BOTH_ORDERS = pytest.mark.parametrize("order", [Order.SHORT_FIRST, Order.FAIR])


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "journal.db")
    yield journal
    journal.close()


def one_gpu(**settings):
    cluster = VirtualCluster(**settings)
    cluster.add_node("n1", 8, **GPU)
    return cluster


def shares(cluster):
    return cluster.core.scheduler.recent_shares(cluster.now)


def use(cluster, user, seconds, **fields):
    job = cluster.submit(user=user, takes=seconds, **fields)
    cluster.advance(seconds)
    assert cluster.state(job) == "succeeded"


@BOTH_ORDERS
@pytest.mark.parametrize("estimated", [True, False])
@pytest.mark.parametrize("seconds", [2, 300, 4000])
@pytest.mark.parametrize("done", [0, 1])
def test_a_newcomer_gets_the_only_gpu_next(order, estimated, seconds, done):
    """The longer jobs have risen in rank by then, or are starved and have outrun `short`."""
    cluster = one_gpu(order=order)
    alike = {"takes": seconds, "estimate": seconds if estimated else None, **GPU}
    heavy = [cluster.submit(user="heavy", **alike) for _ in range(6)]
    cluster.advance((done + 0.5) * seconds)
    light = cluster.submit(user="light", **alike)
    cluster.advance(2 * seconds)
    assert cluster.granted() == [*heavy[: done + 1], light, heavy[done + 1]]


@BOTH_ORDERS
def test_with_no_half_life_the_newcomer_comes_last(order):
    cluster = one_gpu(order=order, usage_half_life_seconds=0)
    jobs = [cluster.submit(user=u, takes=9, estimate=9, **GPU) for u in ["heavy"] * 6 + ["light"]]
    cluster.advance(70)
    assert cluster.granted() == jobs
    assert shares(cluster) == {}


def test_a_newcomer_passes_a_starved_backlog_on_many_cores():
    cluster = cluster_of(8, queues=ONE_QUEUE)
    for number in range(40):
        cluster.submit(user="heavy", takes=3000 + number, estimate=3000)
    cluster.advance(2500)
    light = cluster.submit(user="light", estimate=3000)
    cluster.advance(510)
    assert cluster.granted()[8] == light


def test_a_starved_heavy_user_gets_turns_under_a_stream_of_newcomers():
    cluster = one_gpu(queues=ONE_QUEUE)
    alike = {"takes": 600, "estimate": 600, **GPU}
    heavy = [cluster.submit(user="heavy", **alike) for _ in range(4)]
    for number in range(18):
        cluster.advance(300)
        cluster.submit(user=f"new{number}", **alike)
    cluster.advance(600)
    assert [cluster.state(job) for job in heavy] == ["succeeded"] * 4


def test_past_use_outweighs_neither_a_priority_nor_a_vastly_shorter_job():
    cluster = one_gpu(queues=ONE_QUEUE)
    first = cluster.submit(user="heavy", takes=50, **GPU)
    low = cluster.submit(user="idle", takes=1, estimate=1, priority=2, **GPU)
    long = cluster.submit(user="light", takes=1, estimate=HOUR, **GPU)
    tiny = cluster.submit(user="heavy", takes=1, estimate=1, **GPU)
    cluster.advance(60)
    assert cluster.granted() == [first, tiny, long, low]


def test_use_counts_by_its_dominant_resource_on_all_nodes_while_it_runs():
    cluster = cluster_of(8, 8, queues=ONE_QUEUE)
    cluster.add_node("g", 16, resources={"gpu": 2})
    cluster.submit(user="gpu", **GPU)
    cluster.submit(user="gang", cores=2, nodes=2)
    cluster.submit(user="memory", memory_bytes=24 * 2**30)
    cluster.submit(user="plain", cores=4, tasks=2)
    cluster.advance(100)
    expected = {"gpu": 1 / 2, "gang": 1 / 8, "memory": 1 / 8, "plain": 1 / 4}
    assert shares(cluster) == pytest.approx(expected)


@pytest.mark.parametrize("half_lives", [1, 3, 5000])
def test_use_halves_with_each_half_life(half_lives):
    cluster = cluster_of(1, usage_half_life_seconds=HOUR)
    use(cluster, "old", 10)
    cluster.advance(half_lives * HOUR - 10)
    use(cluster, "new", 10)
    found = shares(cluster)
    assert found.get("old", 0) / found["new"] == pytest.approx(0.5**half_lives)


def test_a_reload_keeps_past_use_and_fades_it_by_the_new_half_life():
    cluster = cluster_of(1)
    use(cluster, "old", 2)
    cluster.reload(usage_half_life_seconds=HOUR)
    cluster.advance(HOUR - 2)
    use(cluster, "new", 2)
    assert shares(cluster) == pytest.approx({"old": 1 / 3, "new": 2 / 3}, rel=0.01)
    cluster.reload(usage_half_life_seconds=0)
    assert shares(cluster) == {}
    cluster.reload(usage_half_life_seconds=1)
    use(cluster, "new", 2)
    assert shares(cluster) == {"new": 1}


def test_past_use_survives_a_restart_and_adds_no_core_hours(journal):
    cluster = one_gpu(journal=journal)
    use(cluster, "gpu", 100, **GPU)
    use(cluster, "cpu", 200)
    cluster.submit(user="running")
    cluster.advance(1000)
    before = shares(cluster)
    cluster.restart()
    assert shares(cluster) == pytest.approx(before, rel=0.01)
    assert before == pytest.approx({"gpu": 0.4, "cpu": 0.1, "running": 0.5}, rel=0.01)
    with Reader(journal.location) as reader:
        sums = usage.core_seconds(reader.database, 0, 10**6, cluster.now)
    assert sums == pytest.approx(
        {("gpu", "short"): 100, ("cpu", "short"): 200, ("running", "short"): 1000}
    )


def test_the_core_time_that_an_earlier_release_charged_counts_once(journal):
    cluster = cluster_of(1, journal=journal)
    cluster.advance(8 * DAY)
    start = int(cluster.now) // 60 * 60 - 60
    slots = [(60, start, "ann", "short", 100.0), (60, start - 7 * DAY, "bo", "long", 200.0)]
    journal.commit([("INSERT INTO usage VALUES (?, ?, ?, ?, ?)", slots)])
    cluster.restart()
    assert shares(cluster) == pytest.approx({"ann": 0.5, "bo": 0.5})
    cluster.connect("n1")
    use(cluster, "ann", 200)
    cluster.restart()
    assert shares(cluster) == pytest.approx({"ann": 0.75, "bo": 0.25}, rel=0.01)


def test_why_tells_the_heavy_user_who_may_pass_and_the_light_one_that_none_will():
    cluster = one_gpu()
    heavy = [cluster.submit(user="heavy", estimate=60, **GPU) for _ in range(3)]
    cluster.advance(30)
    light = cluster.submit(user="light", estimate=60, **GPU)

    def summary(job):
        manager = cluster.manager(job)
        asker = Asker.owner_of(manager.record)
        question = Question(cluster.core, manager, manager.stages[0], asker, cluster.now)
        return in_words(cluster.why(job), question).summary

    assert "heavy accounts for 100% of recent use, so the jobs of 1 lighter" in summary(heavy[1])
    assert "will go first" not in summary(light)
