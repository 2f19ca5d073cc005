"""These messages pass between srun and its runners, on each runner's standard input and output."""

import contextlib
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from slacktide._cli.streams import write_all
from slacktide._slurm.files import Facts
from slacktide._slurm.options import Given


class Share(NamedTuple):
    """A share is the part of a step that runs on one node."""

    node: str
    ranks: Sequence[int]
    # Positions among the job's GPUs there. None leaves the tasks all of them.
    gpus: Sequence[int] | None


class SlurmStep(NamedTuple):
    """This describes a whole step. It is the first message to a runner."""

    command: Sequence[str]
    given: Given
    env: Mapping[str, str]
    # Those of --export, which the node must leave as they are.
    assigned: Mapping[str, str]
    cwd: str
    facts: Facts
    append: bool
    shares: Sequence[Share]
    gpus_per_task: int
    limits: Mapping[str, int]
    umask: int

    @property
    def tasks(self) -> int:
        return sum(len(share.ranks) for share in self.shares)


class InputPiece(NamedTuple):
    """This is a piece of srun's standard input. An empty one is its end."""

    data: bytes


class InputWanted(NamedTuple):
    """A task has taken this many bytes of the input, which is all that has come."""

    taken: int


class OutputPiece(NamedTuple):
    """This is a piece of a task's output, for srun's descriptor `stream`."""

    stream: int
    data: bytes


class SignalRanks(NamedTuple):
    """This tells a runner to signal its tasks."""

    number: int


class Fence(NamedTuple):
    """Each node of `ranks` sends this when its tasks wait for the rest, and gets all the parts."""

    protocol: str
    ranks: tuple[int, ...]
    parts: Sequence[bytes]


class MpiBegun(NamedTuple):
    """A task has started MPI, so it cannot end without the others."""


class MpiAborted(NamedTuple):
    """A task has called MPI_Abort."""

    rank: int
    code: int


class RankEnded(NamedTuple):
    """A task has ended, and all its output was sent."""

    rank: int
    # Negative for a signal.
    status: int
    finalized_mpi: bool


class RunnerFailed(NamedTuple):
    """A runner could not start its tasks, or keep their output."""

    cause: str


class StepOver(NamedTuple):
    """All tasks have ended, so the runner may go."""


class StepChannel:
    """This is one end of the pipes to or from a runner. Both ends are processes of one job."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        """That the other end has gone shows as the end of its messages."""
        with self._lock, contextlib.suppress(BrokenPipeError):
            write_all(self._outgoing.fileno(), pickle.dumps(message))

    def __iter__(self) -> Iterator[object]:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._incoming)
