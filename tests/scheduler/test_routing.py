"""Which queue a job goes to, who may put it there, and the move from short to long."""

import pytest

from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import AccessList, QueueMapping
from slacktide_scheduler.settings import QueueSettings as Queue
from tests.virtual import ADMIN, GIB, VirtualCluster, cluster_of

TREE = (
    Queue(name="adhoc"),
    Queue(name="students"),
    Queue(name="home", children=(Queue(name="home.ana"), Queue(name="home.j_dot_doe"))),
)


def queue_of(cluster, **job):
    job = cluster.submit(**job)
    return cluster.jobs[job].queue


@pytest.mark.parametrize(
    ("job", "queue"),
    [
        ({"estimate": 3600}, "short"),
        ({"estimate": 3601}, "long"),
        ({"estimate": 1000, "cores": 2, "tasks": 2}, "long"),
        ({"time_limit_seconds": 7200}, "long"),
        ({}, "short"),
    ],
)
def test_a_job_that_names_no_queue_is_sorted_by_its_work(job, queue):
    assert queue_of(VirtualCluster(), **job) == queue


@pytest.mark.parametrize("named", [None, "short"])
def test_a_job_that_outruns_short_moves_to_long_and_runs_on(named):
    cluster = cluster_of(1, short_job_core_seconds=100)
    job = cluster.submit(estimate=1, queue=named)
    cluster.advance(40)
    assert cluster.jobs[job].queue == "short"
    cluster.advance(61)
    assert (cluster.jobs[job].queue, cluster.running(job)) == ("long", 1)


def test_a_false_estimate_is_found_out_by_the_first_tasks():
    cluster = cluster_of(3)
    job = cluster.submit(estimate=1, tasks=1000, takes=10)
    cluster.advance(15)
    assert cluster.jobs[job].queue == "long"


@pytest.mark.parametrize(
    "limit",
    [
        {"stopped": True},
        {"max_jobs": 1},
        {"max_task_millicores": 999},
        {"max_task_memory_bytes": 1},
    ],
)
def test_a_job_moves_to_long_only_once_its_limits_allow(limit):
    def reload(**limit):
        queues = (Queue(name="short"), Queue(name="long", **limit))
        cluster.reload(queues=queues, short_job_core_seconds=100)

    cluster = cluster_of(2)
    cluster.submit(queue="long")
    reload(**limit)
    job = cluster.submit(estimate=1)
    cluster.advance(500)
    assert cluster.jobs[job].queue == "short"
    reload()
    cluster.advance(5)
    assert cluster.jobs[job].queue == "long"


def test_a_job_never_moves_to_a_queue_that_its_user_may_not_use():
    queues = (Queue(name="short"), Queue(name="long", submitters=AccessList()))
    cluster = cluster_of(1, queues=queues, short_job_core_seconds=100)
    job = cluster.submit(estimate=1)
    cluster.advance(500)
    assert cluster.jobs[job].queue == "short"


@pytest.mark.parametrize(
    ("user", "named", "queue"),
    [
        (Submitter("ana"), None, "home.ana"),
        (Submitter("j.doe"), None, "home.j_dot_doe"),
        (Submitter("nobody"), None, "adhoc"),
        (Submitter("ana"), "students", "students"),
        (Submitter("bob"), "ana", "home.ana"),
        (Submitter("ana", ("staff", "students")), "adhoc", "students"),
    ],
)
def test_an_override_goes_first_then_the_name_then_mappings_then_the_default(user, named, queue):
    mappings = (
        QueueMapping(group="students", queue="students", override=True),
        QueueMapping(queue="home.{user}"),
    )
    cluster = VirtualCluster(queues=TREE, mappings=mappings, default_queue="adhoc")
    assert queue_of(cluster, user=user, queue=named) == queue


@pytest.mark.parametrize(
    ("named", "message"),
    [(None, "no default queue"), ("studnets", "did you mean 'students'"), ("home", "takes jobs")],
)
def test_a_job_with_no_queue_to_go_to_is_refused(named, message):
    with pytest.raises(InvalidInput, match=message):
        VirtualCluster(queues=TREE).submit(queue=named)


def test_only_listed_users_groups_and_admins_may_submit():
    submitters = AccessList(users=frozenset({"ann"}), groups=frozenset({"ops"}))
    queue = Queue(name="q", submitters=submitters, admins=AccessList(users=frozenset({"cy"})))
    cluster = VirtualCluster(queues=(queue,))
    for user in (Submitter("ann"), Submitter("bob", ("x", "ops")), Submitter("cy"), ADMIN):
        cluster.submit(user=user)
    with pytest.raises(AccessDenied, match="bob may not submit to queue q"):
        cluster.submit(user=Submitter("bob"))
    assert len(cluster.jobs) == 4


def test_a_priority_above_the_queues_highest_needs_a_grant():
    cluster, ann = VirtualCluster(), Submitter("ann")
    with pytest.raises(AccessDenied, match="is 3, not 4"):
        cluster.submit(user=ann, priority=4)
    job = cluster.submit(user=Submitter("ann", max_priority=5), priority=5)
    cluster.prioritise(job, 4, by=ann)
    with pytest.raises(AccessDenied):
        cluster.prioritise(job, 5, by=ann)
    assert cluster.jobs[job].priority == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stopped": True}, "is stopped"),
        ({"max_task_millicores": 1000}, "at most 1 core, not 2 cores"),
        ({"max_task_memory_bytes": GIB}, "of memory"),
    ],
)
def test_a_queue_refuses_what_its_settings_rule_out(settings, message):
    cluster = VirtualCluster(queues=(Queue(name="q", **settings),))
    with pytest.raises(Refused, match=message):
        cluster.submit(cores=2, memory_bytes=2 * GIB)
    assert not cluster.core.jobs.managers


def test_max_jobs_counts_the_unfinished_jobs_of_all_children():
    children = (Queue(name="p.a"), Queue(name="p.b"))
    cluster = VirtualCluster(queues=(Queue(name="p", max_jobs=1, children=children),))
    first = cluster.submit(queue="a")
    with pytest.raises(Refused, match="queue p is at its max_jobs of 1"):
        cluster.submit(queue="b")
    cluster.cancel(first)
    assert queue_of(cluster, queue="b") == "p.b"
