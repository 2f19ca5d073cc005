import pytest

from slacktide_jobmanager import estimates
from tests.virtual import cluster_of


def estimate_of(cluster, job):
    return cluster.manager(job).stages[0].request.estimate


@pytest.fixture
def taught():
    """Ann's job `nightly` has run `sim 1` in 40 s."""
    cluster = cluster_of(4, default_estimate_seconds=60)
    cluster.submit(job="nightly", command=("sim", "1"), takes=40)
    cluster.advance(40)
    return cluster


@pytest.mark.parametrize(
    ("job", "seconds"),
    [
        ({"command": ("sim", "1"), "estimate": 5}, 5),
        ({"command": ("sim", "1")}, 40),
        ({"command": ("sim", "2"), "job": "nightly"}, 40),
        ({"command": ("sim", "1"), "time_limit_seconds": 30}, 30),
        ({"command": ("sim", "1"), "job": "nightly", "user": "bob"}, 60),
        ({"time_limit_seconds": 500}, 500),
        ({}, 40),
    ],
)
def test_an_estimate_is_given_or_learned_or_the_time_limit_or_the_default(taught, job, seconds):
    assert estimate_of(taught, taught.submit(**job)) == seconds


def test_a_stages_own_finished_tasks_count_before_earlier_jobs(taught):
    job = taught.submit(command=("sim", "1"), tasks=9, takes=7)
    taught.advance(7)
    assert estimate_of(taught, job) == 7


def test_each_run_moves_what_was_learned_halfway(taught):
    taught.submit(command=("sim", "1"), takes=20)
    taught.advance(20)
    assert estimate_of(taught, taught.submit(command=("sim", "1"))) == 30


@pytest.mark.parametrize(("takes", "seconds"), [(1, 10), (15, 10), (25, 25)])
def test_only_tasks_that_take_over_twice_as_long_overrule_a_given_estimate(takes, seconds):
    cluster = cluster_of(3)
    job = cluster.submit(estimate=10, tasks=9, takes=takes)
    cluster.advance(takes)
    assert estimate_of(cluster, job) == seconds


def test_failures_and_time_spent_frozen_teach_nothing():
    cluster = cluster_of(1)
    job = cluster.submit(tasks=3, takes=10)
    cluster.advance(1)
    cluster.finish(job, exit_code=1)
    cluster.submit(priority=5, takes=100, command=("other",))
    cluster.advance(110)
    assert estimate_of(cluster, job) == 10


def test_a_task_that_has_outlived_its_estimate_is_expected_to_run_as_long_again():
    cluster = cluster_of(1)
    job = cluster.submit(estimate=10)
    [allocation] = cluster.manager(job).job.allocations.values()
    assert [allocation.time_left(cluster.now + ran) for ran in (4, 25)] == [6, 25]


def test_only_the_latest_commands_are_remembered(taught, monkeypatch):
    monkeypatch.setattr(estimates, "MAX_REMEMBERED", 2)
    for number in "23":
        taught.submit(command=("sim", number), takes=1)
    taught.advance(1)
    assert estimate_of(taught, taught.submit(command=("sim", "1"))) < 40


def test_a_waiting_job_learns_from_the_first_task_of_another_to_finish():
    cluster = cluster_of(1, default_estimate_seconds=60)
    cluster.submit(command=("sim",), tasks=9, takes=5)
    same, unrelated = cluster.submit(command=("sim",)), cluster.submit(command=("plot",), tasks=2)
    assert [estimate_of(cluster, job) for job in (same, unrelated)] == [60, 60]

    cluster.advance(5)

    assert [estimate_of(cluster, job) for job in (same, unrelated)] == [5, 5]
    assert cluster.running(same) == 1


def test_long_tasks_do_not_make_a_users_next_unknown_job_long():
    cluster = cluster_of(1, default_estimate_seconds=60)
    cluster.submit(command=("sim",), takes=7200)
    cluster.advance(7200)
    job = cluster.submit(command=("hostname",))
    assert (estimate_of(cluster, job), cluster.jobs[job].queue) == (60, "short")


@pytest.mark.parametrize("takes", [0.001, 0.007])
def test_instant_jobs_are_remembered_alike_and_so_keep_their_order(takes):
    cluster = cluster_of(1)
    cluster.submit(takes=takes)
    cluster.advance(1)
    assert estimate_of(cluster, cluster.submit()) == 0.01
