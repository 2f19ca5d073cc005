"""What a queue adds to the ways in which a job's tasks are saved, and the rules of those."""

import pytest

from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, JobSpec
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import QueueSettings
from tests.virtual import cluster_of, stage

PROCESS, SELF = Checkpoint.PROCESS, Checkpoint.SELF


def cluster_with(**settings):
    return cluster_of(queues=(QueueSettings(name="all", **settings),))


def resolved(cluster, **fields):
    return cluster.manager(cluster.submit(**fields)).stages[0].spec


@pytest.mark.parametrize(
    ("default", "fields", "checkpoint"),
    [
        ("none", {}, None),
        ("process", {}, PROCESS),
        ("process", {"at_most_once": True}, PROCESS),
        ("process", {"checkpoint": SELF}, SELF),
        ("process", {"checkpoint": Checkpoint.NONE}, None),
        ("process", {"image": "python:3.12"}, None),
        ("self", {"image": "python:3.12", "checkpoint_every_seconds": 60}, SELF),
        ("self", {"at_most_once": True}, None),
    ],
)
def test_a_queues_checkpoint_serves_the_tasks_that_can_use_it(default, fields, checkpoint):
    assert resolved(cluster_with(checkpoint=default), **fields).checkpoint is checkpoint


def test_a_queue_bounds_the_grace_of_a_programs_tasks_but_gives_them_no_checkpoint():
    cluster = cluster_with(checkpoint="process", max_grace_seconds=30)
    manager = cluster.core.jobs.submit(JobSpec(stages=()), Submitter("ann"), 0, managed=True)
    for _ in range(2):
        cluster.core.managed.ask(manager, stage(command=(), grace_seconds=60), 0)
    assert [(s.spec.checkpoint, s.spec.grace_seconds) for s in manager.stages] == [(None, 30)]


@pytest.mark.parametrize(("asked", "given"), [(None, None), (0, 0), (120, 120), (3600, 600)])
def test_a_grace_is_at_most_ten_minutes_by_default(asked, given):
    assert resolved(cluster_with(), grace_seconds=asked).grace_seconds == given


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"checkpoint_every_seconds": 60}, "give it with --checkpoint self"),
        ({"checkpoint": PROCESS, "checkpoint_every_seconds": 60}, "with --checkpoint self"),
        ({"checkpoint": SELF, "checkpoint_every_seconds": 0}, "from 1 second"),
        ({"checkpoint": SELF, "at_most_once": True}, "at most once"),
        ({"checkpoint": PROCESS, "image": "python:3.12"}, "container"),
        ({"grace_seconds": -1}, "the grace"),
        ({"grace_seconds": float("nan")}, "the grace"),
        ({"signal": "USR3"}, "not a signal"),
        ({"signal": "10"}, "short name"),
        ({"signal": "KILL"}, "cannot catch KILL"),
    ],
)
def test_ways_of_saving_that_cannot_work_are_refused(fields, said):
    with pytest.raises(InvalidInput, match=said):
        cluster_with().submit(**fields)
