"""This phase keeps a gang's members together as it is suspended, resumes or moves."""

import math

import numpy as np

from slacktide_scheduler.decisions import Ground, ResumeTask, SuspendMember
from slacktide_scheduler.model.nodes import Mask
from slacktide_scheduler.model.work import Allocation, Gang
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.gang_victims import GangVictimSearch, turn_ends_at
from slacktide_scheduler.passes.preemption import Preemptor
from slacktide_scheduler.waiting.gangs import is_short
from slacktide_scheduler.waiting.gatherings import Gathering


class GangResumer:
    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._state = context.state
        self._now = context.now

    def begin(self) -> None:
        """Free the cores of the gangs that a shrink has hit."""
        for gang in self._suspended():
            if self._restarts(gang):
                self._requeue(gang)
            elif self._blocked(gang):
                self._suspend_the_rest(gang)
                self._end_short_turns(gang)

    def resumable(self) -> list[Allocation]:
        """A member of each suspended gang, to stand for it."""
        return [gang.longest_suspended(self._now) for gang in self._suspended()]

    def resume(self, gang: Gang) -> None:
        state, context, now = self._state, self._context, self._now
        if gang.is_ending:
            return
        holder = gang.longest_suspended(now)
        if limits := list(holder.job.queue.limits(holder.job.user, holder.cores_to_resume)):
            context.hold_back(holder, limits)
            if state.reservations.is_overdue(holder, now):
                state.limit_reservations.keep(holder, limits)
        elif not self._blocked(gang):
            for member in gang.held:
                if member.suspended:
                    state.allocations.set_holds(member, now, suspended=False)
                    context.stop_keeping_room(member)
                    context.decisions.append(ResumeTask(member))
            gang.at_fault = None
            if state.gatherings.by_holder.pop(gang, None):
                context.wake(now)

    def finish(self) -> None:
        """Call this when the waiting jobs have had their turns, so that a move takes from none."""
        for gang in self._suspended():
            self._suspend_the_rest(gang)
            self._consider_leaving(gang)
        draining = {a.gang: a for a in self._state.on_closed_nodes.values() if a.gang}
        for gang, member in draining.items():
            is_staying = member in self._state.allocations and not member.node.open
            if is_staying and member.can_move and not gang.is_ending and self._may_leave(gang):
                self._move(gang, member)

    def _suspended(self) -> list[Gang]:
        return [gang for gang in self._state.allocations.suspended.gangs if not gang.is_ending]

    def _blocked(self, gang: Gang) -> list[Allocation]:
        """The members that keep it from resuming."""
        nodes = self._state.nodes
        return [
            member
            for member in gang.held
            if not nodes.connected[member.node.slot]
            or (member.suspended and nodes.free_cores(member.node) < member.shape.millicores)
        ]

    def _at_fault(self, gang: Gang) -> Allocation:
        if gang.at_fault is None or not gang.at_fault.is_waiting:
            could_resume, blocked = self._state.nodes.could_resume, set(self._blocked(gang))
            gang.at_fault = min(
                (member for member in gang.held if member.suspended),
                key=lambda member: (could_resume(member), member not in blocked),
            )
        return gang.at_fault

    def _suspend_the_rest(self, gang: Gang) -> None:
        because = self._at_fault(gang)
        for member in gang.held:
            if not member.suspended:
                self._state.allocations.set_holds(
                    member, self._now, suspended=True, preempted=because.preempted
                )
                self._context.decisions.append(SuspendMember(member, because))
                self._context.wake(self._now)

    def _end_short_turns(self, gang: Gang) -> None:
        """Suspend the tasks on its nodes that have proved not to be short."""
        state, now, member = self._state, self._now, self._at_fault(gang)
        if not state.policy.order.ranks_jobs:
            return
        search = GangVictimSearch(state, now)
        guests = search.guests_of(gang)
        ends = [turn_ends_at(guest, state.policy, now) for guest in guests]
        # A moment later, so that rounding cannot make the pass come too soon.
        self._context.wake(min((end + 1 for end in ends if end > now), default=math.inf))
        job = member.job
        if (
            min(ends, default=math.inf) <= now
            and all(map(state.nodes.could_resume, gang.held))
            and not any(job.queue.limits(job.user, member.cores_to_resume))
            and (victims := search.to_take_back(gang, guests))
        ):
            self._context.decisions += Preemptor(state, now).take(victims, job, Ground.TURN_OVER)
            self.resume(gang)

    def _restarts(self, gang: Gang) -> bool:
        member = self._at_fault(gang)
        return member.restarts(self._state.policy.restart_on_shrink) and self._is_in_touch(gang)

    def _is_in_touch(self, gang: Gang) -> bool:
        return all(self._state.nodes.connected[member.node.slot] for member in gang.held)

    def _may_leave(self, gang: Gang) -> bool:
        """Whether it could be stopped now, and would be allowed to start again."""
        member = gang.held[0]
        job, running = member.job, [each for each in gang.held if not each.suspended]
        held = member.shape.millicores * len(running)
        wanted = member.shape.times(len(gang.held)).cores_only
        return (
            not job.held
            and self._is_in_touch(gang)
            and not any(limit.excess > held for limit in job.queue.limits(job.user, wanted))
        )

    def _consider_leaving(self, gang: Gang) -> None:
        state, now = self._state, self._now
        blocked = self._blocked(gang)
        if not blocked or not self._may_leave(gang):
            return
        stranded = [member for member in blocked if not state.nodes.could_resume(member)]
        member = (stranded or blocked)[0]
        request = member.request
        if not all(each.can_move for each in gang.held):
            # One that gave way keeps its progress, unless that is of a turn which it outstayed.
            policy = state.policy
            is_late_guest = is_short(request, policy) and turn_ends_at(member, policy, now) <= now
            gave_way = self._at_fault(gang).preempted and not is_late_guest
            if request.at_most_once or (gave_way and not stranded):
                return
        if (deadline := state.patience.earliest_deadline(member, now)) > now:
            self._context.wake(deadline)
        elif not self._move(gang, member) and stranded:
            self._rejoin_the_line(gang, member)

    def _rejoin_the_line(self, gang: Gang, stranded: Allocation) -> None:
        """So many nodes may never be free by chance, and its own memory may be what others lack."""
        state, request = self._state, stranded.request
        suitable = state.willing(request, state.nodes.fits_when_empty(request.shape))
        if np.count_nonzero(suitable) < request.nodes:
            return
        # It gives up its progress for no more than a place in line, so it waits at least as long.
        patience = max(state.policy.immune_after_seconds, stranded.progress_at_risk(self._now))
        if (deadline := stranded.since + patience) > self._now:
            self._context.wake(deadline)
        else:
            gang.at_fault = stranded
            self._requeue(gang)

    def _move(self, gang: Gang, at_fault: Allocation) -> bool:
        """Requeue it if enough nodes have room for it now, and keep those for it."""
        request, room = at_fault.request, self._room_without(gang)
        slots = room.nonzero()[0]
        if len(slots) < request.nodes:
            return False
        own = self._state.nodes.mask_of(member.node.slot for member in gang.held)
        slots = slots[np.argsort(~own[slots], kind="stable")[: request.nodes]]
        gang.at_fault = at_fault
        self._requeue(gang)
        kept = Gathering(at_fault, slots, request.shape.on_node, self._now)
        self._state.gatherings.by_holder[gang] = kept
        return True

    def _room_without(self, gang: Gang) -> Mask:
        """The nodes on which it could start if it left its own."""
        state, members = self._state, gang.held
        request, own = members[0].request, state.gatherings.by_holder.pop(gang, None)
        held = [(a.node, a.shape.with_cores(0) if a.suspended else a.shape) for a in members]
        for node, shape in held:
            state.nodes.take(node, shape, -1)
        # It is not in line, so it has no claim to what is gathered for any other.
        room = state.nodes.fits_now(request.shape) & ~state.gatherings.slots()
        room = state.usable(request, room, self._now)
        for node, shape in held:
            state.nodes.take(node, shape)
        if own:
            state.gatherings.by_holder[gang] = own
        return room

    def _requeue(self, gang: Gang) -> None:
        self._state.gatherings.by_holder.pop(gang, None)
        for member in gang.held:
            self._context.requeue(member)
