"""The agent's connection to its keeper, which it starts if there is none."""

import asyncio
import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import structlog

from slacktide.errors import Refused
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper.connection import credentials_of
from slacktide_nodeagent.keeper_scope import cgroup_outlook, uncovered_limit
from slacktide_nodeagent.threads import in_thread

log = structlog.get_logger()

_POLL_SECONDS = 0.01
_SLOW_START_SECONDS = 10
_QUIT_SECONDS = 10
_MAX_KILLS = 5
_PROBE_SECONDS = 1.0
_LIMITS_SECONDS = 5.0
SILENT_SECONDS = 3.0
# For a keeper that has no task running which may start elsewhere, since it may yet recover.
_PATIENT_SECONDS = 60.0


# It returns False to leave the events to whoever awaits `KeeperLink.receive`.
Shortcut = Callable[[list[protocol.Event]], bool]


class _Connection(asyncio.BufferedProtocol):
    """One connection to a keeper, which decodes events as they arrive."""

    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.closed = asyncio.Event()
        self.heard_at = time.monotonic()
        # When it was asked something, if it has said nothing since.
        self.asked_at: float | None = None
        self._buffer = memoryview(bytearray(64 * 1024))
        self._decoder = protocol.Decoder()
        self._events: list[protocol.Event] = []
        self._ready = asyncio.Event()
        self._shortcut: Shortcut | None = None
        self._failure: Exception | None = None

    async def receive(self, shortcut: Shortcut | None) -> list[protocol.Event]:
        self._shortcut = shortcut
        try:
            while not (self._events or self._failure or self.closed.is_set()):
                self._ready.clear()
                await self._ready.wait()
        finally:
            self._shortcut = None
        if self._failure or not self._events:
            raise self._failure or ConnectionResetError
        events, self._events = self._events, []
        return events

    def kill_keeper(self) -> None:
        if not self.transport.is_closing():
            pid, _ = credentials_of(self.transport.get_extra_info("socket"))
            log.warning("killing a keeper that does not answer; its tasks will start over", pid=pid)
            # One in another pid namespace is given as 0, which to kill(2) means our own group.
            if pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        # Any other is a fault of ours, which must end the agent.
        if not isinstance(error, ConnectionError):
            self._failure = error
        self.closed.set()
        self._ready.set()

    def get_buffer(self, _size_hint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, size: int) -> None:
        self.heard_at, self.asked_at = time.monotonic(), None
        events = self._decoder.feed(self._buffer[:size].tobytes())
        if events and (self._events or not (self._shortcut and self._shortcut(events))):
            self._events += events
            self._ready.set()


