"""How soon a server with a large journal answers again."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator

from msgspec import structs

from benchmarks.speed.rig import TRUE, resident_mib, scratch_cluster
from benchmarks.speed.table import AtMost, Row
from slacktide import JobSpec, StageSpec, TaskState
from slacktide._protocol.messages import AttemptReport, Capacity, Ending, EndKind, Hello, Report
from slacktide.api.v1 import jobs_pb2, jobs_pb2_grpc
from slacktide_jobmanager.records import JobChanges
from slacktide_rm import config
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import AddressedOrders
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter
from tests.harness import LiveCluster

_CORES_PER_NODE = 100
_TASKS_PER_JOB = 100
_JOBS_PER_COMMIT = 100


def rows(rounds: int, live: int, finished: int) -> Iterator[Row]:
    with scratch_cluster() as cluster:
        cluster.start()
        _kill(cluster.server)
        with contextlib.closing(Journal(cluster.home / "state/journal.sqlite3")) as journal:
            _History(journal, live // _CORES_PER_NODE).write(live, finished)
        took, memory = [], []
        for _ in range(rounds):
            _kill(cluster.server)
            took.append(_seconds_to_answer(cluster))
            memory.append(resident_mib(cluster.server.pid))
        counts = [job.counts for job in cluster.client.jobs()]
    found = [sum(c.get(s, 0) for c in counts) for s in (TaskState.RUNNING, TaskState.SUCCEEDED)]
    if found != [live, finished]:
        raise RuntimeError(f"the server has {found[0]:,} running tasks and {found[1]:,} finished")
    work = f"**Restart with {live:,} running tasks and {finished:,} finished**"
    yield Row(work, took, "s", AtMost(5))
    yield Row("memory of the RM", memory, "MiB")


def _kill(server: subprocess.Popen[bytes]) -> None:
    server.kill()
    server.wait()


def _seconds_to_answer(cluster: LiveCluster) -> float:
    began = time.perf_counter()
    cluster.start_server()
    with cluster.channel() as channel:
        jobs_pb2_grpc.JobsStub(channel).GetJob(jobs_pb2.GetJobRequest(job=1))
    return time.perf_counter() - began


class _History:
    """Runs jobs through the real core, on nodes that are not there, and writes the journal."""

    def __init__(self, journal: Journal, nodes: int) -> None:
        self._journal = journal
        self._written = JobChanges()
        self._now = time.time()
        self._core = Cluster(config.load(None).policy, self._now, convoys=False)
        capacity = Capacity(1000 * _CORES_PER_NODE, 2**40)
        self._connections = {
            name: self._core.members.join(
                Hello(name=name, node_id=name, capacity=capacity), self._now
            )
            for name in map("node-{}".format, range(nodes))
        }
        self._step()

    def write(self, live: int, finished: int) -> None:
        """All finished jobs are copies of the first, since to run them would take minutes."""
        first = self._run(_TASKS_PER_JOB, Ending(EndKind.EXITED, 0))
        jobs = finished // _TASKS_PER_JOB
        self._core.jobs.next_id = jobs + 1
        for start in range(2, jobs + 1, _JOBS_PER_COMMIT):
            changes = self._core.step(self._now).changes
            for job in range(start, min(start + _JOBS_PER_COMMIT, jobs + 1)):
                _copy(first, job, changes.jobs)
            self._journal.commit(self._journal.encode(changes, self._now))
        self._run(live, None)

    def _run(self, tasks: int, ending: Ending | None) -> JobChanges:
        """Returns the latest of all that was written."""
        self._written = JobChanges()
        stage = StageSpec(command=[TRUE], array=f"1-{_TASKS_PER_JOB}")
        spec = JobSpec(stages=[stage], env=dict(os.environ))
        for _ in range(tasks // _TASKS_PER_JOB):
            self._core.jobs.submit(spec, Submitter("ann"), self._now)
        while tasks:
            for name, orders in self._step().items():
                attempts = [
                    AttemptReport(each.attempt, True, ending=ending) for each in orders.launches
                ]
                report = Report(attempts=attempts)
                self._core.members.report(name, self._connections[name], report, self._now)
                tasks -= len(attempts)
        self._step()
        return self._written

    def _step(self) -> dict[str, AddressedOrders]:
        self._now += 0.001
        instructions = self._core.step(self._now)
        self._journal.commit(self._journal.encode(instructions.changes, self._now))
        for table in ("jobs", "job_specs", "stages", "stage_specs", "tasks"):
            getattr(self._written, table).update(getattr(instructions.changes.jobs, table))
        return instructions.orders


def _copy(first: JobChanges, job: int, into: JobChanges) -> None:
    into.jobs[job] = structs.replace(first.jobs[1], id=job)
    into.job_specs[job] = first.job_specs[1]
    into.stages[job, 0] = structs.replace(first.stages[1, 0], job=job)
    into.stage_specs[job, 0] = first.stage_specs[1, 0]
    for task in first.tasks.values():
        into.tasks[job, 0, task.index] = structs.replace(task, job=job)
