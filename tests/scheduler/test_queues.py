"""Guarantees, maxima, user limits, lending, and how many jobs a queue admits."""

import pytest

from slacktide_scheduler.model.queues import Limit, QueueTree
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.reports.diagnosis import NoRoom, NotAdmitted
from slacktide_scheduler.settings import Absolute, Fraction, Order, Weight
from slacktide_scheduler.settings import QueueSettings as Queue
from tests.virtual import GIB, VirtualCluster, cluster_of

HALVES = (Queue(name="a"), Queue(name="b"))


def guaranteed_cores(cores, *queues):
    tree = QueueTree(queues)
    tree.entitle({CORES: cores * 1000, MEMORY: 64 * GIB})
    return pytest.approx([leaf.guarantee[CORES] / 1000 for leaf in tree.leaves])


def test_weights_divide_what_fractions_and_absolute_amounts_leave():
    shares = (Fraction(0.25), Absolute(3000), Weight(1), Weight(2))
    queues = [Queue(name=f"q{number}", share=share) for number, share in enumerate(shares)]
    assert guaranteed_cores(20, *queues) == [5, 3, 4, 8]


def test_a_childs_share_is_of_its_parents():
    children = (Queue(name="a.x", share=Fraction(0.25)), Queue(name="a.y"))
    assert guaranteed_cores(16, Queue(name="a", children=children), Queue(name="b")) == [2, 6, 8]


def test_guarantees_that_a_shrunken_cluster_cannot_meet_are_scaled_down():
    queues = Queue(name="a", share=Absolute(6000)), Queue(name="b", share=Absolute(2000))
    assert guaranteed_cores(4, *queues) == [3, 1]


def test_busy_queues_divide_the_cluster_by_their_guarantees():
    cluster = cluster_of(10)
    with cluster.at_once():
        long, short = (cluster.submit(tasks=20, queue=queue) for queue in ("long", "short"))
    assert (cluster.running(short), cluster.running(long)) == (6, 4)


def test_use_is_measured_by_the_dominant_resource():
    cluster = VirtualCluster(queues=HALVES)
    cluster.add_node("n1", 9, memory=18 * GIB)
    with cluster.at_once():
        a = cluster.submit(tasks=9, queue="a", cores=1, memory_bytes=4 * GIB)
        b = cluster.submit(tasks=9, queue="b", cores=3, memory_bytes=GIB)
    assert (cluster.running(a), cluster.running(b)) == (3, 2)


def test_a_maximum_follows_the_capacity_that_the_cluster_has_now():
    cluster = cluster_of(4, queues=(Queue(name="half", max=Fraction(0.5)),))
    job = cluster.submit(tasks=20)
    limit = cluster.why(job)
    assert isinstance(limit, Limit)
    assert (cluster.running(job), limit.used, limit.allowed) == (2, 2000, 2000)
    cluster.resize("n1", 10)
    assert cluster.running(job) == 5


def test_a_parents_maximum_caps_the_sum_of_its_children():
    children = (Queue(name="p.a"), Queue(name="p.b"))
    cluster = cluster_of(8, queues=(Queue(name="p", max=Absolute(4000), children=children),))
    cluster.submit(tasks=3, queue="a")
    job = cluster.submit(tasks=3, queue="b")
    assert (cluster.running(job), cluster.why(job).queue.name) == (1, "p")


def test_user_max_holds_each_user_but_lets_a_first_task_start():
    cluster = cluster_of(16, queues=(Queue(name="all", user_max=Fraction(0.25)),))
    narrow = cluster.submit(tasks=9, user="ann")
    wide = cluster.submit(tasks=2, cores=6, user="bob")
    assert (cluster.running(narrow), cluster.running(wide)) == (4, 1)
    assert cluster.why(narrow).user == "ann"


def test_user_min_holds_a_user_to_an_equal_share_only_while_others_wait():
    cluster = cluster_of(8, queues=(Queue(name="all", user_min=0.25),), order=Order.CAPACITY)
    with cluster.at_once():
        first, second = (cluster.submit(tasks=20, user=user) for user in ("ann", "bob"))
    assert (cluster.running(first), cluster.running(second)) == (4, 4)
    cluster.cancel(second)
    assert cluster.running(first) == 8


def test_users_who_need_different_resources_do_not_hold_each_other_to_user_min():
    cluster = cluster_of(16, queues=(Queue(name="a", share=Fraction(0.1), user_min=0.25),))
    with cluster.at_once():
        cluster.submit(tasks=99, user="ann", memory_bytes=8 * GIB)
        cluster.submit(tasks=99, user="bob", cores=2, memory_bytes=GIB)
    assert cluster.agents["n1"].free(CORES) <= 1000


