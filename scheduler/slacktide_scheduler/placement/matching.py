"""Matching sends each task to the node where it should finish first, given the risk there."""

import math
from abc import ABC, abstractmethod
from bisect import insort
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.forecast.shrink_rates import Floats
from slacktide_scheduler.forecast.timeline import Timelines
from slacktide_scheduler.model.nodes import Column, Mask, Node, NodeTable
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.model.work import Request, WeighedNode
from slacktide_scheduler.placement import Choice, Run
from slacktide_scheduler.placement.saved import could_move_from

# All nodes are sifted at once by a rough score, and only so many are then weighed one by one.
_SHORTLIST = 8
_BUSY_SHORTLIST = 16
# On a very large cluster, about so many nodes are sifted, and different ones each time.
_SAMPLE = 512
# A rough choice is made from a sample of at least so many nodes, and so many for each task.
_ROUGH_SAMPLE, _SAMPLE_PER_TASK = 128, 16
_MOST_OF_A_RUN_ON_A_NODE = 16
_SIBLINGS = np.arange(_MOST_OF_A_RUN_ON_A_NODE)
_CANDIDATES_SHOWN = 3
# No task waits to gain less than this.
_LEAST_GAIN_SECONDS = 1.0


@dataclass(slots=True)
class Risk:
    # The chance that no shrink hits the task.
    chance: float
    # How much later shrinks are expected to make it end.
    loss_seconds: float
    # The part of that loss which its job would not have had anyway.
    share: float = 1.0


class _NodeOption(NamedTuple):
    cost: float
    slot: int
    # The node's free millicores when it was weighed.
    free: int
    loss_seconds: float
    shown: WeighedNode


@dataclass(slots=True)
class _Shortlist:
    """These are the best places for one request, cheapest first. They serve several tasks."""

    request: Request
    nodes_with_room: int
    caution: float
    uses_left: int
    free: list[_NodeOption] = field(default_factory=list)
    busy: list[_NodeOption] = field(default_factory=list)
    # The waits and slots of busy nodes yet to be weighed. None until waiting is worth a look.
    openings: list[tuple[float, int]] | None = None
    # The last task went here, so the node is off the lists until it is weighed again.
    taken: Node | None = None


