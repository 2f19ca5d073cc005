"""A runner is the parent of a step's tasks on one node, and speaks for them to srun.

It leads the process group of its tasks, and ends that group when srun goes.
"""

import base64
import contextlib
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, cast

from slacktide._cli.streams import write_all
from slacktide._slurm import files
from slacktide._slurm.steps import task
from slacktide._slurm.steps.messages import (
    Fence,
    InputPiece,
    InputWanted,
    OutputPiece,
    RankEnded,
    RunnerFailed,
    SignalRanks,
    SlurmStep,
    StepChannel,
    StepOver,
)
from slacktide._slurm.steps.mpi import MpiExchange
from slacktide._slurm.steps.pmi import PmiServer
from slacktide._slurm.steps.pmix import PmixServer
from slacktide.errors import SlacktideError

# A step with a terminal comes in this variable, since its standard input is the user's.
STEP_VARIABLE = "SLACKTIDE_SLURM_STEP"
PIECE_BYTES = 2**16
# How long what a task left running may keep its output open.
_LINGER_SECONDS = 2.0
_FOR_THE_TASKS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
# With no server, each rank would take itself for the only one. This stops them.
_NO_OPEN_MPI = {"OMPI_MCA_pml": "srun-found-no-libpmix-4.2-so-use-mpirun"}
_OPEN_MPI_FAILED = b"An error occurred in MPI_Init"
_USE_MPIRUN = b"srun: error: this node has no libpmix from 4.2 on, so start Open MPI with mpirun\n"
# Only a shell that becomes the task knows its process id in time.
_WITH_ITS_PID = ("/bin/bash", "-pc", 'SLURM_TASK_PID=$$ exec -- "$@"', "srun")


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class _Input:
    """This keeps srun's input in a file, so that a task that does not read holds up no other."""

    def __init__(self, channel: StepChannel, folder: str) -> None:
        self._channel = channel
        self._file = os.open(os.path.join(folder, "input"), os.O_RDWR | os.O_CREAT, 0o600)
        self._changed = threading.Condition()
        self._size, self._ended = 0, False

    def add(self, data: bytes) -> None:
        with open(self._file, "ab", closefd=False) as file:
            file.write(data)
        with self._changed:
            self._size += len(data)
            self._ended = not data
            self._changed.notify_all()

    def feed(self, pipe: IO[bytes]) -> None:
        taken = 0
        with contextlib.suppress(BrokenPipeError), pipe:
            while data := self._after(taken):
                pipe.write(data)
                pipe.flush()
                taken += len(data)

    def _after(self, taken: int) -> bytes:
        if taken == self._size:
            self._channel.send(InputWanted(taken))
        with self._changed:
            self._changed.wait_for(lambda: self._size > taken or self._ended)
            return os.pread(self._file, min(PIECE_BYTES, self._size - taken), taken)