def test_idle_capacity_is_lent_to_the_queue_with_most_jobs_per_core():
    queues = (Queue(name="idle", share=Weight(6)), *HALVES)
    cluster = cluster_of(8, queues=queues)
    with cluster.at_once():
        one_big = cluster.submit(tasks=20, queue="a", user="ann")
        for _ in range(20):
            cluster.submit(queue="b", user="bob")
    assert cluster.running() == 8
    assert cluster.running(one_big) <= 2


def test_the_owner_takes_a_loan_back_after_the_grace_time():
    cluster = cluster_of(4, queues=HALVES, reclaim_after_seconds=15)
    borrower = cluster.submit(tasks=4, queue="a")
    owner = cluster.submit(tasks=4, queue="b")
    cluster.advance(14)
    assert cluster.running(owner) == 0
    cluster.advance(1)
    assert cluster.counts(borrower) == {"running": 2, "suspended": 2}
    assert cluster.running(owner) == 2


def test_a_core_that_comes_free_goes_to_the_queue_below_its_guarantee():
    cluster = cluster_of(4, queues=HALVES)
    borrower = cluster.submit(tasks=9, queue="a", estimate=1)
    owner = cluster.submit(tasks=4, queue="b", estimate=1000)
    cluster.finish(borrower)
    assert cluster.running(owner) == 1


@pytest.mark.parametrize(("priority", "preemptible"), [(4, True), (3, False)])
def test_no_loan_is_taken_from_a_higher_priority_or_a_protected_queue(priority, preemptible):
    cluster = cluster_of(4, queues=(Queue(name="a", preemptible=preemptible), Queue(name="b")))
    borrower = cluster.submit(tasks=4, queue="a", priority=priority)
    cluster.submit(queue="b")
    cluster.advance(100)
    assert cluster.running(borrower) == 4


def test_a_queue_reclaims_from_its_sibling_under_a_full_parent():
    children = (Queue(name="p.a"), Queue(name="p.b"))
    cluster = cluster_of(8, queues=(Queue(name="p", max=Fraction(0.5), children=children),))
    borrower = cluster.submit(tasks=9, queue="a")
    owner = cluster.submit(tasks=9, queue="b")
    cluster.advance(15)
    assert (cluster.running(borrower), cluster.running(owner)) == (2, 2)


def test_two_queues_that_could_each_preempt_the_other_settle():
    cluster = cluster_of(3, queues=HALVES)
    a = cluster.submit(tasks=9, queue="a")
    b = cluster.submit(tasks=9, queue="b")
    cluster.advance(3600)
    assert (cluster.running(a), cluster.running(b)) == (2, 1)
    assert (cluster.jobs[a].suspensions, cluster.jobs[b].suspensions) == (1, 0)


def test_a_task_starts_only_where_memory_devices_and_labels_all_fit():
    cluster = VirtualCluster()
    ssd, gpu = {"disk": "ssd"}, {"gpu": 2}
    cluster.add_node("small", 8, memory=GIB, resources=gpu, labels=ssd)
    cluster.add_node("no-gpu", 8, labels=ssd)
    cluster.add_node("no-label", 8, resources=gpu)
    cluster.add_node("right", 8, resources=gpu, labels=ssd)
    job = cluster.submit(tasks=3, memory_bytes=2 * GIB, resources={"gpu": 1}, require=ssd)
    assert cluster.where(job) == ["right", "right"]
    assert cluster.why(job) == NoRoom("gpu", 1, 0, nodes=1, jobs_ahead=0, reservation=None)


def test_a_task_that_names_no_memory_reserves_some_for_each_core():
    cluster = VirtualCluster(memory_bytes_per_core=GIB)
    cluster.add_node("n1", 8, memory=5 * GIB)
    job = cluster.submit(tasks=4, cores=2)
    assert (cluster.running(job), cluster.why(job).resource) == (2, MEMORY)


def test_a_queue_admits_a_bounded_number_of_jobs_and_the_rest_in_turn():
    cluster = cluster_of(8, queues=(Queue(name="all", max_active_jobs=2),))
    jobs = [cluster.submit() for _ in range(4)]
    urgent = cluster.submit(priority=4)
    assert cluster.granted() == jobs[:2]
    assert cluster.why(jobs[3]) == NotAdmitted(ahead=2)
    cluster.finish(jobs[0])
    cluster.finish(jobs[1])
    assert cluster.granted()[2:] == [urgent, jobs[2]]


def test_held_blocked_and_impossible_jobs_take_no_place_among_the_active():
    cluster = cluster_of(2, queues=(Queue(name="all", max_active_jobs=1),))
    with cluster.at_once():
        held = cluster.submit()
        cluster.hold(held)
        cluster.submit(after=[held])
        cluster.submit(cores=64)
    assert cluster.running(cluster.submit()) == 1
