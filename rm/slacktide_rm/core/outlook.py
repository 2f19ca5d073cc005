"""This module takes a picture of the cluster, and says from it when a job will start and end."""

import copy
import enum
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from slacktide.spec import TaskState
from slacktide_jobmanager.estimates import basis_of
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import JobRecord
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.cluster import Cluster
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.outlook.picture import JobPicture, StagePicture, Steps, TaskPicture
from slacktide_scheduler.outlook.ranges import Likely, Outlook
from slacktide_scheduler.outlook.run_times import Basis, EstimateErrors

# Jobs are taken to go on arriving as in the last day, and no faster than in an hour.
_ARRIVALS_SECONDS, _LEAST_ARRIVALS_SECONDS = 24 * 3600.0, 3600.0
# A picture of more stages and placed tasks would bring on long garbage collections, and its
# trials would get to few of its jobs.
MAX_PICTURED = 30_000


class Silence(enum.StrEnum):
    """These say why there is no forecast. They name nothing, since anybody may read them."""

    HELD = "it is held"
    STORAGE = "the server has no room for what its tasks would leave"
    NEVER_FITS = "no node, or no limit of its queue, has room for one of its tasks"
    DEPENDENCY = "it waits for a job of which nothing can be said"
    MANAGED = "a program decides what it runs, and when it ends"
    NO_ESTIMATE = "nothing says how long its tasks take: it gave no estimate or time limit"
    UNKNOWN_AHEAD = "it waits for tasks that gave no estimate or time limit"
    TOO_FAR = "it may wait for nodes that are not there now, or behind too much work to tell"
    TOO_LARGE = f"the cluster has more than {MAX_PICTURED:,} stages and running tasks"
    NOT_READY = "the server is still working it out: ask again shortly"
    FAILED = "the server could not work it out, and its log says why"


class JobOutlook(NamedTuple):
    """This is when a job will start and end, or else why its end cannot be told."""

    start: Likely | None = None
    end: Likely | None = None
    silence: Silence | None = None


def plain_silence(record: JobRecord) -> Silence | None:
    """What its record alone shows. A hold does not matter once all its tasks are placed."""
    if record.counts.keys().isdisjoint((TaskState.PENDING, TaskState.BLOCKED)):
        return Silence.MANAGED if record.managed else None
    return Silence.HELD if record.held else Silence.STORAGE if record.awaits_room else None


