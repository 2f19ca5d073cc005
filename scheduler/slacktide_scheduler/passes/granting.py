"""This phase finds a place for a request whose turn has come."""

import enum
from collections.abc import Sequence
from itertools import repeat

from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.model.nodes import Mask, has_any
from slacktide_scheduler.model.queues import Limit, Queue
from slacktide_scheduler.model.resources import CORES, Shape
from slacktide_scheduler.model.work import NORMAL_PRIORITY, BetterNodeWait, InputWait, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.gang_gathering import gather
from slacktide_scheduler.passes.gang_granting import GangGranter
from slacktide_scheduler.passes.preemption import Preemptor
from slacktide_scheduler.passes.shortcut_placement import PlacementShortcut
from slacktide_scheduler.passes.shortcut_sizes import SizeShortcut
from slacktide_scheduler.placement import Run
from slacktide_scheduler.placement.locality import Match
from slacktide_scheduler.placement.saved import could_move_from, match_saved

# Only so many tasks of a request may wait for better nodes. The rest take what is free.
_MAX_BOOKINGS = 256


class TurnResult(enum.Enum):
    GRANTED = enum.auto()
    DELAYED = enum.auto()
    SKIPPED = enum.auto()
    # Skipped, for a reason that holds for all later jobs of its kind.
    BLOCKED = enum.auto()


