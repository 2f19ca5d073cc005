"""Finding the few tasks of a large job that have not succeeded."""

import contextlib

import pytest

from slacktide._formats.indices import Indices
from slacktide.spec import TaskState
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.journal import Journal, Reader
from tests.virtual import ONE_QUEUE, cluster_of


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (UNSUCCESSFUL, ["failed"]),
        ([TaskState.CANCELLED], []),
        ([TaskState.RUNNING], ["running"]),
        ([TaskState.RUNNING, TaskState.FAILED], ["failed", "running"]),
        ([TaskState.SUCCEEDED], ["succeeded"]),
        ([], ["succeeded", "failed", "running"]),
    ],
)
def test_each_choice_of_states_finds_its_tasks_in_order(location, states, expected):
    with contextlib.closing(Journal(location)) as journal:
        cluster = cluster_of(journal=journal, queues=ONE_QUEUE)
        cluster.add_node("n1", 3)
        job = cluster.submit(tasks=3)
        cluster.finish(job, index=1)
        cluster.finish(job, index=2, exit_code=1)
    with Reader(location) as reader, reader.one_moment():
        [stage] = reader.stages(job)
        found = reader.placed_tasks(stage, Indices([range(1, 4)]), states, 9)
        assert [task.state for task in found] == expected
