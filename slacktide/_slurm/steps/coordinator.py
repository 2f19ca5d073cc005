"""Follows a step of several tasks: passes on its streams and signals, and decides how it ends."""

import collections
import contextlib
import errno
import os
import queue
import select
import signal
import threading
import time
from typing import NamedTuple

from slacktide._cli.streams import write_all
from slacktide._slurm import files
from slacktide._slurm.options import warn
from slacktide._slurm.steps import task
from slacktide._slurm.steps.links import RunnerLink, start_runner
from slacktide._slurm.steps.messages import (
    Fence,
    InputPiece,
    InputWanted,
    MpiAborted,
    MpiBegun,
    OutputPiece,
    RankEnded,
    RunnerFailed,
    SignalRanks,
    SlurmStep,
    StepOver,
)
from slacktide._slurm.steps.plan import number
from slacktide._slurm.steps.runner import PIECE_BYTES, in_background
from slacktide.errors import InvalidInput

_FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
_INPUT_AHEAD_BYTES = 2**20
# As Slurm's KillWait: the time between SIGTERM and SIGKILL at a step's time limit.
_KILL_WAIT_SECONDS = 30


class _Gone(NamedTuple):
    cause: object


class StepCoordinator:
    """The main thread takes every decision. Others only copy streams, and queue events for it."""

    def __init__(self, step: SlurmStep, time_limit_seconds: float | None) -> None:
        self._step = step
        self._node_of = {rank: share.node for share in step.shares for rank in share.ranks}
        self._events: queue.SimpleQueue[tuple[str, object]] = queue.SimpleQueue()
        self._links: dict[str, RunnerLink] = {}
        self._output_lock = threading.Lock()
        self._input_wanted = threading.Condition()
        self._input_taken = -_INPUT_AHEAD_BYTES
        self._fences: dict[object, dict[str, collections.deque[bytes]]] = {}
        self._ended: dict[int, RankEnded] = {}
        self._gone: set[str] = set()
        self._uses_mpi = False
        # The first task to have ended without finishing MPI, whether or not any had begun it.
        self._left_early: int | None = None
        # The exit code, once we have stopped the tasks ourselves.
        self._verdict: int | None = None
        self._sent: set[int] = set()
        # Why the step could not be served, which is no fault of its tasks.
        self._failure = ""
        # These count the time that the job was not suspended.
        self._seconds = 0.0
        self._alarms: dict[int, tuple[float, str]] = {}
        if time_limit_seconds:
            cause = "the step has reached its time limit"
            self._alarms[signal.SIGTERM] = time_limit_seconds, cause
            self._alarms[signal.SIGKILL] = time_limit_seconds + _KILL_WAIT_SECONDS, cause

    def run(self) -> int:
        """Returns the highest exit code of the tasks."""
        self._start()
        before = time.monotonic()
        while len(self._gone) < len(self._links):
            with contextlib.suppress(queue.Empty):
                self._handle(*self._events.get(timeout=1))
            self._seconds += min(-before + (before := time.monotonic()), 2)
            for signal_number, (due, cause) in list(self._alarms.items()):
                if self._seconds >= due:
                    del self._alarms[signal_number]
                    self._stop(cause, 128 + signal_number, signal_number)
        if self._failure:
            raise InvalidInput(self._failure)
        return self._verdict or max(map(_exit_code, self._ended.values()))

    def _start(self) -> None:
        step = self._step
        os.chdir(step.cwd)
        errors = os.dup(2)
        for option in task.STREAMS:
            is_shared = not files.differs_by_task(step.given.get(option, ""))
            if is_shared and (path := task.path_of(step, option, 0, os.environ)):
                task.redirect(option, path, append=step.append)
        # What srun itself says does not go into the tasks' files.
        self._streams = {1: 1, 2: os.dup(2)}
        os.dup2(errors, 2)
        for forwarded in _FORWARDED:
            if signal.getsignal(forwarded) != signal.SIG_IGN:
                signal.signal(forwarded, lambda n, _: self._events.put(("", SignalRanks(n))))
        self._links = {share.node: start_runner(share.node) for share in step.shares}
        for node, link in self._links.items():
            in_background(self._listen, node, link)
        self._tell_all(step)
        in_background(self._pass_on_input)

    def _listen(self, node: str, link: RunnerLink) -> None:
        for message in link.channel:
            match message:
                case OutputPiece(stream, data):
                    try:
                        with self._output_lock:
                            write_all(self._streams[stream], data)
                    except OSError as error:
                        self._events.put((node, error))
                case InputWanted(taken):
                    with self._input_wanted:
                        self._input_taken = max(self._input_taken, taken)
                        self._input_wanted.notify()
                case _:
                    self._events.put((node, message))
        self._events.put((node, _Gone(link.wait())))

    def _pass_on_input(self) -> None:
        """A little ahead of the task that has read most."""
        sent, data = 0, b"-"
        while data:
            with self._input_wanted:
                while sent >= self._input_taken + _INPUT_AHEAD_BYTES:
                    self._input_wanted.wait()
            try:
                data = _read_input()
            except OSError as error:
                # To end the input here would pass off a part as the whole.
                self._events.put(("", RunnerFailed(f"cannot read the input: {error.strerror}")))
                return
            sent += len(data)
            self._tell_all(InputPiece(data))

    def _handle(self, node: str, event: object) -> None:
        match event:
            case SignalRanks():
                self._tell_all(event)
            case Fence():
                self._gather(node, event)
            case MpiBegun():
                self._uses_mpi = True
            case MpiAborted(rank, code):
                self._stop(f"task {rank} called MPI_Abort", code % 256 or 1)
            case RankEnded():
                self._on_end(node, event)
            case BrokenPipeError():
                self._stop("", 128 + signal.SIGPIPE)
            case OSError():
                self._stop(f"cannot write the tasks' output: {event.strerror}", 1)
            case RunnerFailed(cause):
                self._fail(f"{node}: {cause}" if node else cause)
            case _Gone(cause):
                self._gone.add(node)
                if node in (at for rank, at in self._node_of.items() if rank not in self._ended):
                    self._fail(f"{node}: the tasks there were lost. {cause or ''}".strip())
        if self._uses_mpi and self._left_early is not None:
            code = _exit_code(self._ended[self._left_early]) or 1
            self._stop(f"task {self._left_early} ended without MPI_Finalize", code)

    def _gather(self, node: str, fence: Fence) -> None:
        waiting = self._fences.setdefault(fence[:2], {})
        waiting.setdefault(node, collections.deque()).extend(fence.parts)
        nodes = {self._node_of[rank] for rank in fence.ranks}
        if all(waiting.get(each) for each in nodes):
            whole = fence._replace(parts=[waiting[each].popleft() for each in sorted(nodes)])
            for each in nodes:
                self._links[each].channel.send(whole)

    def _on_end(self, node: str, ended: RankEnded) -> None:
        given, code = self._step.given, _exit_code(ended)
        self._ended[ended.rank] = ended
        if code and not self._verdict:
            how = signal.strsignal(code - 128) if ended.status < 0 else None
            warn([f"{node}: task {ended.rank}: {how or f'Exited with exit code {code}'}"], "error")
        if not ended.finalized_mpi and self._left_early is None:
            self._left_early = ended.rank
        if len(self._ended) == self._step.tasks:
            self._tell_all(StepOver())
        elif code and given.get("kill-on-bad-exit", "0") != "0":
            self._stop(f"task {ended.rank} failed", code)
        elif len(self._ended) == 1 and (seconds := number(given, "wait", 0)):
            self._alarms[signal.SIGKILL] = self._seconds + seconds, "the time of --wait is up"

    def _stop(self, cause: str, code: int, signal_number: int = signal.SIGKILL) -> None:
        if signal_number in self._sent:
            return
        if cause and not self._verdict:
            warn([f"{cause}, so the step's tasks are stopped"], "error")
        self._verdict = self._verdict or code
        self._sent.add(signal_number)
        self._tell_all(SignalRanks(signal_number))

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        self._tell_all(StepOver())

    def _tell_all(self, message: object) -> None:
        for link in self._links.values():
            link.channel.send(message)


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, PIECE_BYTES)
        except BlockingIOError:
            # Whoever shares it may have made it non-blocking.
            select.select([0], [], [])
        except OSError as error:
            # This is how nohup takes a terminal away.
            if error.errno == errno.EBADF:
                return b""
            raise


def _exit_code(ended: RankEnded) -> int:
    return 128 - ended.status if ended.status < 0 else ended.status