class Granter:
    def __init__(self, context: PassContext, preemptor: Preemptor, sizes: SizeShortcut) -> None:
        self.grants = 0
        # Requests that the pass is done with.
        self.tried: set[Request] = set()
        # The queues and users that are at a limit.
        self.closed_lines: set[tuple[Queue, str]] = set()
        self._context = context
        self._state = context.state
        self._now = context.now
        self._preemptor = preemptor
        self._sizes = sizes
        self._placement_shortcut = PlacementShortcut(context.state)
        self._bookings: dict[Request, int] = {}
        self._no_room: set[Shape] = set()

    def serve(self, request: Request) -> TurnResult:
        """Start one of its tasks or, on a large cluster, a run of them."""
        state, context, job, now = self._state, self._context, request.job, self._now
        limits = state.limits(request)
        if limits:
            context.hold_back(request, limits)
            if job.starved:
                state.limit_reservations.keep(request, limits)
            if self._shuts_out_every_task(request, limits):
                self.closed_lines.add((job.queue, job.user))
        elif request.nodes > 1:
            if GangGranter(context, self._preemptor).start(request):
                self.grants += request.nodes
                self._no_room.clear()
                return TurnResult.GRANTED
        elif (room := self._room_for(request)) is not None:
            match = state.match(request, room, now)
            if isinstance(match, Match):
                return self._place(request, match)
            context.drop_reservation(request)
            return self._delay(request, match) if match else TurnResult.SKIPPED
        if request.nodes == 1:
            if self._preempt_for(request, limits):
                return TurnResult.GRANTED
            if not limits and state.nodes.most_free_cores():
                self._reserve(request)
        return (
            TurnResult.BLOCKED if self._stands_for_its_kind(request, limits) else TurnResult.SKIPPED
        )

    def serve_on(self, request: Request, room: Mask) -> bool:
        """Start one of its tasks on one of these nodes, whoever has reserved it."""
        state = self._state
        room = state.beside_gangs(request, state.willing(request, room), self._now)
        if request.nodes > 1 or state.limits(request) or not has_any(room):
            return False
        match = state.match(request, room, self._now)
        if not isinstance(match, Match):
            return False
        self._grant(request, match, Run.of(state.placement.choose(request, match.nodes, None)))
        return True

    def _reserve(self, request: Request) -> None:
        state = self._state
        if (request.shape.exclusive or state.ends.by_node) and (
            own := state.reservations.starts.get(request)
        ):
            reserved = state.ends.lasting(request, state.nodes.mask_of([own.node.slot]))
            if not has_any(state.affordable(request, reserved)):
                self._context.drop_reservation(request)
        if state.reservations.may_reserve(request, self._now):
            usable = state.willing(request, state.nodes.fits_when_empty(request.shape))
            usable = state.gatherings.not_kept_against(request, usable, self._now)
            if state.reservations.reserve_start(request, usable, self._now):
                self._context.wake(self._now)

    def _shuts_out_every_task(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether these limits would stop even the narrowest task of its user in its queue."""
        state = self._state
        charged = state.nodes.least_charged(request.shape).millicores * request.nodes
        wider_by = charged - state.backlog.narrowest()
        return (
            any(x.resource == CORES and x.excess > wider_by and not x.kept_for for x in limits)
            and not self._preemptor.is_wanted()
            # A holder must have its turn, to give up the node that it cannot use.
            and all(h.job.queue is not request.job.queue for h in state.reservations.by_holder)
        )

    def _stands_for_its_kind(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether a request that found no place shows that later ones of its demand find none."""
        reservations, shape = self._state.reservations, request.shape
        if request.refusals or request.saved or request in self._bookings:
            return False
        if reservations.has_untried_holder(shape, self.tried):
            return False
        gatherings = self._state.gatherings
        if gatherings.by_holder and gatherings.may_spare_its_like(request, self.tried, self._now):
            return False
        if not limits and self._state.ends.may_spare_its_like(request):
            return False
        no_room = (
            limits
            or shape.millicores > self._state.nodes.most_free_cores()
            or shape in self._no_room
        )
        no_room = no_room or self._sizes.applies_to(request.job.queue)
        if no_room and not self._preemptor.has_right(request, limits):
            return True
        return not reservations.is_nearly_short_enough(request, self._now)

    def _room_for(self, request: Request) -> Mask | None:
        shape, nodes = request.shape, self._state.nodes
        if shape in self._no_room:
            return None
        # The size short cut has already left such jobs out.
        if not nodes.shortcuts.skips_sizes and shape.millicores > nodes.most_free_cores():
            return None
        fits = nodes.fits_now(shape)
        if not has_any(fits):
            self._no_room.add(shape)
            return None
        room = self._sizes.usable(request, fits, self._now)
        return room if room is fits or has_any(room) else None

    def _delay(self, request: Request, wait: InputWait) -> TurnResult:
        request.input_wait = wait
        self._context.wake(wait.until)
        return TurnResult.DELAYED

    def _place(self, request: Request, match: Match) -> TurnResult:
        """Each task in turn takes a free node or books a busy one, until one takes a free node."""
        while (left := request.count - self._bookings.get(request, 0)) > 0:
            if run := self._placement_shortcut.choose(request, match, left):
                self._grant(request, match, run)
                return TurnResult.GRANTED
            busy = None if match.narrowed else self._worth_waiting_for(request, match.nodes)
            choice = self._state.placement.choose(request, match.nodes, busy)
            if not choice.wait:
                self._grant(request, match, Run.of(choice))
                return TurnResult.GRANTED
            since = request.better_node_wait.since if request.better_node_wait else self._now
            request.better_node_wait = BetterNodeWait(since, choice.node.name, choice.candidates)
            self._bookings[request] = self._bookings.get(request, 0) + 1
            self._context.wake(since + request.estimate)
        return TurnResult.SKIPPED

    def _worth_waiting_for(self, request: Request, room: Mask) -> Mask | None:
        state, wait = self._state, request.better_node_wait
        if (
            request.job.priority > NORMAL_PRIORITY
            or could_move_from(state.nodes, request, room)
            or request.count > _MAX_BOOKINGS
            or len(state.nodes.by_name) == 1
            or request in state.reservations.by_holder
            or (wait and self._now >= wait.since + request.estimate)
        ):
            return None
        return self._sizes.usable(
            request, state.nodes.fits_when_empty(request.shape) & ~room, self._now
        )

    def _grant(self, request: Request, match: Match, run: Run) -> None:
        state, now = self._state, self._now
        granted = state.allocations.grant(request, run.nodes, now)
        job = request.job
        # No job that began to wait within the last step of ageing can be starved yet.
        granted[0].ahead_of = (
            job.waiting_since if job.starved else now - state.policy.age_after_seconds
        )
        if request.set_back_to is not None:
            granted[0].preempted_seconds = now - request.set_back_to
            request.set_back_to = None
        if request.saved and match.index is not None:
            granted[0].kept_seconds = request.drop_saved(match.index)
            state.allocations.reassess(granted[0], now)
        index, local = repeat(match.index), repeat(match.local)
        self._context.decisions += map(Grant, granted, index, local, run.chances, run.candidates)
        self.grants += len(granted)
        request.note_placed(len(granted), now)
        if request.inputs is not None and match.index is not None:
            request.inputs.pop(match.index, None)
        if match.local:
            request.input_wait = None
        self._context.stop_keeping_room(request)
        state.backlog.note_start(request, now)

    def _preempt_for(self, request: Request, limits: Sequence[Limit]) -> bool:
        state = self._state
        index = None
        if request.inputs and request.unsaved:
            index = next((each for each in request.inputs if each not in request.saved), None)
        made = request not in self._bookings and self._preemptor.make_room(request, index, limits)
        if not made:
            return False
        node, victims = made
        self._context.decisions += victims
        # The victims may leave room to spare for jobs that this pass has skipped.
        self._no_room.clear()
        self._context.free_room.note_freed()
        self._context.wake(self._now)
        room = state.nodes.mask_of([node.slot])
        match = match_saved(state.nodes, request, room) or Match(index, room)
        self._grant(request, match, Run.of(state.placement.choose(request, room, None)))
        if state.allocations.suspended.gangs:
            gather(self._context)
        return True
