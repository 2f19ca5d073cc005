"""Holds what the two ways of starting MPI, PMI and PMIx, need of a runner."""

import collections
import threading
from collections.abc import Callable, Iterable, Sequence

from slacktide._slurm.steps.messages import Fence, MpiAborted, MpiBegun, StepChannel

Answer = Callable[[Sequence[bytes]], object]


class MpiExchange:
    """This joins the MPI libraries of one node's tasks to those on the step's other nodes."""

    def __init__(self, channel: StepChannel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._waiting: dict[object, collections.deque[Answer]] = {}
        self.finalized: set[int] = set()

    def begin(self, rank: int) -> None:
        self.finalized.discard(rank)
        self._channel.send(MpiBegun())

    def abort(self, rank: int, code: int) -> None:
        self._channel.send(MpiAborted(rank, code))

    def fence(self, protocol: str, ranks: Iterable[int], part: bytes, answer: Answer) -> None:
        """`answer` gets the part of every node, once all have sent theirs."""
        fence = Fence(protocol, tuple(ranks), [part])
        with self._lock:
            self._waiting.setdefault(fence[:2], collections.deque()).append(answer)
        self._channel.send(fence)

    def on_fence(self, fence: Fence) -> None:
        with self._lock:
            answer = self._waiting[fence[:2]].popleft()
        answer(fence.parts)
