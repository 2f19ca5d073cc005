"""This module lists jobs. It finds them by name, queue, node or part of a word, and counts them.

The journal keeps names and queues inside its records, where SQL cannot search. So the first search
reads a few fields of each job into memory, and each commit then keeps those up to date.
"""

import asyncio
import sys
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable
from functools import partial

import msgspec

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.access.tokens import Identity
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.journal import Reader
from slacktide_rm.journal.reader import decode_job
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import batches, job_pages, lookup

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


class _Index:
    """An index holds a few fields of each job, in the order of their ids."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Listed] = {}
        self.ids: list[int] = []

    def update(self, jobs: Iterable[_Listed]) -> None:
        for job in jobs:
            if job.id not in self.by_id:
                insort(self.ids, job.id)
            self.by_id[job.id] = job

    def remove(self, ids: Collection[int]) -> None:
        if ids:
            self.ids = [job for job in self.ids if job not in ids]
            for job in ids:
                del self.by_id[job]


class JobSearch:
    """This answers listings of jobs. It listens to the runtime's steps, to keep its index."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._jobs: _Index | None = None
        self._searched_at = 0.0
        self._turn = asyncio.Lock()
        self._loading: asyncio.Task[_Index] | None = None

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        if self._jobs is not None and self._runtime.now() > self._searched_at + _KEPT_SECONDS:
            self.reset()
        if self._jobs is None:
            return lambda: None
        changed = [
            _Listed(job.id, job.user, job.name, job.queue, job.state, job.ended_at)
            for job in instructions.changes.jobs.jobs.values()
        ]
        return partial(self._jobs.update, changed)

    def reset(self) -> None:
        self._jobs = self._loading = None

    async def page(
        self,
        request: pb.ListJobsRequest,
        states: Collection[JobState],
        caller: Identity | None = None,
    ) -> pb.ListJobsResponse:
        """With no caller, it has nothing that only a job's owner may see."""
        if len(request.search) > _MAX_CHARACTERS:
            raise InvalidInput(f"a search may have at most {_MAX_CHARACTERS} characters")
        if ids := set(request.jobs):
            batches.check_count(len(request.jobs))
        runtime, size = self._runtime, lookup.page_size(request.page_size)
        [before] = lookup.page_numbers(request.page_token, 1)

        def page_of(reader: Reader, records: list[JobRecord], last: int) -> pb.ListJobsResponse:
            page = job_pages.page_of(reader, records, request, caller, runtime.now())
            if last and not page.next_page_token:
                page.next_page_token = str(last)
            return page

        def plain(reader: Reader) -> pb.ListJobsResponse:
            found = reader.jobs(request.user, states, before, size + 1, request.ended_after, ids)
            return page_of(reader, found[:size], found[size - 1].id if len(found) > size else 0)

        def searched(reader: Reader, index: _Index, among: list[int]) -> pb.ListJobsResponse:
            matching = partial(_matching, index, request=request, states=states)
            found = matching(among) if request.count else _newest(matching, among, before, size + 1)
            end = bisect_left(found, before) if before else len(found)
            start = max(end - size, 0)
            page = page_of(reader, _records(reader, found[start:end]), start and found[start])
            if request.count:
                page.total, page.newer = len(found), len(found) - end
                page.previous_page_token = str(found[end + size]) if page.newer > size else ""
            return page

        if not any((*_searched(request), request.node, request.count)):
            return await runtime.read(plain)
        async with self._turn:
            # A page may be short, so only the first and a count need to know of deletions.
            index = await self._index(exact=request.count or not before)
            if request.node:
                there = {live.task.job for live in runtime.cluster.attempts.on(request.node)}
                among = sorted(job for job in there if job in index.by_id)
            else:
                among = index.ids.copy()
            if ids:
                among = sorted(ids.intersection(among))
            return await runtime.read(partial(searched, index=index, among=among))

    async def _index(self, *, exact: bool) -> _Index:
        runtime = self._runtime
        self._searched_at = runtime.now()
        if self._loading is None:
            self._jobs = _Index()
            self._loading = asyncio.create_task(self._load(self._jobs))
        # A person who types gives up one search after another, and the work must not start over.
        index = await asyncio.shield(self._loading)
        if exact:
            # Pruning and `delete` pass the core by.
            index.remove(await runtime.read(partial(_deleted, known=index.ids.copy())))
        return index

    async def _load(self, index: _Index) -> _Index:
        try:
            if self not in self._runtime.listeners:
                self._runtime.listeners.append(self)
            # A commit that is under way was prepared before anybody listened.
            await self._runtime.durable()
            last = 0
            while piece := await self._runtime.read(partial(_listed_after, job=last)):
                # What a commit has told meanwhile is at least as new.
                index.update([job for job in piece if job.id not in index.by_id])
                last = piece[-1].id
        except Exception:
            self.reset()
            raise
        return index


def _listed_after(reader: Reader, job: int) -> list[_Listed]:
    query = "SELECT record FROM jobs WHERE id > ? ORDER BY id LIMIT ?"
    return [_decode(row) for (row,) in reader.database.execute(query, (job, _PIECE))]


def _records(reader: Reader, jobs: list[int]) -> list[JobRecord]:
    """Newest first."""
    rows = reader.of_jobs("SELECT id, record FROM jobs WHERE id", jobs)
    return [decode_job(row) for _, row in sorted(rows, reverse=True)]


def _deleted(reader: Reader, known: list[int]) -> set[int]:
    query = reader.database.execute
    [(count,)] = query(
        "SELECT (SELECT count(*) FROM jobs) - (SELECT count(*) FROM jobs WHERE id > ?)",
        (known[-1] if known else 0,),
    )
    if count == len(known):
        return set()
    return set(known).difference(job for (job,) in query("SELECT id FROM jobs").fetchall())


def _searched(request: pb.ListJobsRequest) -> tuple[str, ...]:
    """What it asks for that SQL cannot look at."""
    return request.search, request.name, request.queue


def _newest(
    matching: Callable[[list[int]], list[int]], among: list[int], before: int, count: int
) -> list[int]:
    """The last `count` or more that match before that id, oldest first."""
    found: list[int] = []
    end = bisect_left(among, before) if before else len(among)
    while end > 0 and len(found) < count:
        found[:0] = matching(among[max(end - _PIECE, 0) : end])
        end -= _PIECE
    return found


def _matching(
    index: _Index, among: list[int], request: pb.ListJobsRequest, states: Collection[JobState]
) -> list[int]:
    if not any((states, request.user, request.ended_after, *_searched(request))):
        return among
    jobs = list(filter(None, map(index.by_id.get, among)))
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
    return [job.id for job in jobs]
