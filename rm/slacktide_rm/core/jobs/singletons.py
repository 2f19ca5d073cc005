"""This module lines up each user's live jobs of one name, so that a singleton waits its turn."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from slacktide.spec import JobSpec
from slacktide_jobmanager.records import JobRecord


class Singletons:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], list[tuple[int, int]]] = {}
        self._moved: dict[tuple[str, str], None] = {}

    def give_turn(self, job: JobRecord, spec: JobSpec) -> None:
        """At the end of its line. Call `add` next."""
        line = self._lines.get((job.user, job.name))
        job.turn = line[-1][0] + 1 if line else 0
        job.awaits_turn = spec.singleton and job.turn > 0

    def first(self, job: JobRecord) -> int:
        return self._lines[job.user, job.name][0][1]

    def ahead_of(self, job: JobRecord) -> int:
        return bisect_left(self._lines[job.user, job.name], (job.turn, job.id))

    def just_before(self, job: JobRecord) -> list[int]:
        """The job that is next ahead of it, if any is."""
        place = self.ahead_of(job)
        return [self._lines[job.user, job.name][place - 1][1]] if place else []

    def add(self, job: JobRecord) -> None:
        insort(self._lines.setdefault((job.user, job.name), []), (job.turn, job.id))
        if job.awaits_turn:
            self._moved[job.user, job.name] = None

    def remove(self, job: JobRecord) -> None:
        line = self._lines[job.user, job.name]
        del line[self.ahead_of(job)]
        if line:
            self._moved[job.user, job.name] = None
        else:
            del self._lines[job.user, job.name]

    def take_firsts(self) -> Iterator[int]:
        """The jobs that may have come to the front since this was last asked."""
        while self._moved:
            if line := self._lines.get(self._moved.popitem()[0]):
                yield line[0][1]
