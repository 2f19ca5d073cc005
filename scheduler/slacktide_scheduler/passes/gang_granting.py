"""This phase starts gangs: on all of their nodes at once, or on none."""

import numpy as np

from slacktide_scheduler.decisions import Grant, Ground
from slacktide_scheduler.model.nodes import Mask
from slacktide_scheduler.model.work import Gang, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.gang_gathering import gather
from slacktide_scheduler.passes.preemption import Preemptor
from slacktide_scheduler.placement import gangs
from slacktide_scheduler.placement.saved import match_saved
from slacktide_scheduler.waiting.gangs import is_short

# How many gangs a pass seeks a short turn for.
_SHORT_TURNS_TRIED = 16


class GangGranter:
    def __init__(self, context: PassContext, preemptor: Preemptor) -> None:
        self._context = context
        self._state = context.state
        self._now = context.now
        self._preemptor = preemptor

    def start(self, request: Request) -> bool:
        """Start one of its tasks in free room, or else by its priority or its queue's guarantee."""
        state = self._state
        room = state.nodes.fits_now(request.shape)
        if np.count_nonzero(room) >= request.nodes:
            room = state.usable(request, room, self._now)
            if np.count_nonzero(room) >= request.nodes:
                self._grant(request, room)
                return True
        return any(self._preempt(request, ground) for ground in self._preemptor.grounds(request))

    def give_short_turns(self) -> None:
        """Start short gangs that found no room on the nodes of much longer ones."""
        state, policy = self._state, self._state.policy
        firsts = [each for each in state.backlog.gangs.firsts(self._now) if is_short(each, policy)]
        for request in firsts[:_SHORT_TURNS_TRIED]:
            # It must be possible to end its turn.
            if request.job.queue.settings.preemptible and not state.limits(request):
                self._preempt(request, Ground.SHORT_TURN)

    def _preempt(self, request: Request, ground: Ground) -> bool:
        found = self._preemptor.gang_search(len(self._context.decisions)).for_start(request, ground)
        if found:
            self._context.decisions += self._preemptor.take(found.victims, request.job, ground)
            self._context.free_room.note_freed()
            self._context.wake(self._now)
            self._grant(request, found.nodes, has_preempted=True)
        elif ground is not Ground.SHORT_TURN:
            self._preemptor.note_none_found(request)
        return found is not None

    def _grant(self, request: Request, room: Mask, *, has_preempted: bool = False) -> None:
        state, now = self._state, self._now
        choice = gangs.choose(state.nodes, state.placement, request, room, state.gatherings.slots())
        members = state.allocations.grant(request, choice.nodes, now)
        Gang.of(members)
        saved = match_saved(state.nodes, request, state.nodes.open) if request.saved else None
        index = saved.index if saved else next(iter(request.inputs or ()), None)
        kept_seconds = 0.0 if index is None else request.drop_saved(index)
        for member in members:
            member.kept_seconds = kept_seconds
            if request.set_back_to is not None:
                member.preempted_seconds = now - request.set_back_to
            state.allocations.reassess(member, now)
        request.set_back_to = None
        if request.inputs is not None and index is not None:
            request.inputs.pop(index, None)
        self._context.decisions.append(
            Grant(members[0], index, False, choice.chance, choice.candidates)
        )
        request.note_placed(1, now)
        self._context.stop_keeping_room(request)
        state.backlog.refile(request.job, now)
        if state.gatherings.by_holder.pop(request, None) or has_preempted:
            gather(self._context)
            # What was kept for it may suit jobs that this pass has skipped.
            self._context.wake(now)
