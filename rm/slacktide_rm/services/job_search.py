"""This module lists jobs. It finds them by name, queue, node or part of a word, and counts them.

The journal keeps names and queues inside its records, where SQL cannot search. So the first search
reads a few fields of each job into memory, and each commit then keeps those up to date.
"""

import asyncio
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import partial

import msgspec

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.journal import Reader
from slacktide_rm.journal.reader import decode_job
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup, replies

_MAX_CHARACTERS = 200
_PIECE = 2_000
# The memory is given back when nobody has searched for this long.
_KEPT_SECONDS = 3600.0


class _Listed(msgspec.Struct, gc=False):
    """These are the fields of a `JobRecord` that a search looks at."""

    id: int
    user: str
    name: str
    queue: str
    state: JobState = JobState.PENDING
    ended_at: float | None = None

    def __post_init__(self) -> None:
        self.user, self.queue = sys.intern(self.user), sys.intern(self.queue)


_decode = msgspec.msgpack.Decoder(_Listed).decode


class JobSearch:
    """This is the index of the journal's jobs. It listens to the runtime's steps."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._jobs: dict[int, _Listed] | None = None
        self._searched_at = 0.0
        self._turn = asyncio.Lock()
        self._loading: asyncio.Task[dict[int, _Listed]] | None = None

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        if self._jobs is not None and self._runtime.now() > self._searched_at + _KEPT_SECONDS:
            self.reset()
        if self._jobs is None:
            return lambda: None
        changed = {
            job.id: _Listed(job.id, job.user, job.name, job.queue, job.state, job.ended_at)
            for job in instructions.changes.jobs.jobs.values()
        }
        return partial(self._jobs.update, changed)

    def reset(self) -> None:
        self._jobs = self._loading = None

    async def page(
        self, request: pb.ListJobsRequest, states: Collection[JobState]
    ) -> pb.ListJobsResponse:
        if len(request.search) > _MAX_CHARACTERS:
            raise InvalidInput(f"a search may have at most {_MAX_CHARACTERS} characters")
        [before] = lookup.page_numbers(request.page_token, 1)
        if not any((request.search, request.name, request.queue, request.node, request.count)):
            return await self._runtime.read(lambda reader: _plain(reader, request, states, before))
        async with self._turn:
            jobs = await self._index()
            if request.node:
                there = {live.task.job for live in self._runtime.cluster.attempts.on(request.node)}
                among = [jobs[job] for job in there if job in jobs]
            else:
                among = list(jobs.values())
            return await self._runtime.read(
                lambda reader: _page(reader, _matching(among, request, states), before, request)
            )

    async def _index(self) -> dict[int, _Listed]:
        runtime = self._runtime
        self._searched_at = runtime.now()
        if self._loading is None:
            self._jobs = {}
            self._loading = asyncio.create_task(self._load(self._jobs))
        # A person who types gives up one search after another, and the work must not start over.
        jobs = await asyncio.shield(self._loading)
        # Pruning and `delete` pass the core by.
        for job in await runtime.read(partial(_deleted, known=list(jobs))):
            del jobs[job]
        return jobs

    async def _load(self, jobs: dict[int, _Listed]) -> dict[int, _Listed]:
        try:
            if self not in self._runtime.listeners:
                self._runtime.listeners.append(self)
            # A commit that is under way was prepared before anybody listened.
            await self._runtime.durable()
            last = 0
            while piece := await self._runtime.read(partial(_listed_after, job=last)):
                for job in piece:
                    # What a commit has told meanwhile is at least as new.
                    jobs.setdefault(job.id, job)
                last = piece[-1].id
        except Exception:
            self.reset()
            raise
        return jobs


def _plain(
    reader: Reader, request: pb.ListJobsRequest, states: Collection[JobState], before: int
) -> pb.ListJobsResponse:
    """A page that needs no index."""
    size = lookup.page_size(request.page_size)
    found = reader.jobs(request.user, states, before, size + 1, request.ended_after)
    return pb.ListJobsResponse(
        jobs=map(replies.job_to, found[:size]),
        next_page_token=str(found[size - 1].id) if len(found) > size else "",
    )


def _listed_after(reader: Reader, job: int) -> list[_Listed]:
    query = "SELECT record FROM jobs WHERE id > ? ORDER BY id LIMIT ?"
    return [_decode(row) for (row,) in reader.database.execute(query, (job, _PIECE))]


def _records(reader: Reader, jobs: list[int]) -> list[JobRecord]:
    """Newest first."""
    if not jobs:
        return []
    query = f"SELECT record FROM jobs WHERE id IN ({', '.join('?' * len(jobs))}) ORDER BY id DESC"
    return [decode_job(row) for (row,) in reader.database.execute(query, jobs)]


def _deleted(reader: Reader, known: list[int]) -> set[int]:
    query = reader.database.execute
    [(count,)] = query(
        "SELECT (SELECT count(*) FROM jobs) - (SELECT count(*) FROM jobs WHERE id > ?)",
        (max(known, default=0),),
    )
    if count == len(known):
        return set()
    return set(known).difference(job for (job,) in query("SELECT id FROM jobs").fetchall())


def _matching(
    jobs: Iterable[_Listed], request: pb.ListJobsRequest, states: Collection[JobState]
) -> list[int]:
    """Their ids, oldest first."""
    if states:
        jobs = [job for job in jobs if job.state in states]
    if user := request.user:
        jobs = [job for job in jobs if job.user == user]
    if name := request.name:
        jobs = [job for job in jobs if job.name == name]
    if queue := request.queue:
        below = f"{queue}."
        jobs = [job for job in jobs if job.queue == queue or job.queue.startswith(below)]
    if since := request.ended_after:
        jobs = [job for job in jobs if job.ended_at is None or job.ended_at >= since]
    for word in set(request.search.casefold().split()):
        if word.startswith("#") and word[1:].isdecimal():
            number = int(word[1:])
            jobs = [job for job in jobs if job.id == number]
        else:
            jobs = [job for job in jobs if word in f"{job.id} {job.user} {job.name}".casefold()]
    return sorted([job.id for job in jobs])


def _page(
    reader: Reader, found: list[int], before: int, request: pb.ListJobsRequest
) -> pb.ListJobsResponse:
    size = lookup.page_size(request.page_size)
    end = bisect_left(found, before) if before else len(found)
    start = max(end - size, 0)
    records = _records(reader, found[start:end])
    page = pb.ListJobsResponse(
        jobs=map(replies.job_to, records), next_page_token=str(found[start]) if start else ""
    )
    if request.count:
        page.total, page.newer = len(found), len(found) - end
        page.previous_page_token = str(found[end + size]) if page.newer > size else ""
    return page