class Forecaster:
    """A forecaster answers for all jobs as of one moment, once `work_out` has been run through.

    The cluster may change between the steps of that. Each job is pictured as it is in its turn.
    """

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.now = now
        self._cluster = cluster
        self._camera = cluster.scheduler.camera()
        self._picture = self._camera.blank(now, list(cluster.past_stages))
        self.outlook = Outlook(self._picture)
        self._silences: dict[int, Silence] = {}
        self._marks: dict[int, Hashable] = {}
        self._size = 0

    def work_out(self) -> Steps:
        yield from self.take_picture()
        if self._size <= MAX_PICTURED:
            yield from self.outlook.work_out()

    def knows(self, record: JobRecord) -> bool:
        """Whether the job is still as it was pictured, but for its progress."""
        if self._size > MAX_PICTURED:
            return True
        manager = self._cluster.jobs.managers.get(record.id)
        return manager is not None and self._marks.get(record.id) == _mark(manager)

    def of(self, record: JobRecord) -> JobOutlook:
        if self._size > MAX_PICTURED:
            return JobOutlook(silence=Silence.TOO_LARGE)
        job, outlook = record.id, self.outlook
        silence, start = self._silences.get(job), None
        if record.started_at is None and not self._picture.jobs[job].stalled:
            if outlook.start_is_a_guess(job):
                return JobOutlook(silence=Silence.UNKNOWN_AHEAD)
            start = outlook.start(job)
        end = None if silence else outlook.end(job)
        return JobOutlook(start, end, None if end else silence or Silence.TOO_FAR)

    def take_picture(self) -> Steps:
        picture, managers = self._picture, self._cluster.jobs.managers
        self._size = len(self._cluster.attempts.by_id)
        if self._size + len(managers) > MAX_PICTURED:
            self._size += len(managers)
            return
        errors = EstimateErrors(picture.past)
        yield from self._camera.add_nodes(picture)
        for manager in list(managers.values()):
            yield from self._add_job(manager, errors)
            if self._size > MAX_PICTURED:
                return
        yield from self._link_jobs()
        yield from self._add_arrivals(errors)

    def _add_job(self, manager: JobManager, errors: EstimateErrors) -> Steps:
        record, now = manager.record, self.now
        queue, mark = manager.job.queue.name, _mark(manager)
        if record.state.ended or self._cluster.scheduler.policy is not self._picture.policy:
            return
        job = JobPicture(copy.copy(manager.job), queue, [], record.withheld_until or 0.0)
        before = self._cluster.jobs.singletons.just_before(record) if record.awaits_turn else []
        job.after = [*record.blocked_on, *before]
        placed = defaultdict[Request, list[TaskPicture]](list)
        for each in list(manager.job.allocations.values()):
            members = each.gang.members if each.gang else [each]
            if each is members[0]:
                slots = tuple(member.node.slot for member in members)
                progress = max(each.kept_seconds + each.progress(now), 0.0)
                since = each.since if each.suspended else None
                placed[each.request].append(TaskPicture(each.id, slots, progress, since))
            yield
        silence = plain_silence(record)
        job.stalled = silence in (Silence.HELD, Silence.STORAGE)
        places: dict[Stage, int] = {}
        for stage in list(manager.stages):
            if stage.unplaced or stage.placed:
                pictured = self._stage(record, stage, placed[stage.request], errors)
                pictured.after = [
                    places[s] for s in (*stage.upstream, *stage.follows) if s in places
                ]
                pictured.partners = [places[s] for s in stage.partners if s in places]
                if pictured.unplaced or pictured.placed:
                    places[stage] = len(job.stages)
                    job.stages.append(pictured)
                if stage.unplaced and self._cluster.scheduler.lasting_obstacle(stage.request):
                    silence, job.stalled = silence or Silence.NEVER_FITS, True
            self._size += 1
            yield
        if record.managed:
            silence = silence or Silence.MANAGED
        elif any(stage.basis is Basis.NONE for stage in job.stages):
            silence = silence or Silence.NO_ESTIMATE
        job.stalled |= not job.stages
        if silence:
            self._silences[record.id] = silence
        self._picture.jobs[record.id], self._marks[record.id] = job, mark

    def _stage(
        self, record: JobRecord, stage: Stage, placed: list[TaskPicture], errors: EstimateErrors
    ) -> StagePicture:
        request, spec = stage.request, stage.spec
        succeeded = stage.record.counts.get(TaskState.SUCCEEDED, 0)
        basis = basis_of(spec, request, succeeded)
        run_time = errors.run_time(
            record.user,
            basis,
            spec.estimate_seconds or request.estimate,
            spec.time_limit_seconds or math.inf,
            succeeded,
            stage.record.succeeded_seconds / max(succeeded, 1),
        )
        # Those that follow others in a convoy hold no place yet.
        unplaced = stage.unplaced + max(len(stage.placed) - len(placed), 0)
        self._picture.narrowest = min(self._picture.narrowest, request.shape.millicores)
        restarts = request.restart_on_shrink
        return StagePicture(
            request.shape,
            request.nodes,
            request.estimate,
            basis,
            run_time,
            self._camera.slots(request.shape),
            unplaced,
            request.waiting_since,
            placed,
            kept_seconds=request.saved_seconds / max(unplaced, 1),
            move_seconds=self._camera.move_seconds(request),
            restarts=self._picture.policy.restart_on_shrink if restarts is None else restarts,
            at_most_once=request.at_most_once,
            at_once=stage.at_once,
        )

    def _link_jobs(self) -> Steps:
        """What cannot be said of a job cannot be said of those that come after it."""
        jobs, silences = self._picture.jobs, self._silences
        dependants = defaultdict[int, list[int]](list)
        for number, job in jobs.items():
            for earlier in job.after:
                dependants[earlier].append(number)
            yield
        silent = list(silences)
        while silent:
            for later in dependants.pop(silent.pop(), ()):
                if not jobs[later].stalled:
                    jobs[later].stalled, silences[later] = True, Silence.DEPENDENCY
                silent.append(later)
            yield

    def _add_arrivals(self, errors: EstimateErrors) -> Steps:
        picture, oldest = self._picture, self.now - _LEAST_ARRIVALS_SECONDS
        leaves = {leaf.name for leaf in self._cluster.scheduler.queues.leaves}
        if self._cluster.scheduler.policy is not picture.policy:
            return
        for past in picture.past:
            if past.submitted_at > self.now - _ARRIVALS_SECONDS and past.queue in leaves:
                seconds = past.mean_seconds or past.estimate
                stage = StagePicture(
                    past.shape,
                    past.nodes,
                    past.estimate,
                    Basis.MEASURED,
                    errors.run_time(past.user, Basis.MEASURED, seconds, math.inf, 1, seconds),
                    self._camera.slots(past.shape),
                    past.tasks,
                    self.now,
                )
                picture.arrivals.append((past, stage))
                picture.narrowest = min(picture.narrowest, past.shape.millicores)
                oldest = min(oldest, past.submitted_at)
            yield
        picture.arrivals_per_second = len(picture.arrivals) / (self.now - oldest)


def _mark(manager: JobManager) -> Hashable:
    record = manager.record
    return (
        *(record.started_at, record.retried_at, record.withheld, record.begin_at),
        *(record.priority, record.queue, len(record.blocked_on), record.awaits_turn),
        *(manager.cancels, manager.updates),
    )
