"""The RM and the job managers use this scheduler: events go in, and `plan` gives decisions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from slacktide_scheduler import invariants
from slacktide_scheduler.decisions import Decision, Reclassify
from slacktide_scheduler.granted.past_use import Use
from slacktide_scheduler.model.nodes import Node
from slacktide_scheduler.model.queues import Queue, QueueTree
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.model.work import Allocation, JobEntry, Request
from slacktide_scheduler.outlook.picture import Camera
from slacktide_scheduler.passes import convoys
from slacktide_scheduler.passes.periodic import PeriodicReview
from slacktide_scheduler.passes.run import run_pass
from slacktide_scheduler.passes.standstill import standstill_until
from slacktide_scheduler.placement import PlacementFactory
from slacktide_scheduler.placement.locality import InputKey
from slacktide_scheduler.reports import diagnosis, queue_status, shortfall
from slacktide_scheduler.reports.node_status import NodeReport
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.state import SchedulerState


class Scheduler:
    """This is the only way to the scheduler's state.

    Others may read the queues, nodes and jobs that it hands out, and change them through it.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        seed: int = 0,
        next_id: int = 1,
        placement: PlacementFactory | None = None,
    ) -> None:
        self._state = SchedulerState(policy, seed, next_id, placement)
        self.nodes = NodeReport(self._state)
        # Whether a job that has outrun `short` meets those rules of `long` that only the RM knows.
        self.suits: Callable[[JobEntry, Queue, float], bool] = lambda job, queue, now: True
        self._changed = True
        self._wake_at = self._wake_after_sweep = math.inf
        self._review = PeriodicReview(self._state)

    @property
    def policy(self) -> Policy:
        return self._state.policy

    @property
    def queues(self) -> QueueTree:
        return self._state.queues

    @property
    def next_id(self) -> int:
        """The id that the next attempt will get."""
        return self._state.allocations.next_id

    @property
    def wake_at(self) -> float:
        """When `plan` may next have something to decide."""
        return -math.inf if self._changed else self._wake_at

    def plan(self, now: float) -> list[Decision]:
        state = self._state
        decisions = self._follow_time(now)
        if now < self.wake_at:
            state.past_use.follow(state.queues.root, now)
            if state.reservations.by_holder:
                # News that asks for no pass of its own still ends a standstill.
                self._wake_at = min(self._wake_at, self._review.first_look_from(now, now))
            return decisions
        changed, self._changed = self._changed, False
        sweeping = bool(state.skipped_earlier)
        state.settle(now)
        reserved = state.reservations.version
        current = run_pass(state, now)
        state.past_use.follow(state.queues.root, now)
        wake_at = min(current.wake_at, self._wake_after_sweep)
        if sweeping and (changed or current.decisions):
            # A job that the sweep has passed may be able to start by now.
            wake_at = now
        if state.backlog.has_more_to_admit:
            wake_at = now
        if state.reservations.by_holder or (state.gatherings.by_holder and state.ranks_open_gaps):
            # Whom a reservation keeps out depends on ranks.
            until = standstill_until(state, now) if reserved == state.reservations.version else now
            wake_at = min(wake_at, self._review.first_look_from(until, now))
        else:
            self._review.first_look_from(now, now)
        self._wake_at = now if state.skipped_earlier else wake_at
        self._wake_after_sweep = wake_at if state.skipped_earlier else math.inf
        return decisions + current.decisions

    def followers(
        self, leader: Allocation, record_of: convoys.RecordOf, part: float, now: float
    ) -> Iterator[Allocation]:
        return convoys.followers(self._state, leader, record_of, part, now)

    def settle(self, now: float) -> None:
        """Work in the events since the last pass. Call this before `diagnose`."""
        self._state.settle(now)

    def diagnose(self, request: Request, now: float) -> diagnosis.Obstacle:
        return diagnosis.diagnose(self._state, request, now)

    def lasting_obstacle(self, request: Request) -> diagnosis.Obstacle | None:
        return diagnosis.lasting_obstacle(self._state, request)

    def priority_to_preempt(self, request: Request, now: float) -> int | None:
        return diagnosis.priority_to_preempt(self._state, request, now)

    def queue_figures(self, now: float) -> list[queue_status.QueueFigures]:
        return queue_status.queue_figures(self._state, now)

    def shortfall(self, kinds: Sequence[shortfall.NodeKind], now: float) -> shortfall.Shortfall:
        return shortfall.shortfall(self._state, kinds, now)

    def recent_shares(self, now: float) -> dict[str, float]:
        """Each user's part of everybody's past use, as far as that has not faded."""
        self._state.settle(now)
        self._state.past_use.follow(self.queues.root, now)
        return self._state.past_use.shares()

    def restore_use(self, uses: Iterable[Use], now: float) -> None:
        self._state.past_use.restore(uses, now)

    def take_unsaved_use(self) -> list[Use]:
        """Each replaces all that was saved of its user."""
        return self._state.past_use.take_unsaved()

    def camera(self) -> Camera:
        return Camera(self._state)

    def validate(self, live_attempts: Set[int]) -> None:
        invariants.validate(self._state)
        assert all(
            held.keys() <= live_attempts for held in self._state.allocations.by_priority.values()
        )

    def reconfigure(self, policy: Policy) -> None:
        """The new policy must have every queue that holds a job."""
        state = self._state
        jobs = [job for leaf in state.queues.leaves for job in leaf.jobs.values()]
        state.adopt(policy)
        for job in jobs:
            job.queue = state.queues.by_name[job.queue.name]
            job.admitted = False
            self.add_job(job)
        self._changed = True

    def add_node(self, name: str) -> Node:
        return self._state.nodes.add(name)

    def describe_node(
        self, node: Node, rack: str, labels: Mapping[str, str], named: Mapping[str, int]
    ) -> None:
        self._state.nodes.describe(node, rack, labels, named)
        self._changed = True

    def set_checkpoints(self, node: Node, works: bool) -> None:
        """Say whether the node can save and restore processes."""
        self._state.nodes.set_checkpoints(node, works)
        self._changed = True

    def resize_node(self, node: Node, millicores: int, memory_bytes: int) -> None:
        self._state.allocations.resize(node, millicores)
        self._state.nodes.resize(node, MEMORY, memory_bytes)
        self._state.allocations.suspended.note_change(node)
        self._changed = True

    def record_cores(self, node: Node, millicores: int, at: float) -> None:
        """Add to the node's history, from which shrinks are forecast. The oldest comes first."""
        self._state.history.record(node, millicores, at)

    def refresh_forecast(self, now: float) -> None:
        """Count the recorded changes now. Otherwise the next placement does."""
        self._state.history.shrink_rates.refresh(now)

    def raise_peaks(self, node: Node, millicores: int, memory_bytes: int) -> None:
        """Note that the node was once as large as this."""
        self._state.nodes.raise_peak(node, CORES, millicores)
        self._state.nodes.raise_peak(node, MEMORY, memory_bytes)

    def set_node_state(self, node: Node, *, connected: bool, draining: bool) -> None:
        self._state.nodes.set_state(node, connected=connected, draining=draining)
        self._state.allocations.suspended.note_change(node)
        self._state.refusals_are_stale |= draining
        if connected and draining:
            self._state.note_closed(node.allocations.values())
        if not connected:
            self._state.locality.forget(node)
        self._changed = True

    def set_end(self, node: Node, at: float | None) -> None:
        """Say when the node will stop whatever still runs on it."""
        if at != self._state.ends.by_node.get(node):
            self._state.ends.set(node, at)
            self._changed = True

    def set_network(self, node: Node, load: float, bytes_per_second: float) -> None:
        nodes = self._state.nodes
        if self._state.locality.has_delayed and load < nodes.network_load[node.slot]:
            self._state.locality.has_delayed, self._changed = False, True
        nodes.network_load[node.slot] = load
        nodes.bytes_per_second[node.slot] = bytes_per_second

    def set_input(self, node: Node, key: InputKey, size: int | None) -> None:
        """A size of None means that the node no longer has it."""
        if size is None:
            self._state.locality.remove(node, key)
        else:
            self._state.locality.add(node, key, size)
        self._changed = True

    def forget_inputs(self, node: Node) -> None:
        self._state.locality.forget(node)

    def forget_refusals(self) -> None:
        """From the next pass on, tasks may try again the nodes that declined them."""
        self._state.refusals_are_stale = True

    def remove_node(self, node: Node, now: float) -> None:
        self._state.locality.forget(node)
        self._state.history.forget(node, now)
        self._state.ends.set(node, None)
        self._state.nodes.remove(node)
        self._state.refusals_are_stale = True
        self._changed = True

    def add_job(self, job: JobEntry) -> None:
        for queue in job.queue.lineage:
            queue.jobs[job.id] = job
        self._state.allocations.charge_queue(job, 1)
        self._admit_if_running(job)
        self._touch(job)

    def remove_job(self, job: JobEntry) -> None:
        self._state.backlog.remove(job)
        self._state.allocations.charge_queue(job, -1)
        for queue in job.queue.lineage:
            del queue.jobs[job.id]
        self._changed = True

    def set_priority(self, job: JobEntry, priority: int) -> None:
        self._state.allocations.set_priority(job, priority)
        self._touch(job)

    def set_held(self, job: JobEntry, held: bool, now: float) -> None:
        if job.held and not held:
            # Time on hold is not time spent waiting.
            job.waiting_since = now
            for request in job.requests:
                request.waiting_since = now
        job.held = held
        self._touch(job)

    def ask(self, request: Request, count: int, unplaced: int, now: float) -> None:
        """`count` tasks of the request are ready to start, of `unplaced` that have no place yet."""
        job = request.job
        # A job that runs on with nothing to start has no place in line to change.
        if count or job.requests or not job.allocations:
            self._state.backlog.touch(job)
        request.set_counts(count, unplaced, now)
        self._changed = True

    def restore(self, allocation: Allocation, now: float) -> None:
        """Count again what an earlier run of the RM granted."""
        if allocation.since < now:
            allocation.ahead_of = -math.inf
        self._state.allocations.open(allocation, now)
        self._state.note_closed([allocation])
        self._admit_if_running(allocation.job)
        self._touch(allocation.job)

    def observe(
        self,
        allocation: Allocation,
        now: float,
        *,
        suspended: bool,
        preempted: bool,
        progress: float,
    ) -> None:
        """Take an agent's word for how an attempt stands."""
        if allocation not in self._state.allocations:
            return
        if (suspended, preempted) != (allocation.suspended, allocation.preempted):
            self._state.allocations.set_holds(
                allocation, now, suspended=suspended, preempted=preempted
            )
            self._changed = True
        allocation.progress_seconds = progress - (0.0 if suspended else now - allocation.since)

    def stop(self, allocation: Allocation) -> None:
        """Its node is being told to end it. It keeps what it holds until `release`."""
        self._state.allocations.note_stopping(allocation)
        self._changed = True

    def revoke_stop(self, allocation: Allocation) -> None:
        """It stays on its node after all."""
        self._state.allocations.revoke_stop(allocation)
        self._changed = True

    def note_save(self, request: Request, seconds: float) -> None:
        request.save_failed = False
        for times in self._state.history.move_times_of(request):
            times.save.add(seconds)

    def note_restore(self, request: Request, seconds: float) -> None:
        for times in self._state.history.move_times_of(request):
            times.restore.add(seconds)

    def note_failed_save(self, allocation: Allocation) -> None:
        allocation.save_failed = allocation.request.save_failed = True
        allocation.patience = None
        self._changed = True

    def release(self, allocation: Allocation, now: float) -> None:
        job = allocation.request.job
        if allocation.id in job.allocations:
            self._state.allocations.close(allocation, now)
            self._changed = True
            if job.requests or not job.allocations:
                self._state.backlog.touch(job)

    def _touch(self, job: JobEntry) -> None:
        self._state.backlog.touch(job)
        self._changed = True

    def _admit_if_running(self, job: JobEntry) -> None:
        if (job.allocations or job.followers) and not job.admitted:
            self._state.backlog.count_as_active(job)

    def _follow_time(self, now: float) -> list[Decision]:
        if not self._state.policy.order.ranks_jobs:
            return []
        self._changed |= self._review.age(now)
        moved: list[Decision] = []
        for job, queue in self._review.reassess(now):
            if queue.would_take(job) and self.suits(job, queue, now):
                self.remove_job(job)
                job.came_from, job.queue = job.queue, queue
                self.add_job(job)
                moved.append(Reclassify(job))
        return moved
