"""This is the agent's process: how it starts, and how it detaches or leaves for good."""

import asyncio
import contextlib
import os
import signal

import psutil
import structlog
import uvloop

from slacktide._host.logging import configure_logging
from slacktide._version import __version__
from slacktide.errors import Refused
from slacktide_nodeagent.agent import Agent
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.lifetime import Lifetime
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.workdir import WorkDir

log = structlog.get_logger()

_PARENT_POLL_SECONDS = 0.5
_LATE_START_SECONDS = 15


def serve(
    settings: AgentSettings, *, invite: str | None, leave_on_exit: bool, parent_pid: int | None
) -> None:
    configure_logging(node=settings.name)
    work = WorkDir(settings.work_dir, settings.name)
    lifetime = Lifetime(work, settings.lifetime)
    agent = Agent(settings, work, Membership(work, settings.name, invite), lifetime)
    log.info("starting", version=__version__, work_dir=work.path)
    # uvloop starts a command by a full fork, which is slow and unsafe beside gRPC's threads.
    run = asyncio.run if settings.cores_command else uvloop.run
    run(_Life(agent, lifetime, leave_on_exit).run(parent_pid))


class _Life:
    def __init__(self, agent: Agent, lifetime: Lifetime, leave_on_exit: bool) -> None:
        self._lifetime = lifetime
        self._agent = agent
        # Nothing outlives the first process of a container.
        self._for_good = leave_on_exit or os.getpid() == 1
        self._is_orphan = False
        self._ending = asyncio.Event()

    async def run(self, parent_pid: int | None) -> None:
        self._handle_signals()
        ending = asyncio.create_task(self._ending.wait())
        loops = await self._start(ending)
        loops.append(asyncio.create_task(self._live_out()))
        if parent_pid is not None:
            loops.append(asyncio.create_task(self._outlive(parent_pid)))
        try:
            done, _ = await asyncio.wait([ending, *loops], return_when=asyncio.FIRST_COMPLETED)
            # With no agent to watch the parent, nothing else would ever stop the tasks.
            self._for_good |= parent_pid is not None and ending not in done
            self._for_good |= ending in done and await self._agent.is_evicted()
            if ending in done and not self._is_orphan:
                await self._agent.use_the_shutdown()
            if ending in done and not self._for_good:
                await self._agent.hand_in_results()
            # A later SIGQUIT must not end the keeper with no word to the server.
            if leaving := self._for_good:
                log.info("leaving the cluster", stopping_tasks=self._agent.live)
                await self._agent.hand_back_tasks(
                    tell_server=ending in done, await_saves=not self._is_orphan
                )
        finally:
            for loop in (ending, *loops):
                loop.cancel()
            await asyncio.wait(loops)
        await self._agent.close(quit_keeper=leaving or not self._agent.holds_any)
        if leaving:
            self._lifetime.forget()
        elif ending in done or self._agent.live:
            log.info(
                "detached: tasks keep running until the lease ends, and the next agent in this "
                "work folder adopts them; SIGQUIT would have stopped them",
                tasks=self._agent.live,
            )
        for loop in done:
            loop.result()

    async def _start(self, ending: asyncio.Task[bool]) -> list[asyncio.Task[None]]:
        """An early signal lets the start finish if it can, since there may be tasks to stop."""
        starting = asyncio.create_task(self._agent.start())
        await asyncio.wait([starting, ending], return_when=asyncio.FIRST_COMPLETED)
        try:
            async with asyncio.timeout(_LATE_START_SECONDS):
                return await starting
        except TimeoutError:
            raise Refused("stopped while the keeper was not answering") from None

    def _handle_signals(self) -> None:
        numbers = [signal.SIGQUIT, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
        for number in numbers:
            # Under nohup, a closed terminal must change nothing.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(
                    number, self._end, number == signal.SIGQUIT
                )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def _end(self, for_good: bool) -> None:
        self._for_good |= for_good
        self._ending.set()

    async def _live_out(self) -> None:
        await self._lifetime.run_out()
        log.info("its lifetime is over")
        self._end(True)
        await asyncio.Future()

    async def _outlive(self, parent_pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            # psutil knows a process by its start time too, so a reused pid does not fool it.
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                await asyncio.sleep(_PARENT_POLL_SECONDS)
        log.info("the parent process is gone", pid=parent_pid)
        # Its server has the same parent, so there is nowhere to save to.
        self._is_orphan = True
        self._end(True)
        await asyncio.Future()
