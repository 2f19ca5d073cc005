"""Tasks are named after their rows and inputs, whether or not they were ever placed."""

import contextlib

from slacktide.spec import JobSpec, Sheet
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm.journal import Journal, Reader
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of, stage


def names(reader, job):
    return [[t.item for t in reader.tasks(each, ALL_TASKS, (), 9)] for each in reader.stages(job)]


def test_waiting_blocked_and_cancelled_tasks_have_their_names(tmp_path):
    sheet = Sheet(columns=("KIND", "SAMPLE"), rows=(("x", "a"), ("x", "b"), ("y", "c")))
    path = tmp_path / "journal"
    with contextlib.closing(Journal(path)) as journal, Reader(path) as reader:
        cluster = cluster_of(1, journal=journal)
        rows = cluster.submit(
            stage("one", each_row=sheet),
            stage("two", after_each=("one",)),
            stage("sum", after=("two",)),
        )
        cluster.finish(rows, exit_code=1)
        files = cluster.submit(each_input=("/d/p.txt", "https://h/q.txt?secret"))
        assert names(reader, rows) == [["a", "b", "c"], ["a", "b", "c"], [""]]
        assert names(reader, files) == [["p.txt", "q.txt"]]
        managed = cluster.core.jobs.submit(JobSpec(stages=()), Submitter("ann"), 0, managed=True)
        for asks in (1, 2):
            cluster.core.managed.ask(managed, stage(f"s{asks}", command=(), cores=9), cluster.now)
            cluster.settle()
            assert names(reader, managed.record.id) == [[""]] * asks
