"""This module follows which jobs wait for which others to end."""

from collections.abc import Iterable, Mapping

from slacktide.spec import JobSpec, JobState
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import JobRecord

# How jobs that are no longer in memory ended. The shell reads them from the journal.
EndedStates = Mapping[int, JobState]


class JobDependencies:
    def __init__(self, managers: Mapping[int, JobManager]) -> None:
        self._managers = managers
        self._dependants: dict[int, dict[int, None]] = {}

    def note(self, manager: JobManager, states: EndedStates) -> int | None:
        """Take in what is known of the jobs that this one comes after. Returns one that failed."""
        record = manager.record
        if states:
            over = {job for job, state in states.items() if state.ended}
            over -= {job for job in manager.spec.after if states.get(job) != JobState.SUCCEEDED}
            record.blocked_on = [job for job in record.blocked_on if job not in over]
            manager.save()
        if failed := first_failed(manager.spec, states):
            return failed
        for job in record.blocked_on:
            self._dependants.setdefault(job, {})[record.id] = None
            if job in self._managers:
                self._managers[job].job.awaited = True
        return None

    def forget(self, record: JobRecord) -> None:
        """It waits no longer."""
        for awaited in record.blocked_on:
            self._dependants.get(awaited, {}).pop(record.id, None)

    def take_dependants(self, job: int) -> Iterable[JobManager]:
        """Those that waited for a job that has now ended."""
        managers = filter(None, map(self._managers.get, self._dependants.pop(job, ())))
        return (manager for manager in managers if not manager.record.state.ended)


def first_failed(spec: JobSpec, states: EndedStates) -> int | None:
    failed = (JobState.FAILED, JobState.CANCELLED)
    return next((job for job in spec.after if states.get(job) in failed), None)
