"""This module puts the resource manager together, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc
import structlog
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from slacktide._host.descriptors import process_descriptor
from slacktide._host.home import home, make_private_folder
from slacktide._version import __version__
from slacktide.api.v1 import (
    access_pb2_grpc,
    agents_pb2_grpc,
    cluster_pb2_grpc,
    consoles_pb2_grpc,
    dashboard_pb2_grpc,
    files_pb2_grpc,
    jobs_pb2_grpc,
    managers_pb2_grpc,
    store_pb2_grpc,
)
from slacktide.errors import InvalidInput, Refused
from slacktide_rm import config, statedir
from slacktide_rm.access.certificates import ServerIdentity, from_own_authority, new_authority
from slacktide_rm.access.guard import ROLES, AccessGuard
from slacktide_rm.access.operator_tls import from_operator_files
from slacktide_rm.access.owner import leave_address, leave_credentials
from slacktide_rm.access.task_tokens import TaskTokens
from slacktide_rm.access.tokens import Tokens
from slacktide_rm.config import ServerConfig
from slacktide_rm.config.journal_url import JournalUrl
from slacktide_rm.journal import Journal, JournalAway, opening
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.notices.sender import NoticeSender
from slacktide_rm.peers import Peers
from slacktide_rm.port import Port, generic_only, new_server, to_the_end
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.access import AccessService
from slacktide_rm.services.agents import AgentsService
from slacktide_rm.services.cluster import ClusterService
from slacktide_rm.services.consoles import ConsolesService
from slacktide_rm.services.files import FilesService
from slacktide_rm.services.jobs import JobsService
from slacktide_rm.services.log_sources import LogSources
from slacktide_rm.services.managers import ManagersService
from slacktide_rm.services.store import StoreService
from slacktide_rm.web.listener import WebListener
from slacktide_rm.web.site import Site

Chore = Coroutine[None, None, object]
T = TypeVar("T")

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ServerOptions:
    listen: str | None
    config: Path | None
    state_dir: Path | None
    parent_pid: int | None


def run(options: ServerOptions) -> None:
    settings = config.load_and_warn(options.config, log.warning)
    state = statedir.chosen(options.state_dir)
    with statedir.locked(make_private_folder(home()) / "server.lock"), statedir.occupied(state):
        server = _Server(options, settings, state)
        serving = server.share(settings.journal) if settings.journal else server.serve_alone()
        uvloop.run(_wound_up(serving))


async def _wound_up(serving: Chore) -> None:
    """gRPC prints a traceback for a call that is cancelled while it ends."""
    try:
        await serving
    finally:
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(rest, timeout=1)


class _Server:
    def __init__(self, options: ServerOptions, settings: ServerConfig, state: Path) -> None:
        self._options, self._settings, self._state = options, settings, state
        self._stop = asyncio.Event()
        # The addresses of all servers that share the journal.
        self._peers: Callable[[], list[str]] = list
        self._listen = options.listen or settings.listen

    async def serve_alone(self) -> None:
        _set_when_told_to_stop(self._stop, self._options.parent_pid)
        with (
            contextlib.closing(Journal(statedir.journal_file(self._state))) as journal,
            contextlib.closing(Runtime(journal, self._settings)) as runtime,
        ):
            tls, port = self._identity(journal), Port(self._listen, self._state / "port")
            await self._lead(runtime, port, tls)

    async def share(self, url: JournalUrl) -> None:
        _set_when_told_to_stop(self._stop, self._options.parent_pid)
        # The cluster's key is in the database, so nothing can listen before that answers.
        if not (tls := await self._when_reachable(url, partial(self._shared_identity, url))):
            return
        port = Port(self._listen, self._state / "port")
        # These need psycopg, which is an extra.
        from slacktide_rm.journal.lease import LeaderLease
        from slacktide_rm.standby import Standby

        name = f"{socket.gethostname()}:{self._state.resolve()}"
        address = self._settings.advertise or port.outside
        if not (lease := await self._when_reachable(url, partial(LeaderLease, url, name, address))):
            return
        self._peers = lambda: lease.addresses
        standby = Standby(lease, self._stop)

        async def lead(epoch: int) -> None:
            with contextlib.ExitStack() as stack:
                # The thread holds what the stack is about to close.
                runtime = await to_the_end(asyncio.to_thread(self._take_over, url, epoch, stack))
                try:
                    await self._lead(runtime, port, tls)
                finally:
                    self._settings = runtime.config
                    await to_the_end(step_down(stack))

        async def step_down(stack: contextlib.ExitStack) -> None:
            if not self._stop.is_set():
                await port.answer_with(new_server(standby), tls)
            await asyncio.to_thread(stack.close)

        with contextlib.closing(lease):
            await port.answer_with(new_server(standby), tls)
            try:
                await standby.take_turns(lead)
            finally:
                await port.close()

    def _shared_identity(self, url: JournalUrl) -> ServerIdentity:
        _check_nothing_is_left_behind(statedir.journal_file(self._state), url)
        with contextlib.closing(Journal(url)) as journal:
            return self._identity(journal)

    async def _when_reachable(self, url: JournalUrl, connect: Callable[[], T]) -> T | None:
        """None if the server is told to stop first."""
        said, was_away = "", True
        while not self._stop.is_set():
            try:
                return await asyncio.to_thread(connect)
            except JournalAway as error:
                from slacktide_rm.journal.postgres import is_away

                # It may have come back just after the failure, so it gets a second try.
                away = await asyncio.to_thread(is_away, url)
                if not (away or was_away):
                    raise
                if away and said != str(error):
                    log.warning("waiting for the database", cause=(said := str(error)))
                if was_away := away:
                    await asyncio.sleep(1)
        return None

    def _take_over(self, url: JournalUrl, epoch: int, stack: contextlib.ExitStack) -> Runtime:
        """`reload` reaches only the leader, so the file is read again."""
        # The core of an earlier term is garbage that the collector would seldom look at.
        gc.collect()
        old = self._settings
        try:
            new = config.load(self._options.config)
            self._settings = replace(new, listen=old.listen, tls=old.tls, journal=url)
        except InvalidInput as error:
            log.error("keeping the configuration that was read before", cause=str(error))
        journal = stack.enter_context(contextlib.closing(Journal(url, elected=epoch)))
        return stack.enter_context(contextlib.closing(Runtime(journal, self._settings)))

    def _identity(self, journal: Journal) -> ServerIdentity:
        if files := self._settings.tls:
            return from_operator_files(files, self._settings.advertise)
        return from_own_authority(journal.authority(new_authority))

    async def _lead(self, runtime: Runtime, port: Port, tls: ServerIdentity) -> None:
        def inside() -> str:
            return _joined([*port.inside, *self._peers()])

        guard, peers = AccessGuard(Tokens(runtime), runtime), Peers(self._peers())
        server = new_server(peers, guard) if self._settings.journal else new_server(guard)
        chores = await self._assemble(generic_only(server), runtime, guard, port, tls)
        chores += [self._stop.wait(), _follow(self._peers, inside, peers)]
        running = [asyncio.ensure_future(chore) for chore in chores]
        try:
            await port.answer_with(server, tls)
            await leave_credentials(guard.tokens, tls, inside())
            jobs, epoch = len(runtime.cluster.jobs.managers), runtime.epoch
            log.info("serving", listen=port.listen, version=__version__, jobs=jobs, epoch=epoch)
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            log.info("stopping; tasks go on, and a restart picks them up")
        finally:
            for task in running:
                task.cancel()
            await port.close()

    async def _assemble(
        self,
        server: grpc.aio.Server,
        runtime: Runtime,
        guard: AccessGuard,
        port: Port,
        tls: ServerIdentity,
    ) -> list[Chore]:
        """Add the services of a leader, and return what must run beside them."""

        def address() -> str:
            return _joined([runtime.config.advertise or port.outside, *self._peers()])

        agents, managers = AgentsService(runtime, guard), ManagersService(runtime, guard, address)
        monitor = Monitor(runtime)
        secret = await runtime.write(lambda journal: journal.authority(new_authority))
        store = StoreService(
            runtime, guard, agents, secret=secret, state=self._state, grpc_listen=port.listen
        )
        store_pb2_grpc.add_StoreServicer_to_server(store, server)
        guard.task_tokens = TaskTokens(runtime, secret)
        consoles = ConsolesService(runtime, guard, guard.task_tokens, agents)
        consoles_pb2_grpc.add_ConsolesServicer_to_server(consoles, server)
        sender = NoticeSender(runtime)
        runtime.listeners += [store.logs, agents, managers, monitor, sender]
        access = AccessService(runtime, guard, tls, address)
        access_pb2_grpc.add_AccessServicer_to_server(access, server)
        agents_pb2_grpc.add_AgentsServicer_to_server(agents, server)
        jobs = JobsService(runtime, guard, LogSources(runtime, agents, store.logs))
        jobs_pb2_grpc.add_JobsServicer_to_server(jobs, server)
        managers_pb2_grpc.add_ManagersServicer_to_server(managers, server)
        cluster = ClusterService(runtime, guard, monitor, store.logs, self._options.config)
        cluster_pb2_grpc.add_ClusterServicer_to_server(cluster, server)
        bundles = FilesService(runtime, guard, store.parts)
        files_pb2_grpc.add_FilesServicer_to_server(bundles, server)
        store_pb2_grpc.add_TransfersServicer_to_server(bundles, server)
        site = Site(runtime, guard.tokens, tls, jobs, cluster, monitor)
        web = WebListener(site, grpc_listen=port.listen, port_file=self._state / "http_port")
        dashboard_pb2_grpc.add_DashboardServicer_to_server(web, server)
        await _add_standard_services(server)
        return [
            runtime.run(),
            runtime.prune_for_ever(),
            runtime.tidy_for_ever(),
            agents.cut_off_the_silent(),
            bundles.sweep_for_ever(),
            store.run(),
            sender.send_for_ever(),
            web.listen_for_ever(),
            web.sample_for_ever(),
            monitor.log_to_the_last(),
        ]


def _check_nothing_is_left_behind(file: Path, url: JournalUrl) -> None:
    if file.exists() and not opening.exists(url):
        raise Refused(
            f"{url} holds no journal, and {file} does: move it there with `slacktide restore "
            f"--move {file} --config FILE`, or put it aside to begin a new cluster"
        )


def _joined(addresses: list[str]) -> str:
    return ",".join(dict.fromkeys(addresses))


async def _follow(
    servers: Callable[[], list[str]], inside: Callable[[], str], peers: Peers
) -> None:
    """Tell callers, and those who share the home, of servers that start later."""
    while True:
        await asyncio.sleep(1)
        if set(peers.addresses) != set(addresses := servers()):
            leave_address(inside())
            peers.announce(addresses)
            log.info("the servers have changed", addresses=",".join(addresses))


def _set_when_told_to_stop(stop: asyncio.Event, parent_pid: int | None) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if parent_pid is not None:
        loop.add_reader(process_descriptor(parent_pid), stop.set)


async def _add_standard_services(server: grpc.aio.Server) -> None:
    services = sorted({method.split("/")[1] for method in ROLES})
    checks = health.aio.HealthServicer()
    for service in services:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(  # type: ignore[no-untyped-call]
        reflection.aio.ReflectionServicer(services), server
    )
