"""This module chooses a gang's nodes: steady ones, in one rack if that costs little."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from slacktide_scheduler.model.nodes import Mask, Node, NodeTable
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.model.work import Request, WeighedNode
from slacktide_scheduler.placement import Placement
from slacktide_scheduler.placement.matching import Matching

# What spanning racks is taken to cost a gang, as a part of its run time.
_SPREAD_COST = 0.05
_MEMBERS_SHOWN = 8


class GangChoice(NamedTuple):
    """These are the nodes that were picked for a gang."""

    nodes: list[Node]
    # That no shrink hits any member.
    chance: float | None
    candidates: tuple[WeighedNode, ...]


def choose(
    nodes: NodeTable, placement: Placement, request: Request, room: Mask, sought: Mask
) -> GangChoice:
    """`room` has enough nodes. Among equals it takes the `sought`, which few others could use."""
    if isinstance(placement, Matching):
        picked = steadiest(nodes, placement, request, room, sought)
        choices = [placement.settle_on(request, node) for node in picked]
    else:
        choices, room = [], room.copy()
        for _ in range(request.nodes):
            choices.append(placement.choose(request, room, None))
            room[choices[-1].node.slot] = False
    chances = [choice.chance for choice in choices if choice.chance is not None]
    return GangChoice(
        [choice.node for choice in choices],
        math.prod(chances) if chances else None,
        tuple(shown for choice in choices[:_MEMBERS_SHOWN] for shown in choice.candidates[:1]),
    )


def steadiest(
    nodes: NodeTable, placement: Matching, request: Request, room: Mask, sought: Mask
) -> list[Node]:
    slots, wanted = room.nonzero()[0], request.nodes
    if len(slots) == wanted:
        return nodes.at_each(slots)
    # A hit on any member costs the whole gang, so their losses add up.
    losses = placement.rough_losses(request, room, slots).round(1)
    free = nodes.at_each(slots)
    sizes = Counter(node.rack for node in free)
    # Where it must span racks, it takes the fewest.
    racks = {rack: place for place, (rack, _) in enumerate(sizes.most_common())}
    places = np.array([racks[node.rack] for node in free])
    ranked = np.lexsort((nodes.free[CORES][slots], ~sought[slots], places, losses)).tolist()
    by_rack = defaultdict(list)
    for position in ranked:
        by_rack[free[position].rack].append(position)
    options = [
        (losses[rack[:wanted]].sum(), len(rack), rack[:wanted])
        for rack in by_rack.values()
        if len(rack) >= wanted
    ]
    spread = losses[ranked[:wanted]].sum() + _SPREAD_COST * request.estimate
    _, _, best = min([*options, (spread, len(slots), ranked[:wanted])])
    return [free[position] for position in best]