class KeeperLink:
    def __init__(self, folder: Path, wanted_isolation: str) -> None:
        # The isolation that is in force.
        self.isolation = "none"
        # What it lacks and how to mend that, unless no more was wanted.
        self._shortfall = ""
        self._uncovered_limit = ""
        self._keeper_pid = 0
        self._wanted_isolation = wanted_isolation
        self._folder = folder
        self._child: int | None = None
        # That of the last keeper that this agent started, which is negative for a signal.
        self._exit_code = 0
        self._connection: _Connection | None = None
        self._unsent: list[protocol.Command] = []
        self._probed_at = self._lease_held_at = self._limits_read_at = 0.0
        self.is_silent = False

    @property
    def isolation_remark(self) -> str:
        return self._shortfall or self._uncovered_limit

    async def connect(self) -> list[protocol.Event]:
        """What the keeper has said so far, which includes its `Greeting`."""
        warn_at = time.monotonic() + _SLOW_START_SECONDS
        started, kills = False, 0
        launcher: Sequence[str] = ()
        remedy = ""
        if self._wanted_isolation != "none":
            outlook = await in_thread(cgroup_outlook)
            launcher = outlook.launcher
            # If a new keeper would lack nothing, one that does was started some other way.
            remedy = outlook.remedy or "restart the agent when the node has no tasks"
        while True:
            with contextlib.suppress(ConnectionError, FileNotFoundError):
                return await self._greet(remedy)
            if not self._child_lives():
                if started and self._exit_code > 0 and launcher:
                    launcher = ()
                    remedy = f"see in {self._folder / 'keeper.log'} why systemd gave it no scope"
                elif started and self._exit_code > 0:
                    raise Refused(f"the keeper cannot start: see {self._folder / 'keeper.log'}")
                if started and self._exit_code < 0 and (kills := kills + 1) == _MAX_KILLS:
                    cause = f"signal {-self._exit_code} ended it {kills} times as it started"
                    raise Refused(f"the keeper cannot start: {cause}; is the node out of memory?")
                self._start(launcher)
                started = True
            if time.monotonic() > warn_at:
                log.warning("waiting for the keeper, which first stops the tasks of the last one")
                warn_at = float("inf")
            await asyncio.sleep(_POLL_SECONDS)

    async def receive(self, shortcut: Shortcut | None = None) -> list[protocol.Event]:
        """Raises ConnectionError once the keeper has gone.

        Events go to `shortcut` as they are read, which spares them a turn of the loop.
        """
        assert self._connection
        return await self._connection.receive(shortcut)

    def probe(self, *, lease_over: bool) -> None:
        """Call this a few times a second. It sets `is_silent`, and ends a keeper that hangs."""
        connection, now = self._connection, time.monotonic()
        paused, self._probed_at = now - self._probed_at > _PROBE_SECONDS, now
        if now - self._limits_read_at > _LIMITS_SECONDS:
            self._uncovered_limit, self._limits_read_at = uncovered_limit(self._keeper_pid), now
        if not lease_over:
            self._lease_held_at = now
        if connection is None or connection.asked_at is None:
            self.is_silent = False
            if connection and now - connection.heard_at >= _PROBE_SECONDS:
                connection.asked_at = now
                # It changes nothing, and the keeper of any release answers it.
                self.send(protocol.Isolate(self.isolation != "none"))
        elif paused and not self.is_silent:
            # Whatever held up the agent may have held up the keeper too.
            connection.asked_at = now
        elif now - connection.asked_at >= SILENT_SECONDS:
            self.is_silent = True
            # If it has spoken since the lease ended, it has frozen its tasks.
            has_fenced = connection.heard_at > self._lease_held_at + _PROBE_SECONDS
            if lease_over and (not has_fenced or now - connection.asked_at >= _PATIENT_SECONDS):
                connection.kill_keeper()

    def queue(self, command: protocol.Command) -> None:
        """It leaves with the next `send`."""
        self._unsent.append(command)

    def send(self, *commands: protocol.Command) -> None:
        """With no keeper they are dropped, since the next one starts from nothing."""
        batch, self._unsent = [*self._unsent, *commands], []
        if batch and self._connection and not self._connection.transport.is_closing():
            self._connection.transport.write(protocol.encode(*batch))

    def retire(self) -> None:
        """The keeper exits, and `receive` then raises as if it had died."""
        self.send(protocol.Quit())

    async def detach(self) -> None:
        if self._connection:
            self._connection.transport.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUIT_SECONDS):
                    await self._connection.closed.wait()

    async def quit(self) -> None:
        """Return once the keeper has killed what is left, and exited."""
        self.send(protocol.Quit())
        deadline = time.monotonic() + _QUIT_SECONDS
        while self._child_lives() or self._locked():
            if time.monotonic() > deadline:
                log.warning(
                    "the keeper has not exited: a task may be stuck in the kernel or in Docker"
                )
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _greet(self, remedy: str) -> list[protocol.Event]:
        if self._connection:
            self._connection.transport.close()
            self._connection = None
        with protocol.socket_address(self._folder / protocol.SOCKET_NAME) as address:
            _, connection = await asyncio.get_running_loop().create_unix_connection(
                _Connection, address
            )
        self._keeper_pid, _ = credentials_of(connection.transport.get_extra_info("socket"))
        connection.transport.write(
            protocol.encode(protocol.Isolate(self._wanted_isolation != "none"))
        )
        events: list[protocol.Event] = []
        watchdog = asyncio.get_running_loop().call_later(_PATIENT_SECONDS, connection.kill_keeper)
        try:
            while not (answers := [e for e in events if isinstance(e, protocol.Isolation)]):
                events += await connection.receive(None)
        finally:
            watchdog.cancel()
        self._connection = connection
        await self._accept(answers[0], events, remedy)
        return events

    async def _accept(
        self, isolation: protocol.Isolation, events: list[protocol.Event], remedy: str
    ) -> None:
        self.isolation, self._shortfall = isolation.name, ""
        if not isolation.obstacle:
            log.info("isolation", kind=isolation.name)
        elif self._wanted_isolation == "auto":
            lack = f"tasks get no cgroups ({isolation.obstacle})"
            if isolation.name != "none":
                self.isolation, lack = f"{isolation.name}-partial", isolation.obstacle
            self._shortfall = f"{lack}: {remedy}"
            log.info("isolation", kind=self.isolation, because=isolation.obstacle, remedy=remedy)
        else:
            keeps_any = any(isinstance(event, protocol.Kept | protocol.Exited) for event in events)
            await (self.detach() if keeps_any else self.quit())
            raise Refused(
                f"cannot put tasks in cgroups ({isolation.obstacle}): {remedy}, "
                "or use --isolation auto"
            )

    def _start(self, launcher: Sequence[str]) -> None:
        appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        flags = "-P", "-X", "utf8", "-m", "slacktide_nodeagent.keeper"
        command = [*launcher, sys.executable, *flags, str(self._folder)]
        self._child = os.posix_spawn(
            command[0],
            command,
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, self._folder / "keeper.log", appending, 0o600),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
        )

    def _child_lives(self) -> bool:
        if self._child is None:
            return False
        pid, status = os.waitpid(self._child, os.WNOHANG)
        if not pid:
            return True
        self._child, self._exit_code = None, os.waitstatus_to_exitcode(status)
        return False

    def _locked(self) -> bool:
        try:
            with (self._folder / protocol.LOCK_NAME).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
