"""Limits on a user: what their jobs take of the memory of the server, and their priority."""

import contextlib

import pytest

from slacktide.errors import Refused
from slacktide.spec import JobSpec
from slacktide_rm.core.jobs import quota
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import QueueSettings
from tests.virtual import cluster_of, stage


def test_a_user_at_the_limit_of_jobs_is_refused_until_one_ends_and_others_are_not(monkeypatch):
    monkeypatch.setattr(quota, "MAX_USER_JOBS", 3)
    cluster = cluster_of()
    first, *_ = [cluster.submit() for _ in range(3)]
    with pytest.raises(Refused, match="limit of 3 unended jobs"):
        cluster.submit()
    cluster.submit(user="bob")
    cluster.cancel(first)
    cluster.submit()
    with pytest.raises(Refused, match="limit of 3 unended jobs"):
        cluster.core.jobs.check_may_return(cluster.jobs[first], Submitter("ann"))


def test_large_jobs_and_the_asks_of_a_managed_one_count_by_their_size(monkeypatch):
    monkeypatch.setattr(quota, "MAX_USER_BYTES", 2**20)
    cluster, env = cluster_of(), {"DATA": "x" * 400_000}
    cluster.submit(env=env)
    managed = cluster.core.jobs.submit(JobSpec(stages=()), Submitter("ann"), 0, managed=True)
    cluster.core.managed.ask(managed, stage("one", command=(), env=env), cluster.now)
    with pytest.raises(Refused, match="limit of 1 MiB"):
        cluster.core.managed.ask(managed, stage("two", command=(), env=env), cluster.now)
    with pytest.raises(Refused, match="limit of 1 MiB"):
        cluster.submit(env=env)
    cluster.cancel(managed.record.id)
    cluster.submit(env=env)


def test_the_commands_that_a_program_launches_count_until_their_tasks_end(monkeypatch, tmp_path):
    monkeypatch.setattr(quota, "MAX_USER_BYTES", 2**20)
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        cluster, command = cluster_of(3, journal=journal), ["echo", "x" * 400_000]
        manager = cluster.core.jobs.submit(JobSpec(stages=()), Submitter("ann"), 0, managed=True)
        cluster.core.managed.ask(manager, stage(command=(), tasks=3), cluster.now)
        cluster.settle()
        job, (*first, last) = manager.record.id, [task.attempt.id for task in cluster.grants]
        for grant in first:
            cluster.core.managed.launch(manager, grant, command)
        cluster.settle()
        for _ in range(2):
            with pytest.raises(Refused, match="limit of 1 MiB"):
                cluster.core.managed.launch(cluster.manager(job), last, command)
            cluster.restart()
            cluster.connect("n1")
        cluster.finish(job)
        cluster.core.managed.launch(cluster.manager(job), last, command)
        cluster.settle()
        assert cluster.running(job) == 2


def test_100_000_jobs_with_an_ordinary_environment_are_within_the_limits():
    spec = JobSpec(stages=(), env={f"VARIABLE_{n}": "x" * 60 for n in range(70)})
    assert 100_000 * quota.job_bytes(spec, [stage()]) < quota.MAX_USER_BYTES
    assert quota.MAX_USER_JOBS >= 100_000


@pytest.mark.parametrize(("granted", "kept"), [(0, 3), (5, 5)])
def test_a_job_that_moves_to_long_keeps_only_the_priority_allowed_there(granted, kept):
    queues = (QueueSettings(name="short", max_priority=5), QueueSettings(name="long"))
    cluster = cluster_of(1, queues=queues, short_job_core_seconds=100)
    job = cluster.submit(user=Submitter("ann", max_priority=granted), priority=5, estimate=10)
    cluster.advance(300)
    assert (cluster.jobs[job].queue, cluster.jobs[job].priority) == ("long", kept)
