"""A trial plays one possible future of a picture, with drawn run times and shrinks.

The order of jobs, the queues' limits and who gives way are the scheduler's own. Placement,
patience, reservations and preemption are rough sketches, since the real ones cost too much.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Sequence, Set
from random import Random
from typing import Any

from slacktide_scheduler.model.queues import QueueTree
from slacktide_scheduler.model.victims import Tenant, victims
from slacktide_scheduler.model.work import NORMAL_PRIORITY, JobEntry, Request
from slacktide_scheduler.outlook.picture import JobPicture, Picture, StagePicture, Steps
from slacktide_scheduler.outlook.run_times import Basis
from slacktide_scheduler.outlook.trial_lines import TrialLines
from slacktide_scheduler.outlook.trial_nodes import (
    TrialJob,
    TrialNode,
    TrialNodes,
    TrialStage,
    TrialTask,
)

# Nodes have good and bad days together. This is the spread of the logarithm of a trial's gloom.
_GLOOM = 0.5
# A suspended task starts over elsewhere after so many times what that would cost: soon if room is
# not likely to come back first, and otherwise late.
_LITTLE_PATIENCE, _MUCH_PATIENCE = 0.2, 1.5
_LAUNCH_SECONDS = 0.005
# Things may be off by this part of the time since the picture. So short tasks are played many at
# a time, and a long future costs little more than a short one.
_COARSENESS = 0.03
# From then on nodes change ever more slowly. After so long with nothing running, nothing will.
_FAR_SECONDS = 3 * 24 * 3600.0
_MAX_ARRIVALS = 300
# A round ends after so many jobs that could not start.
_MAX_PASSED = 12
# So many nodes or lines are looked at in about the time of one step.
_LOOKS_PER_STEP = 30
# Above the ids of all real jobs and attempts.
_FIRST_ID = 2**62
_NO_NODES = frozenset[TrialNode]()


class Trial:
    def __init__(self, picture: Picture, seed: int) -> None:
        # By job. A job that the trial did not get to is missing.
        self.starts: dict[int, float] = {}
        self.ends: dict[int, float] = {}
        # The jobs that got their start from the end of a task whose length is anybody's guess.
        self.guessed: set[int] = set()
        self.steps = 0
        self._picture, self._policy, self._now = picture, picture.policy, picture.now
        self._random = Random(seed)
        self._gloom = self._random.lognormvariate(0, _GLOOM)
        self._queues = QueueTree(picture.policy.queues)
        self._queues.entitle(picture.totals)
        self._queues.root.past_use = picture.past_use
        self._queues.root.cores_per_past_use = picture.cores_per_past_use
        self._nodes, self._lines = TrialNodes(picture.narrowest), TrialLines(picture.policy)
        self._events: list[tuple[float, int, Callable[[Any], None], object]] = []
        self._ids = itertools.count(_FIRST_ID)
        self._jobs: dict[int, TrialJob] = {}
        self._lowest_priority = math.inf
        # Suspended tasks that would start over elsewhere.
        self._impatient: dict[TrialTask, None] = {}
        self._jobs_left = self._arrivals = 0
        self._busy_until = self._ranked_at = self._wake_at = picture.now
        self._is_guess = False

    def play(self, max_steps: int) -> Steps:
        yield from self._set_up()
        max_steps += self._cost
        for _ in self._play():
            if self._cost >= max_steps:
                break
            yield
        self.steps = self._cost
        yield from self._take_apart()

    def _play(self) -> Steps:
        yield from self._serve()
        while self._jobs_left and self._events:
            self._now, _, happen, subject = heapq.heappop(self._events)
            if self._now > self._busy_until + _FAR_SECONDS:
                break
            happen(subject)
            self.steps += 1
            yield
            if not self._events or self._events[0][0] > self._now:
                if self._lines.keys or self._impatient:
                    yield from self._serve()
                self._is_guess = False

    def _take_apart(self) -> Steps:
        """Break its cycles, or the garbage collector would free many trials in one long pause."""
        while self._events:
            self._events.pop()
            yield
        yield from self._lines.take_apart()
        for node in self._nodes.by_slot.values():
            node.tasks.clear()
            yield
        while self._jobs:
            _, job = self._jobs.popitem()
            job.entry.requests.clear()
            job.dependants.clear()
            while job.stages:
                stage = job.stages.pop()
                stage.dependants.clear()
                stage.partner_of.clear()
                yield

    @property
    def _cost(self) -> int:
        return self.steps + self._nodes.looks // _LOOKS_PER_STEP

    @property
    def _slack(self) -> float:
        return (self._now - self._picture.now) * _COARSENESS

    def _at(self, time: float, happen: Callable[[Any], None], subject: object = None) -> None:
        if time < math.inf:
            heapq.heappush(self._events, (time, next(self._ids), happen, subject))

    def _soon(self, happen: Callable[[Any], None], subjects: Sequence[object]) -> None:
        """Each gets a step of its own, since there may be very many."""
        for subject in subjects:
            self._at(self._now, happen, subject)

    def _set_up(self) -> Steps:
        for slot, each in self._picture.nodes.items():
            node = self._nodes.by_slot[slot] = TrialNode(slot, each)
            self._nodes.add_cores(node, 0)
            self._plan_change(node)
            self._at(max(node.ends_at, self._now), self._resize, (node, 0))
            yield
        for picture in self._picture.jobs.values():
            yield from self._add_job(picture, is_real=True)
        for job in self._jobs.values():
            for earlier in filter(None, map(self._jobs.get, job.picture.after)):
                earlier.dependants.append(job)
                job.blockers += 1
            if job.picture.not_before > self._now:
                job.blockers += 1
                self._at(job.picture.not_before, self._unblock, job)
                self._busy_until = max(self._busy_until, job.picture.not_before)
            for stage in job.stages:
                self._refresh(stage)
                if not job.blockers:
                    stage.request.waiting_since = stage.picture.waiting_since
                yield
            if job.entry.requests:
                job.entry.waiting_since = job.picture.entry.waiting_since
                self._lines.file(job.entry, self._now, runs=bool(job.placed))
        self._plan_arrival()

    def _add_job(self, picture: JobPicture, *, is_real: bool) -> Steps:
        entry = dataclasses.replace(
            picture.entry,
            queue=self._queues.by_name[picture.queue],
            requests={},
            demands={},
            widths={},
            gangs=0,
            allocations={},
            unplaced_work=0.0,
            placed_work_left=0.0,
            admitted=False,
        )
        job = self._jobs[entry.id] = TrialJob(picture, entry, is_real, blockers=picture.stalled)
        self._jobs_left += is_real and not picture.stalled
        self._lowest_priority = min(self._lowest_priority, entry.priority)
        for number, each in enumerate(picture.stages):
            stage = self._add_stage(job, number, each)
            for placed in each.placed:
                nodes = [n for slot in placed.slots if (n := self._nodes.by_slot.get(slot))]
                seconds = each.run_time.draw_beyond(
                    stage.mean_seconds, placed.progress, self._random
                )
                task = TrialTask(placed.attempt, stage, nodes, seconds, placed.progress)
                self._place(task)
                if placed.suspended_at is not None:
                    self._suspend(task, since=placed.suspended_at)
                self.steps += 1
                yield
            self.steps += 1
            yield

    def _add_stage(self, job: TrialJob, number: int, picture: StagePicture) -> TrialStage:
        request = Request(job.entry, number, picture.shape, picture.estimate, nodes=picture.nodes)
        request.set_counts(0, picture.unplaced, self._now)
        mean = picture.run_time.draw_mean(self._random)
        left = picture.unplaced + len(picture.placed)
        stage = TrialStage(picture, job, request, mean, picture.shape.on_node[1:], left)
        for earlier in picture.after:
            job.stages[earlier].dependants.append(stage)
            stage.blockers += 1
        for earlier in picture.partners:
            job.stages[earlier].partner_of.append(stage)
            stage.partners.append(job.stages[earlier])
        job.stages.append(stage)
        job.stages_left += 1
        return stage

    def _refresh(self, stage: TrialStage, placed: int = 0) -> None:
        """Count again its tasks that are ready, of which so many more have just been placed."""
        job = stage.job
        ready = unplaced = stage.request.unplaced - placed
        if stage.blockers or job.blockers:
            ready = 0
        elif stage.partners:
            ready -= max(partner.left for partner in stage.partners)
        if stage.picture.at_once is not None:
            ready = min(ready, stage.picture.at_once - stage.placed)
        stage.request.set_counts(max(ready, 0), unplaced, self._now)
        self._lines.file(job.entry, self._now, runs=bool(job.placed))

    def _unblock(self, job: TrialJob) -> None:
        job.blockers -= 1
        self._soon(self._refresh, () if job.blockers else job.stages)

    def _unblock_stage(self, stage: TrialStage) -> None:
        stage.blockers -= 1
        self._refresh(stage)

    def _serve(self) -> Steps:
        """Start all that can start now."""
        lines, policy, nodes = self._lines, self._policy, self._nodes
        for task in list(itertools.islice(self._impatient, _MAX_PASSED if nodes.roomy else 0)):
            self._relocate(task)
        if not (nodes.roomy or policy.order.reclaims_loans):
            return
        stale_after = max(policy.age_after_seconds / 2, self._slack)
        if policy.order.ranks_jobs and self._now > self._ranked_at + stale_after:
            self._ranked_at = self._now
            for entry in list(lines.keys):
                lines.file(entry, self._now, runs=bool(self._jobs[entry.id].placed))
                self._nodes.looks += _LOOKS_PER_STEP // 4
                yield
        reserved: Set[TrialNode] = _NO_NODES
        reserved_until, passed = math.inf, 0
        for entry in lines.turns():
            nodes.looks += len(lines)
            is_limited = True
            for request in itertools.islice(entry.requests, _MAX_PASSED):
                stage = self._jobs[entry.id].stages[request.stage]
                amounts = request.shape.times(request.nodes).amounts
                if any(entry.queue.limits(entry.user, amounts)):
                    continue
                is_limited = False
                barred = reserved if self._now + request.estimate > reserved_until else _NO_NODES
                found = nodes.find(stage, barred, self._now) or self._preempt(stage)
                if found:
                    self._start(stage, found)
                    break
                if not reserved and nodes.roomy and self._may_reserve(request):
                    reserved, reserved_until = nodes.reserve(stage.picture)
            else:
                if nodes.roomy or is_limited:
                    lines.pass_over(entry, with_its_line=is_limited)
                else:
                    lines.pass_over_queue(entry.queue)
                if (passed := passed + (not is_limited)) >= _MAX_PASSED:
                    return
            self.steps += 1
            yield

    def _may_reserve(self, request: Request) -> bool:
        has_waited = self._now >= request.waiting_since + self._policy.reserve_after_seconds
        return has_waited and (request.nodes > 1 or self._policy.order.reserves_nodes)

    def _preempt(self, stage: TrialStage) -> list[TrialNode]:
        """Suspend tasks on one node to make room, by priority or for its queue's guarantee."""
        job, order = stage.job.entry, self._policy.order
        by_priority = order.preempts_by_priority and job.priority >= NORMAL_PRIORITY
        reclaims = order.reclaims_loans and job.queue.fill() < 1
        reclaims = reclaims and any(leaf.fill() > 1 for leaf in self._queues.leaves)
        due = stage.request.waiting_since + self._policy.reclaim_after_seconds
        if reclaims and due > self._now:
            reclaims = False
            if self._wake_at <= self._now:
                self._wake_at = due
                self._at(due, lambda _: None)
        if stage.request.nodes > 1 or not (
            reclaims or (by_priority and self._lowest_priority < job.priority)
        ):
            return []
        nodes, taken = self._nodes.find_victims(stage, by_priority=by_priority, reclaims=reclaims)
        for victim in taken:
            self._suspend(victim, since=math.inf)
        return nodes

    def _start(self, stage: TrialStage, nodes: list[TrialNode]) -> None:
        job, picture, count = stage.job, stage.picture, 1
        if (fitting := int(self._slack / (stage.mean_seconds + _LAUNCH_SECONDS))) > 1:
            count = max(min(fitting, stage.request.count // (2 * stage.placed + 4)), 1)
        seconds = picture.run_time.draw(stage.mean_seconds, self._random, count)
        seconds = max(seconds - count * picture.kept_seconds, 0.0) + count * _LAUNCH_SECONDS
        self._place(TrialTask(next(self._ids), stage, nodes, seconds, count=count))
        job.entry.waiting_since = stage.request.waiting_since = self._now
        self._refresh(stage, placed=count)
        if job.entry.id not in self.starts:
            self.starts[job.entry.id] = self._now
            if self._is_guess:
                self.guessed.add(job.entry.id)

    def _place(self, task: TrialTask) -> None:
        self._hold(task, 1)
        self._run(task)

    def _hold(self, task: TrialTask, times: int) -> None:
        """Count, or with -1 take back, all that it holds but its cores."""
        stage, job, request = task.stage, task.stage.job, task.stage.request
        for node in task.nodes:
            node.take(stage.needs, times)
            if times > 0:
                node.tasks[task.attempt] = task
            else:
                del node.tasks[task.attempt]
        stage.placed += times
        job.placed += times
        job.entry.placed_work_left += times * request.task_work / 2
        if job.placed == (times > 0):
            for queue in job.entry.queue.lineage:
                queue.running_jobs += times

    def _use_cores(self, task: TrialTask, times: int) -> None:
        entry, shape = task.stage.job.entry, task.stage.request.shape
        for node in task.nodes:
            self._nodes.add_cores(node, -times * shape.millicores)
        entry.queue.charge(entry.user, shape, times * len(task.nodes))

    def _run(self, task: TrialTask) -> None:
        self._use_cores(task, 1)
        self._impatient.pop(task, None)
        task.suspended_at, task.ends_at = None, self._now + task.seconds - task.progress
        self._at(task.ends_at, self._end, task)
        if task.stage.job.is_real:
            self._busy_until = max(self._busy_until, task.ends_at)

    def _suspend(self, task: TrialTask, since: float) -> None:
        """Its patience counts from `since`."""
        self._use_cores(task, -1)
        task.progress = task.seconds - (task.ends_at - self._now)
        task.suspended_at, task.ends_at = since, math.inf
        picture = task.stage.picture
        if not picture.at_most_once:
            patience = 0.0 if picture.restarts else self._patience(task)
            self._at(max(since + patience, self._now), self._lose_patience, (task, since))

    def _patience(self, task: TrialTask) -> float:
        node = min(task.nodes, key=lambda node: node.free_cores, default=None)
        if node is None or self._now >= node.ends_at:
            return 0.0
        to_grow = node.seconds_to_grow(task.stage.request.shape.millicores)
        wait, cost = min(to_grow, node.next_end - self._now), self._cost_of_leaving(task)
        return cost * (_LITTLE_PATIENCE if wait > cost else _MUCH_PATIENCE)

    def _cost_of_leaving(self, task: TrialTask) -> float:
        move_seconds = task.stage.picture.move_seconds
        return task.progress % (task.seconds / task.count) if move_seconds is None else move_seconds

    def _lose_patience(self, suspension: tuple[TrialTask, float]) -> None:
        task, since = suspension
        if task.suspended_at == since:
            self._impatient[task] = None

    def _relocate(self, task: TrialTask) -> None:
        if nodes := self._nodes.find(task.stage, _NO_NODES, self._now):
            self._hold(task, -1)
            task.progress -= self._cost_of_leaving(task)
            task.attempt, task.nodes = next(self._ids), nodes
            self._place(task)

    def _resume_on(self, node: TrialNode) -> None:
        self._nodes.looks += len(node.tasks) // 4
        for task in node.tasks.values():
            if task.suspended_at is not None:
                cores = task.stage.request.shape.millicores
                if all(each.free_cores >= cores for each in task.nodes):
                    self._run(task)

    def _end(self, task: TrialTask) -> None:
        if task.ends_at != self._now:
            return
        stage, job, task.ends_at = task.stage, task.stage.job, math.inf
        self._is_guess |= stage.picture.basis is Basis.NONE
        self._use_cores(task, -1)
        self._hold(task, -1)
        for node in task.nodes:
            self._resume_on(node)
        stage.left -= task.count
        self._soon(self._refresh, stage.partner_of)
        self._soon(self._unblock_stage, () if stage.left else stage.dependants)
        if stage.request.unplaced or not job.placed:
            self._refresh(stage)
        job.stages_left -= not stage.left
        if job.is_real and not (job.stages_left or job.picture.stalled):
            self._jobs_left -= 1
            self.ends[job.entry.id] = self._now
            self._soon(self._unblock, job.dependants)

    def _plan_change(self, node: TrialNode) -> None:
        if node.swings:
            elapsed = self._now - self._picture.now
            seconds, millicores = node.swings.next_change(
                node.millicores, self._gloom, self._random, is_first=not elapsed
            )
            seconds *= max(elapsed / _FAR_SECONDS, 1.0)
            self._at(self._now + seconds, self._resize, (node, millicores))

    def _resize(self, change: tuple[TrialNode, int]) -> None:
        node, millicores = change
        if self._now >= node.ends_at:
            node.swings, millicores = None, 0
        self._nodes.add_cores(node, millicores - node.millicores)
        node.millicores = millicores
        if node.free_cores < 0:
            tenants = (
                Tenant(attempt, t.stage.job.entry.priority, t.stage.request.shape.millicores)
                for attempt, t in node.tasks.items()
                if t.suspended_at is None
            )
            for attempt in victims(tenants, millicores):
                self._suspend(node.tasks[attempt], since=self._now)
        self._resume_on(node)
        self._plan_change(node)

    def _plan_arrival(self) -> None:
        if self._picture.arrivals and self._arrivals < _MAX_ARRIVALS:
            self._arrivals += 1
            seconds = self._random.expovariate(self._picture.arrivals_per_second)
            self._at(self._now + seconds, self._arrive)

    def _arrive(self, _: None) -> None:
        past, stage = self._random.choice(self._picture.arrivals)
        entry = JobEntry(next(self._ids), past.user, self._queues.root, past.priority)
        for _ in self._add_job(JobPicture(entry, past.queue, [stage]), is_real=False):
            pass
        self._refresh(self._jobs[entry.id].stages[0])
        self._plan_arrival()
