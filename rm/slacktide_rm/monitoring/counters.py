"""These count what has happened since this server began to lead, by queue and reason."""

from collections import defaultdict

from slacktide.spec import JobState, TaskState
from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Reason
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import NodeRecord

PLACED = frozenset({TaskState.ASSIGNED, TaskState.RUNNING, TaskState.SUSPENDED})


class Counters:
    def __init__(self, nodes: list[NodeRecord]) -> None:
        self.transitions = defaultdict[tuple[str, TaskState, TaskState, Reason | None], int](int)
        self.ended_jobs = defaultdict[tuple[str, JobState], int](int)
        self.ended_work = defaultdict[tuple[str, AttemptOutcome], float](float)
        self.saved_work = defaultdict[str, float](float)
        self.moves = defaultdict[str, int](int)
        self.moved_work = defaultdict[str, float](float)
        self.shrinks = 0
        self.shrunk_millicores = 0
        self.lost_nodes = 0
        self._millicores = {node.name: node.millicores for node in nodes if node.lost_at is None}

    def add(self, changes: Changes, ended_jobs: list[tuple[str, JobState]]) -> None:
        for move in changes.jobs.moves:
            self.transitions[move.job.queue, move.before, move.state, move.cause.reason] += 1
        for ending in ended_jobs:
            self.ended_jobs[ending] += 1
        for key, core_seconds in changes.tally.ended.items():
            self.ended_work[key] += core_seconds
        for queue, core_seconds in changes.tally.saved.items():
            self.saved_work[queue] += core_seconds
        for queue, count in changes.tally.moves.items():
            self.moves[queue] += count
        for queue, core_seconds in changes.tally.moved.items():
            self.moved_work[queue] += core_seconds
        for change in changes.capacity:
            before = self._millicores.pop(change.node, 0)
            if change.millicores is None:
                self.lost_nodes += 1
                continue
            self._millicores[change.node] = change.millicores
            if change.millicores < before:
                self.shrinks += 1
                self.shrunk_millicores += before - change.millicores
