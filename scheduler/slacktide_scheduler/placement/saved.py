"""This module says where a task with a checkpoint can go on."""

from itertools import islice

from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.nodes import Mask, NodeTable, has_any
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement.locality import WINDOW, Match


def able_to_save(nodes: NodeTable, request: Request, among: Mask) -> Mask:
    """Those of these nodes that can save and restore the request's tasks."""
    return among & nodes.checkpoints if request.saving is Saving.PROCESS else among


def could_move_from(nodes: NodeTable, request: Request, room: Mask) -> bool:
    """Whether a task that starts on the preferred nodes in `room` will be able to move."""
    return request.can_move and has_any(able_to_save(nodes, request, room))


def restorers(nodes: NodeTable, request: Request, index: int, among: Mask) -> Mask:
    """Those that may restore one saved task."""
    able, refusals = able_to_save(nodes, request, among), _refusals(request, index)
    return able & ~nodes.named(refusals) if refusals else able


def restorers_of_any(nodes: NodeTable, request: Request, among: Mask) -> Mask:
    refusals = [_refusals(request, index) for index in islice(request.saved, WINDOW)]
    able, refused_all = able_to_save(nodes, request, among), frozenset.intersection(*refusals)
    return able & ~nodes.named(refused_all) if refused_all else able


def match_saved(nodes: NodeTable, request: Request, room: Mask) -> Match | None:
    """Pair a saved task with the nodes in `room` that may restore it."""
    for index in islice(request.saved, WINDOW):
        if has_any(allowed := restorers(nodes, request, index, room)):
            return Match(index, allowed, narrowed=True)
        if not _refusals(request, index):
            break
    return None


def _refusals(request: Request, index: int) -> frozenset[str]:
    return request.saved[index].unable.union(request.refusals.get(index, ()))
