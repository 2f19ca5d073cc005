"""Changes to live jobs, and times to begin."""

import pytest

from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide.spec import JobSpec
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm import config
from slacktide_rm.core.explain import nodes
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.jobs.updates import JobUpdate, update
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of, stage

ANN = Submitter("ann", max_priority=0)
QUEUES = """
[scheduling]
default_queue = "any"
[queue.any]
max_job_time = "1h"
[queue.small]
max_task_cores = 1
[queue.private]
submitters = ["bo"]
[queue.humble]
max_priority = 2
[queue.closed]
stopped = true
"""


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "config.toml").write_text(QUEUES)
    journal = Journal(tmp_path / "journal")
    yield cluster_of(2, journal=journal, policy=config.load(tmp_path / "config.toml").policy)
    journal.close()


def submit(cluster, *stages, **fields):
    spec = JobSpec(stages=stages or [stage()], **fields)
    job = cluster.core.jobs.submit(spec, ANN, cluster.now).record.id
    cluster.settle()
    return job


def change(cluster, job, **fields):
    limits = {name: fields.pop(name) for name in NewLimits.__slots__ if name in fields}
    wanted = JobUpdate(**fields, limits=NewLimits(**limits))
    warnings = update(cluster.core, cluster.manager(job), wanted, ANN, cluster.now)
    cluster.settle()
    return warnings


def test_a_job_begins_at_its_time_across_a_restart_and_its_queues_clock_starts_then(cluster):
    job = submit(cluster, begin_at=cluster.now + 7200)
    cluster.restart()
    cluster.connect("n1")
    cluster.advance(7199)
    assert cluster.state(job) == "pending"
    cluster.advance(2)
    assert cluster.running(job) == 1
    cluster.restart()
    cluster.connect("n1")
    cluster.advance(3590)
    assert cluster.running(job) == 1
    cluster.advance(20)
    assert cluster.state(job) == "cancelled"


def test_a_waiting_job_that_is_made_to_fit_starts_and_stays_changed(cluster):
    job = submit(cluster, stage(cores=8))
    change(cluster, job, millicores=1000, queue="small", name="better")
    cluster.restart()
    cluster.connect("n1")
    manager = cluster.manager(job)
    assert (manager.record.name, manager.job.queue.name) == ("better", "small")
    assert cluster.running(job) == 1


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"queue": "small"}, Refused, "at most 1 core"),
        ({"queue": "private"}, AccessDenied, "may not submit"),
        ({"queue": "humble"}, AccessDenied, "highest priority"),
        ({"queue": "closed"}, Refused, "stopped"),
        ({"queue": "nowhere"}, InvalidInput, "no queue"),
        ({"millicores": 0}, InvalidInput, "cores must be"),
        ({"time_limit_seconds": float("nan")}, InvalidInput, "time limit"),
        ({"begin_at": float("inf")}, InvalidInput, "time to begin"),
    ],
)
def test_an_update_that_breaks_a_rule_changes_nothing(cluster, fields, error, words):
    job = submit(cluster, stage(cores=8), name="old")
    with pytest.raises(error, match=words):
        change(cluster, job, name="new", memory_bytes=2**20, **fields)
    manager = cluster.manager(job)
    assert (manager.record.name, manager.record.queue) == ("old", "any")
    assert manager.stages[0].spec.memory_bytes is None


@pytest.mark.parametrize("fields", [{"queue": "small"}, {"millicores": 500}, {"begin_at": 2000}])
def test_a_running_job_keeps_its_queue_and_size(cluster, fields):
    with pytest.raises(Refused):
        change(cluster, submit(cluster), **fields)


def test_a_renamed_singleton_changes_its_line(cluster):
    first, second = (submit(cluster, name="nightly", singleton=True) for _ in range(2))
    with pytest.raises(Refused, match="singleton"):
        change(cluster, first, name="other")
    change(cluster, second, name="other")
    assert cluster.running(second) == 1


def test_a_node_that_was_away_hears_of_a_new_time_limit_even_from_a_restarted_server(cluster):
    job = submit(cluster, stage(time_limit_seconds=60))
    cluster.disconnect("n1")
    [warning] = change(cluster, job, time_limit_seconds=600)
    assert "n1 is silent" in warning
    cluster.restart()
    cluster.core.members.join(cluster.agents["n1"].say_hello(), cluster.now)
    orders = cluster.core.step(cluster.now).orders["n1"]
    assert orders.time_limits == {cluster.task(job).attempt.id: 600}


def test_an_idle_node_says_that_a_job_is_to_begin_later_and_not_that_it_is_held(cluster):
    job = submit(cluster, begin_at=cluster.now + 7200)
    said = nodes.reasons(cluster.core, cluster.core.members.find("n1"), cluster.now, Asker(ANN))
    assert f"job {job}: it is not to begin for another 2h" in said