class _Runner:
    def __init__(self, step: SlurmStep, channel: StepChannel, folder: str) -> None:
        self._step, self._channel, self._folder = step, channel, folder
        self._share = task.own_share(step)
        self._input = _Input(channel, folder)
        self._exchange = MpiExchange(channel)
        self._pmi = PmiServer(step, self._share, self._exchange)
        self._pmix: PmixServer | None = None
        self._opened: dict[str, int] = {}
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        with contextlib.suppress(OSError):
            self._pmix = PmixServer(self._step, self._share, self._exchange, self._folder)
        task.enter(self._step)
        for rank in self._share.ranks:
            self._start(rank)

    def obey(self, message: object) -> None:
        match message:
            case InputPiece(data):
                self._input.add(data)
            case Fence():
                self._exchange.on_fence(message)
            case SignalRanks(signal.SIGKILL):
                for process in self.processes:
                    process.kill()
            case SignalRanks(number):
                os.killpg(0, number)

    def _start(self, rank: int) -> None:
        step = self._step
        env = task.task_environment(step, self._share, rank)
        link, pmi_variables = self._pmi.connect(rank)
        env |= pmi_variables | (self._pmix.connect(rank) if self._pmix else _NO_OPEN_MPI)
        stdin, stdout, stderr = (self._own_file(option, rank, env) for option in task.STREAMS)
        if stderr is None and not files.named(step.given, "error", step.facts):
            stderr = stdout
        if stdin is None and not self._is_heard("input", rank):
            stdin = subprocess.DEVNULL
        with link:
            process = subprocess.Popen(
                [*_WITH_ITS_PID, *step.command],
                env=env,
                stdin=subprocess.PIPE if stdin is None else stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[link.fileno()],
            )
        self.processes.append(process)
        if process.stdin:
            in_background(self._input.feed, process.stdin)
        copiers = [
            in_background(self._copy, rank, process, pipe, self._writer(rank, stream, file))
            for stream, pipe, file in ((1, process.stdout, stdout), (2, process.stderr, stderr))
        ]
        in_background(self._report_end, rank, process, copiers)

    def _is_heard(self, option: str, rank: int) -> bool:
        """A task's number in place of a file joins only that task to srun's own stream."""
        pattern = self._step.given.get(option, "")
        return not pattern.isdecimal() or int(pattern) == rank

    def _own_file(self, option: str, rank: int, env: Mapping[str, str]) -> int | None:
        """A file that is for this task or node alone. srun opens any other."""
        if not files.differs_by_task(self._step.given.get(option, "")):
            return None
        path = cast(str, task.path_of(self._step, option, rank, env))
        if option == "input" or path not in self._opened:
            self._opened[path] = task.open_stream(option, path, append=self._step.append)
        return self._opened[path]

    def _writer(self, rank: int, stream: int, file: int | None) -> Callable[[bytes], object]:
        if not self._is_heard(task.STREAMS[stream], rank):
            return len
        if file is None:
            return lambda data: self._channel.send(OutputPiece(stream, data))

        def write(data: bytes) -> None:
            try:
                write_all(file, data)
            except OSError as error:
                self._channel.send(RunnerFailed(f"task {rank}'s output: {error.strerror}"))

        return write

    def _copy(
        self,
        rank: int,
        process: subprocess.Popen[bytes],
        pipe: IO[bytes],
        write: Callable[[bytes], object],
    ) -> None:
        """In whole lines, so that those of different tasks do not mix."""
        given, tasks = self._step.given, self._step.tasks
        label = f"{rank:{len(str(tasks - 1))}}: ".encode() if "label" in given else b""
        at_once = not label and ("unbuffered" in given or tasks == 1)
        poller, held, patience = select.poll(), b"", _LINGER_SECONDS
        poller.register(pipe)
        with pipe:
            while patience > 0:
                has_ended, since = process.returncode is not None, time.monotonic()
                is_ready = poller.poll(500)
                patience -= has_ended * min(max(time.monotonic() - since, 0.01), 0.5)
                if not is_ready:
                    continue
                if not (data := os.read(pipe.fileno(), PIECE_BYTES)):
                    break
                if not self._pmix and _OPEN_MPI_FAILED in data:
                    write_all(2, _USE_MPIRUN)
                held += data
                end = max(held.rfind(b"\n"), held.rfind(b"\r", 0, -1)) + 1
                if at_once or (not end and len(held) >= PIECE_BYTES):
                    end = len(held)
                if end:
                    write(_labelled(label, held[:end]))
                    held = held[end:]
            if held:
                write(_labelled(label, held))

    def _report_end(
        self, rank: int, process: subprocess.Popen[bytes], copiers: list[threading.Thread]
    ) -> None:
        status = process.wait()
        for copier in copiers:
            copier.join()
        self._channel.send(RankEnded(rank, status, rank in self._exchange.finalized))


def _labelled(label: bytes, data: bytes) -> bytes:
    if not label:
        return data
    return b"".join(label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))


def main() -> None:
    if packed := os.environ.get(STEP_VARIABLE):
        try:
            task.become_task(pickle.loads(base64.b64decode(packed)))
        except (OSError, SlacktideError) as error:
            sys.exit(f"srun: error: {error}")
    # Handled and not ignored, which the tasks would inherit.
    for number in _FOR_THE_TASKS:
        signal.signal(number, lambda *_: None)
    # A library that prints must not break into the messages.
    channel = StepChannel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    messages = iter(channel)
    step = cast(SlurmStep, next(messages))
    folder = tempfile.mkdtemp(prefix="srun-")
    try:
        runner = _Runner(step, channel, folder)
        try:
            runner.start()
        except OSError as error:
            channel.send(RunnerFailed(f"{error.filename}: {error.strerror}"))
        for message in messages:
            if isinstance(message, StepOver):
                break
            runner.obey(message)
    except OSError as error:
        channel.send(RunnerFailed(str(error)))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
