"""Short work goes first even where one task fills the cluster, and long work still starts."""

import pytest

from tests.virtual import GIB, ONE_QUEUE, VirtualCluster

pytestmark = pytest.mark.usefixtures("each_cluster_size")

HOUR = 3600
LENGTHS = (9 * HOUR, 5 * HOUR, 50, 5)
# A node, and what each job asks for so that only one runs there at a time.
FILLERS = {
    "one core": ({"cores": 1}, {}),
    "one GPU": ({"cores": 8, "resources": {"gpu": 1}}, {"resources": {"gpu": 1}}),
    "all the cores": ({"cores": 8}, {"cores": 8}),
    "most of the cores": ({"cores": 8}, {"cores": 6}),
    "most of the memory": ({"cores": 8}, {"memory_bytes": 40 * GIB}),
    "exclusive": ({"cores": 8}, {"exclusive": True}),
}
each_filler = pytest.mark.parametrize(("node", "task"), FILLERS.values(), ids=FILLERS)
each_tree = pytest.mark.parametrize("tree", [{}, {"queues": ONE_QUEUE}], ids=["two queues", "one"])


def submit_all(cluster, task, lengths=LENGTHS):
    jobs = []
    for seconds in lengths:
        jobs.append(cluster.submit(estimate=seconds, **task))
        cluster.advance(1)
    return jobs


def run_in_turn(cluster, count):
    for _ in range(count):
        assert cluster.running() == 1
        cluster.finish(cluster.granted()[-1])
    return cluster.granted()


@each_filler
@each_tree
@pytest.mark.parametrize("wait", [0, HOUR])
def test_jobs_that_came_before_the_first_node_start_shortest_first(node, task, tree, wait):
    cluster = VirtualCluster(**tree)
    jobs = submit_all(cluster, task)
    cluster.advance(wait)
    cluster.add_node("n1", **node)
    assert run_in_turn(cluster, 4) == jobs[::-1]


@each_filler
@each_tree
def test_a_long_jobs_reservation_does_not_keep_out_short_ones_that_fill_the_node(node, task, tree):
    cluster = VirtualCluster(**tree)
    cluster.add_node("n1", **node)
    busy = cluster.submit(estimate=100, **task)
    long = submit_all(cluster, task, LENGTHS[:2])
    cluster.advance(200)
    short = submit_all(cluster, task, LENGTHS[2:])
    assert run_in_turn(cluster, 5) == [busy, *short[::-1], *long[::-1]]


@each_filler
@each_tree
@pytest.mark.parametrize("wait", [1, HOUR])
def test_seconds_do_not_wait_behind_a_line_of_starved_days(node, task, tree, wait):
    cluster = VirtualCluster(**tree)
    cluster.add_node("n1", **node)
    days = submit_all(cluster, task, [24 * HOUR] * 3)
    for _ in range(2):
        cluster.advance(HOUR)
        short = submit_all(cluster, task, [5, 5])
        cluster.advance(wait)
        before = len(cluster.granted())
        assert run_in_turn(cluster, 3)[before:][:2] == short
    assert [job for job in cluster.granted() if job in days] == days


def test_short_work_gets_the_only_gpu_though_its_queue_runs_other_tasks():
    cluster = VirtualCluster()
    cluster.add_node("n1", 8, resources={"gpu": 1})
    cluster.submit(estimate=100)
    busy = cluster.submit(estimate=HOUR * 2, resources={"gpu": 1})
    jobs = submit_all(cluster, {"resources": {"gpu": 1}})
    cluster.finish(busy)
    assert cluster.granted()[-1] == jobs[-1]


@each_filler
@pytest.mark.parametrize("other_work", [False, True])
@pytest.mark.parametrize("queue", ["short", "long"])
def test_a_long_job_starts_under_an_endless_stream_of_short_ones(node, task, other_work, queue):
    cluster = VirtualCluster(age_after_seconds=10, reserve_after_seconds=5)
    cluster.add_node("n1", **node)
    cluster.submit(queue="long", estimate=10, takes=10, **task)
    cluster.submit(queue=queue, tasks=1000, estimate=1, takes=1, **task)
    if other_work:
        cluster.submit(queue="long", tasks=1000, cores=0.5, estimate=7, takes=7)
    long = cluster.submit(estimate=9 * HOUR, **task)
    # The bound, with L as long as the tasks ahead and not as its own.
    cluster.advance(31 + 4 * 10)
    assert long in cluster.granted()
