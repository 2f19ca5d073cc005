"""This module keeps tasks off the nodes that will end before they do."""

import math

import numpy as np

from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.nodes import Mask, Node, NodeTable
from slacktide_scheduler.model.work import Request

# A task of unknown length is given this long, if any suitable node has that.
UNKNOWN_LENGTH_SECONDS = 3600.0


class NodeEnds:
    """These are the times at which some nodes will stop whatever still runs on them."""

    def __init__(self, nodes: NodeTable) -> None:
        self.by_node: dict[Node, float] = {}
        # The time of the latest pass or question.
        self.now = 0.0
        self._nodes = nodes
        self._column = np.zeros(0)

    def set(self, node: Node, at: float | None) -> None:
        if at is None:
            self.by_node.pop(node, None)
        else:
            self.by_node[node] = at
        if node.slot < len(self._column):
            self._column[node.slot] = math.inf if at is None else at

    def lasting(self, request: Request, among: Mask) -> Mask:
        """Leave out the nodes on which a task would neither finish nor be saved."""
        if not self.by_node or (request.can_move and request.saving is Saving.SELF):
            return among
        nodes = self._nodes
        lasts = self._lasting_for(request.estimate)
        if not request.estimate_known:
            safer = lasts & self._lasting_for(UNKNOWN_LENGTH_SECONDS)
            suitable = np.count_nonzero(safer & nodes.fits_when_empty(request.shape))
            # Where it has no choice it may as well try, unless it has only one try.
            if request.at_most_once or suitable >= request.nodes:
                lasts = safer
        return among & (lasts | nodes.checkpoints if request.can_move else lasts)

    def may_spare_its_like(self, request: Request) -> bool:
        """Whether a node with room that it may not use could take a task of the same demand."""
        if not self.by_node:
            return False
        room = self._nodes.fits_now(request.shape)
        if request.saving is Saving.NONE:
            room = room & self._lasting_for(request.demand.least_seconds)
        return bool((room & ~self.lasting(request, room)).any())

    def _lasting_for(self, seconds: float) -> Mask:
        if len(self._column) < len(self._nodes):
            self._column = np.full(len(self._nodes), math.inf)
            self._column[[node.slot for node in self.by_node]] = list(self.by_node.values())
        return self._column >= self.now + seconds
