"""This module picks waiting tasks to follow a granted one, without a pass for each.

A convoy is one grant that lasts up to a quarter of a second. Its followers have the leader's queue,
user, priority and shape, and only one of them runs at a time. So it counts as one task, whichever
that is, and the next pass decides afresh who gets the place.
"""

import math
from collections.abc import Callable, Iterator

from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.nodes import has_any
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.model.work import Allocation, JobEntry, Request
from slacktide_scheduler.state import SchedulerState

CONVOY_SECONDS = 0.25
# A task that runs for longer gains little from a convoy.
TINY_SECONDS = 0.05
# What a node spends between one task's end and the next one's start.
_GAP_SECONDS = 0.0001
_LEAST_STREAK = 3
_LONGEST_STREAK = 100
_FOLLOWERS_PER_SUCCESS = 4
_MAX_RECORDS = 1_000
_WEIGHT_OF_LATEST = 0.1


class TrackRecord:
    """This says how one command's latest tasks went. Its convoys grow with its streak."""

    def __init__(self) -> None:
        self.streak = 0
        self.seconds = 0.0

    @property
    def proven(self) -> bool:
        return self.streak >= _LEAST_STREAK

    def note_success(self, seconds: float) -> None:
        self.streak = min(self.streak + 1, _LONGEST_STREAK)
        self.seconds += max(_WEIGHT_OF_LATEST, 1 / self.streak) * (seconds - self.seconds)

    def note_setback(self) -> None:
        """A task failed, or came back unstarted."""
        self.streak = max(self.streak - 2, 0)


class TrackRecords:
    """These are the records of commands whose last task was tiny, by user and command."""

    def __init__(self) -> None:
        self._by_key: dict[int, TrackRecord] = {}

    def get(self, key: int) -> TrackRecord | None:
        return self._by_key.get(key)

    def note_success(self, key: int, seconds: float) -> None:
        earlier = self._by_key.pop(key, None)
        record = self._by_key[key] = earlier or TrackRecord()
        record.note_success(seconds)
        if len(self._by_key) > _MAX_RECORDS:
            del self._by_key[next(iter(self._by_key))]

    def forget(self, key: int) -> None:
        self._by_key.pop(key, None)


RecordOf = Callable[[Request], TrackRecord | None]


def followers(
    state: SchedulerState, leader: Allocation, record_of: RecordOf, part: float, now: float
) -> Iterator[Allocation]:
    """The tasks that line up behind `leader`, for this `part` of a convoy. They hold nothing."""
    request: Request | None = leader.request
    record = record_of(leader.request)
    if not (record and record.proven and _may_lead(state, leader)):
        return
    seconds = record.seconds
    most = _even_part(leader)
    count = 0
    while request := request if request and _left(request) else _next_alike(state, leader):
        job, record = request.job, record_of(request)
        if not (record and record.proven) or leader.node.name in request.refusals.get(None, ()):
            return
        if request.saving is not Saving.NONE:
            return
        each = record.seconds + _GAP_SECONDS
        fitting = int((part * CONVOY_SECONDS - seconds) / each)
        earned = math.ceil(part * record.streak * _FOLLOWERS_PER_SUCCESS)
        wanted = max(min(_left(request), fitting, most - count, earned - count), 0)
        indices = state.locality.take_for(request, leader.node, wanted) if wanted else ()
        if not (taken := len(indices)):
            return
        count, seconds = count + taken, seconds + taken * each
        first = state.allocations.next_id
        state.allocations.next_id += taken
        request.note_lined_up(taken, now)
        state.backlog.refile(job, now)
        for attempt_id, index in enumerate(indices, first):
            yield Allocation(attempt_id, request, leader.node, leader.shape, now, index=index)


def _left(request: Request) -> int:
    return request.count + (request.throttled or 0)


def _may_lead(state: SchedulerState, leader: Allocation) -> bool:
    """Only if another task like it could not start at once."""
    request = leader.request
    if leader.suspended or leader.stopping or leader.gang:
        return False
    if request.throttled and not request.count:
        return True
    return bool(leader.job.queue.waiting) and (
        not _has_room(state, leader.shape) or _is_at_a_maximum(state, request)
    )


def _is_at_a_maximum(state: SchedulerState, request: Request) -> bool:
    return request.job.queue.is_capped and bool(state.limits(request))


def is_past_a_maximum(request: Request) -> bool:
    """A shrink may have lowered it, and then no follower of the request may start."""
    limits = request.job.queue.limits(request.job.user, request.shape.amounts)
    return any(limit.used > math.ceil(limit.allowed) for limit in limits)


def _has_room(state: SchedulerState, shape: Shape) -> bool:
    nodes = state.nodes
    return shape.millicores <= nodes.most_free_cores() and has_any(nodes.fits_now(shape))


def _even_part(leader: Allocation) -> int:
    """Its part of its user's waiting tasks, so that the last do not all stand in one line."""
    job = leader.job
    places = job.queue.used_by_user[job.user].millicores / leader.shape.millicores
    return math.ceil((_left(leader.request) + job.queue.waiting[job.user]) / places)


def _next_alike(state: SchedulerState, leader: Allocation) -> Request | None:
    """The request that the scheduler would serve next, if the leader's place is right for it."""
    job = state.backlog.lines.first(())
    if job is None or _claim(job) != _claim(leader.job):
        return None
    request = next(iter(job.requests))
    # The leader's place is none of those that another array's throttle counts.
    if request.throttled is not None:
        return None
    return request if request.shape == leader.shape and request.nodes == 1 else None


def _claim(job: JobEntry) -> tuple[object, ...]:
    return job.queue, job.user, job.priority
