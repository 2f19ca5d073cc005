"""This placement is the baseline, and takes any node with room."""

import numpy as np

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.model.nodes import Mask, NodeTable
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement import Choice


class Blind:
    def __init__(self, nodes: NodeTable, history: History, random: np.random.Generator) -> None:
        self._nodes = nodes
        self._random = random

    def begin_pass(self, now: float) -> None:
        pass

    def choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        slots = room.nonzero()[0]
        return Choice(self._nodes.at(int(slots[self._random.integers(len(slots))])))

    preview = choose
