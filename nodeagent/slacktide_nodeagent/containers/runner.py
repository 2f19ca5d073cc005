"""This process runs one container for the keeper. `keeper/container.py` says how they talk."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from docker.errors import DockerException
from docker.models.containers import Container

from slacktide._formats.units import format_size
from slacktide.errors import Refused
from slacktide_nodeagent.containers import engine, meter
from slacktide_nodeagent.containers.backlog import OutputBuffer
from slacktide_nodeagent.containers.groups import vetted_image
from slacktide_nodeagent.containers.plan import ContainerPlan
from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.container import FREEZE, TERMINATE, THAW, ContainerVerdict
from slacktide_nodeagent.keeper.process_tree import KILLED_CODE

_RETRY_SECONDS = 0.5
_DRAIN_SECONDS = 2.0
_FIRST_ERROR_BYTES = 8192
_EXEC_FAILED = re.compile(rb"\[FATAL tini \([0-9]+\)\] exec .* failed: (.*)\n")


class _CannotWrite(Exception):
    pass


class _Wishes:
    """This is what the keeper wants by now. One that has died wants the container gone."""

    def __init__(self, channel: socket.socket) -> None:
        self.frozen = False
        self.signal: signal.Signals | None = None
        self.warning: int | None = None
        self.interrupted = False
        self._channel = channel
        self._wakeups, self._wake = os.pipe2(os.O_NONBLOCK)
        self._watched = [channel.fileno(), self._wakeups]
        signal.set_wakeup_fd(self._wake)
        signal.signal(signal.SIGTERM, self._interrupt)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def listen(self, seconds: float | None) -> None:
        ready, _, _ = select.select(self._watched, [], [], seconds)
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        if self._channel.fileno() in ready:
            if not (wishes := self._channel.recv(4096)):
                self.signal, self._watched = signal.SIGKILL, [self._wakeups]
            for wish in wishes:
                if wish in (FREEZE, THAW):
                    self.frozen = wish == FREEZE
                elif wish == TERMINATE:
                    self.signal = self.signal or signal.SIGTERM
                else:
                    self.warning = wish

    def _interrupt(self, *_: object) -> None:
        self.signal, self.interrupted = signal.SIGKILL, True


def main() -> None:
    channel = socket.socket(fileno=0)
    wishes = _Wishes(channel)
    with open(socket.recv_fds(channel, 1, 1)[1][0], "rb") as file:
        plan = ContainerPlan(**json.load(file))
    try:
        verdict = _run(plan, wishes, channel)
    except Refused as refusal:
        verdict = ContainerVerdict("evicted", str(refusal))
    if wishes.interrupted:
        verdict = ContainerVerdict("evicted", "its container's runner was told to stop")
    status = 0
    try:
        engine.remove(plan.name)
    except Refused:
        status = 1
    with contextlib.suppress(OSError):
        channel.sendall(json.dumps(asdict(verdict)).encode() + b"\n")
    # A thread may be stuck on an output that nobody reads.
    os._exit(status)


def _run(plan: ContainerPlan, wishes: _Wishes, channel: socket.socket) -> ContainerVerdict:
    with engine.connected() as client:
        try:
            vetted = replace(plan, image=vetted_image(client, plan))
            container = client.containers.create(**vetted.arguments())
            output = client.api.attach(plan.name, stream=True, demux=True)
            wishes.listen(0)
            while wishes.frozen and not wishes.signal:
                wishes.listen(None)
            if wishes.signal:
                return ContainerVerdict("stopped")
            earlier_kills = _oom_kills()
            container.start()
        except DockerException as error:
            detail = f"the Docker engine cannot start its container: {engine.cause_of(error)}"
            return ContainerVerdict("unsuitable", detail)
        threads = ThreadPoolExecutor()
        threads.submit(meter.follow, container, channel)
        backlog = OutputBuffer(wishes.wake)
        threads.submit(backlog.fill, output)
        copying = threads.submit(_copy, backlog)
        ending = threads.submit(container.wait)
        for work in (copying, ending):
            work.add_done_callback(lambda _: wishes.wake())
        terminated = _obey(container, wishes, ending, copying, backlog)
        code = ending.result()["StatusCode"]
        while not copying.done() and not wishes.signal:
            wishes.listen(None)
        try:
            first_error = copying.result(_DRAIN_SECONDS)
        except TimeoutError:
            # The rest of its output is lost.
            return ContainerVerdict("stopped", "", code)
        except _CannotWrite as error:
            return ContainerVerdict("exited", f"cannot write its output: {error}", code or 1)
        if backlog.held_up_the_engine:
            detail = "the end of its output may be missing, since the engine did not pause it"
            return ContainerVerdict("exited", detail, code or 1)
        verdict = _verdict(plan, container, code, first_error, earlier_kills)
        # SIGKILL strikes the container's first process, and so cannot lead to any other code.
        return replace(verdict, unprompted=not terminated and code != KILLED_CODE)


def _obey(
    container: Container,
    wishes: _Wishes,
    ending: Future[Any],
    copying: Future[bytes],
    backlog: OutputBuffer,
) -> bool:
    """Until the container ends. What the engine fails to do is asked for again.

    Returns whether the container may have been sent SIGTERM.
    """
    paused, sent, terminated = False, None, False
    while not ending.done():
        if copying.done() and copying.exception():
            wishes.signal = signal.SIGKILL
        to_pause = wishes.frozen or (backlog.is_long and not (wishes.signal or wishes.warning))
        try:
            if to_pause != paused and wishes.signal is not signal.SIGKILL:
                container.pause() if to_pause else container.unpause()
                # It is still alive, so the engine has dropped nothing so far.
                paused, backlog.held_up_the_engine = to_pause, False
            elif (wanted := wishes.signal) and wanted != sent:
                terminated |= wanted is signal.SIGTERM and not _has_exited(container)
                container.kill(int(wanted))
                sent = wanted
            elif wishes.warning and not paused:
                container.kill(wishes.warning)
                wishes.warning = None
            else:
                wishes.listen(None)
        except engine.ERRORS:
            time.sleep(_RETRY_SECONDS)
            wishes.listen(0)
            container.reload()
            paused = container.status == "paused"
    return terminated


def _has_exited(container: Container) -> bool:
    container.reload()
    return container.status == "exited"


def _copy(output: Iterable[tuple[bytes | None, bytes | None]]) -> bytes:
    """Returns the start of standard error. Even one line of it may come in pieces."""
    first_error = b""
    for out, err in output:
        stream = sys.stdout.buffer if out else sys.stderr.buffer
        try:
            stream.write(out or err or b"")
            stream.flush()
        except OSError as error:
            raise _CannotWrite(error.strerror) from None
        if err and len(first_error) < _FIRST_ERROR_BYTES:
            first_error += err
    return first_error


def _oom_kills() -> int:
    """On the whole machine, since it started."""
    found = re.search(rb"^oom_kill ([0-9]+)", procfs.read("/proc/vmstat"), re.MULTILINE)
    return int(found[1]) if found else 0


def _verdict(
    plan: ContainerPlan, container: Container, code: int, first_error: bytes, earlier_kills: int
) -> ContainerVerdict:
    if code in (126, 127) and (failed := _EXEC_FAILED.fullmatch(first_error)):
        detail = (
            f"cannot run {plan.command[0]} in {plan.image}: {failed[1].decode(errors='replace')}"
        )
        return ContainerVerdict("start_failed", detail, code)
    container.reload()
    # A busy engine may hear of the kill only after the exit, or never, and then sets no flag.
    unflagged = plan.memory_bytes and code == KILLED_CODE and _oom_kills() > earlier_kills
    if code and (container.attrs["State"]["OOMKilled"] or unflagged):
        # The engine does not say whether it met this limit or the node's.
        limit = plan.memory_bytes and f", with a limit of {format_size(plan.memory_bytes)}"
        return ContainerVerdict("out_of_memory", f"out of memory{limit or ''}", code)
    return ContainerVerdict("exited", "", code)


if __name__ == "__main__":
    main()