class Matching(ABC):
    """This placement weighs nodes by risk. Each subclass is one model of that risk."""

    # Among free nodes that are within this of the best, a task takes the least safe.
    tie_seconds: ClassVar[float] = 0.0

    def __init__(self, nodes: NodeTable, history: History, random: np.random.Generator) -> None:
        self._nodes = nodes
        self._history = history
        self._random = random
        self._now = 0.0
        self._timelines = Timelines(nodes, self._now)
        self._shortlist: _Shortlist | None = None
        # How long a move would take the task that is being placed. None if it could not move.
        self._move_seconds: float | None = None
        self._unmovable_placed_at = -math.inf

    @abstractmethod
    def _risk(self, node: Node, request: Request, wait: float) -> Risk: ...

    @abstractmethod
    def _rough_losses(self, slots: Column, request: Request, siblings: Column | int = 0) -> Floats:
        """Near enough to `_risk` to choose a shortlist by. `siblings` start there just before."""

    @abstractmethod
    def _rough_chances(self, losses: Floats, request: Request) -> Floats: ...

    def _rough_shares(self, siblings: Column) -> Floats | float:
        return 1.0

    def _caution(self, request: Request) -> float:
        """How many seconds of waiting one second of expected loss is worth."""
        return 1.0

    def _shortlist_size(self, request: Request, nodes_with_room: int) -> int:
        return _SHORTLIST

    def _may_wait(self, request: Request) -> bool:
        return True

    def begin_pass(self, now: float) -> None:
        self._now = now
        self._timelines = Timelines(self._nodes, now)
        self._shortlist = None

    def choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        self._take_up(request, room)
        shortlist = self._carry_on(request, room, busy) or self._draw_up(request, room)
        option = self._best(shortlist, room, busy)
        if option.free != self._nodes.free[CORES].item(option.slot) or not (
            room[option.slot] or option.shown.wait_seconds
        ):
            shortlist = self._draw_up(request, room)
            option = self._best(shortlist, room, busy)
        choice = self._choice(shortlist, option)
        if choice.wait:
            shortlist.busy.remove(option)
            self._timelines.book(choice.node, request, option.shown.wait_seconds)
        else:
            shortlist.free.remove(option)
            self._timelines.start(choice.node, request)
        shortlist.taken = choice.node
        shortlist.uses_left -= 1
        self._shortlist = shortlist
        return choice

    def preview(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        self._take_up(request, room)
        shortlist = self._draw_up(request, room)
        return self._choice(shortlist, self._best(shortlist, room, busy))

    def choose_roughly(self, request: Request, room: Mask, count: int) -> Run:
        """Free places for up to `count` tasks at once, by the rough score alone."""
        self._take_up(request, room)
        slots = self._sample(room.nonzero()[0], max(_ROUGH_SAMPLE, count * _SAMPLE_PER_TASK))
        if count == 1:
            losses = self._rough_losses(slots, request)
            tie = losses.item(losses.argmin()) + self._tie(request) / self._caution(request)
            best = int(np.where(losses <= tie, losses, -1.0).argmax())
            return self._run(request, slots[best : best + 1], losses[best : best + 1])
        if len(slots) > count:
            costs = self._rough_losses(slots, request) * self._caution(request)
            slots = _least(slots, self._ranks(costs, request), count)
        return self._run(request, *self._best_places(slots, request, count))

    def rough_losses(self, request: Request, room: Mask, slots: Column) -> Floats:
        self._take_up(request, room)
        return self._rough_losses(slots, request)

    def settle_on(self, request: Request, node: Node) -> Choice:
        """Weigh a node that has been chosen already, and expect a task to start there."""
        risk = self._risk(node, request, 0.0)
        chance, loss = risk.chance, risk.loss_seconds
        self._timelines.start(node, request)
        shown = WeighedNode(node.name, chance, 0.0, request.estimate + loss)
        return Choice(node, False, chance, (shown,), loss)

    def _take_up(self, request: Request, room: Mask) -> None:
        moves = could_move_from(self._nodes, request, room)
        self._move_seconds = self._history.move_seconds(request) if moves else None
        if not moves:
            self._unmovable_placed_at = self._now

    def _run(self, request: Request, slots: Column, losses: Floats) -> Run:
        nodes, estimate = self._nodes.at_each(slots), request.estimate
        chances, seconds = self._rough_chances(losses, request).tolist(), losses.tolist()
        # A named tuple's own constructor takes three times as long.
        shown = [
            (tuple.__new__(WeighedNode, (node.name, chance, 0.0, estimate + loss)),)
            for node, chance, loss in zip(nodes, chances, seconds, strict=True)
        ]
        return Run(nodes, chances, shown, seconds)

    def _best_places(self, slots: Column, request: Request, count: int) -> tuple[Column, Floats]:
        """The slots for `count` tasks, one for each task, and the loss at each."""
        places = self._nodes.places(slots, request.shape)
        rows, siblings = (places[:, None] > _SIBLINGS).nonzero()
        slots = slots.take(rows)
        losses = self._rough_losses(slots, request, siblings)
        if len(slots) <= count:
            return slots, losses
        costs = losses * self._rough_shares(siblings) * self._caution(request)
        best = _least(np.arange(len(slots)), self._ranks(costs, request), count)
        return slots[best], losses[best]

    def _carry_on(self, request: Request, room: Mask, busy: Mask | None) -> _Shortlist | None:
        shortlist = self._shortlist
        if not (shortlist and shortlist.request is request and shortlist.uses_left):
            return None
        if np.count_nonzero(room) > shortlist.nodes_with_room:
            return None
        if (node := shortlist.taken) and room[node.slot]:
            insort(shortlist.free, self._weigh(shortlist, node, 0.0))
        elif node and busy is not None and busy[node.slot]:
            self._note_opening(shortlist, node)
        return shortlist if shortlist.free else None

    def _draw_up(self, request: Request, room: Mask) -> _Shortlist:
        slots = room.nonzero()[0]
        size = self._shortlist_size(request, len(slots))
        shortlist = _Shortlist(request, len(slots), self._caution(request), uses_left=size)
        if len(slots) > size:
            slots = self._sample(slots, _SAMPLE)
            costs = self._rough_losses(slots, request) * shortlist.caution
            slots = _least(slots, self._ranks(costs, request), size)
        shortlist.free = [self._weigh(shortlist, node, 0.0) for node in self._nodes.at_each(slots)]
        shortlist.free.sort()
        return shortlist

    def _ranks(self, costs: Floats, request: Request) -> Floats:
        """Least for those that tie with the best, and among them for the least safe."""
        return np.where(costs <= costs.item(costs.argmin()) + self._tie(request), -costs, costs)

    def _sample(self, slots: Column, size: int) -> Column:
        step = len(slots) // size
        return slots[int(self._random.random() * step) :: step] if step > 1 else slots

    def _best(self, shortlist: _Shortlist, room: Mask, busy: Mask | None) -> _NodeOption:
        request, best = shortlist.request, shortlist.free[0]
        tie = self._tie(request)
        to_beat = best.cost - max(tie, _LEAST_GAIN_SECONDS)
        may_gain = to_beat > 0 and self._may_wait(request)
        if may_gain and busy is not None and (better := self._best_busy(shortlist, busy, to_beat)):
            return better
        within = best.cost + tie
        for option in shortlist.free:
            if best.cost < option.cost <= within:
                best = option
        return best

    def _best_busy(self, shortlist: _Shortlist, busy: Mask, to_beat: float) -> _NodeOption | None:
        if shortlist.openings is None:
            shortlist.openings = []
            slots = self._sample(busy.nonzero()[0], _SAMPLE)
            if len(slots) > _BUSY_SHORTLIST:
                slots = _least(slots, self._rough_losses(slots, shortlist.request), _BUSY_SHORTLIST)
            for node in self._nodes.at_each(slots):
                self._note_opening(shortlist, node)
        openings, options = shortlist.openings, shortlist.busy
        # A place costs at least its wait, so the later ones need not be weighed.
        while openings and openings[0][0] < min(to_beat, options[0].cost if options else to_beat):
            wait, slot = openings.pop(0)
            insort(options, self._weigh(shortlist, self._nodes.at(slot), wait))
        return next((each for each in options if each.cost < to_beat and busy[each.slot]), None)

    def _tie(self, request: Request) -> float:
        # A task of unknown length may well be long, so it takes the safest place.
        return self.tie_seconds if request.estimate_known else 0.0

    def _note_opening(self, shortlist: _Shortlist, node: Node) -> None:
        if shortlist.openings is not None:
            wait = self._timelines.wait(node, shortlist.request.shape.on_node)
            if 0 < wait <= shortlist.request.estimate:
                insort(shortlist.openings, (wait, node.slot))

    def _weigh(self, shortlist: _Shortlist, node: Node, wait: float) -> _NodeOption:
        request = shortlist.request
        risk = self._risk(node, request, wait)
        loss, free = risk.loss_seconds, self._nodes.free_cores(node)
        cost, seconds = wait + shortlist.caution * risk.share * loss, wait + request.estimate + loss
        shown = tuple.__new__(WeighedNode, (node.name, risk.chance, wait, seconds))
        return tuple.__new__(_NodeOption, (cost, node.slot, free, loss, shown))

    def _choice(self, shortlist: _Shortlist, chosen: _NodeOption) -> Choice:
        # The best free node is always shown, since it is what a task that waits has passed up.
        rivals = shortlist.free[:_CANDIDATES_SHOWN] + shortlist.busy[:1]
        shown = (chosen.shown, *[rival.shown for rival in rivals if rival is not chosen])
        node, waits = self._nodes.at(chosen.slot), chosen.shown.wait_seconds > 0
        return Choice(node, waits, chosen.shown.chance, shown, chosen.loss_seconds)


def _least(slots: Column, scores: Floats, count: int) -> Column:
    return slots[scores.argpartition(count)[:count]] if len(slots) > count else slots
