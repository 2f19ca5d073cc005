"""Puts the resource manager together, and runs it until it is told to stop."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rm import config, statedir
from rm.access.certificates import ServerIdentity, from_own_authority
from rm.access.guard import ROLES, Guard
from rm.access.operator_tls import from_operator_files
from rm.access.owner import leave_credentials
from rm.access.tokens import Tokens
from rm.journal import Journal
from rm.runtime import Runtime
from rm.services.access import AccessService
from rm.services.agents import AgentsService
from rm.services.cluster import ClusterService
from rm.services.files import FilesService
from rm.services.jobs import JobsService
from rm.services.managers import ManagersService
from slacktide._channel import KEEPALIVE_OPTIONS
from slacktide._home import DEFAULT_PORT, home, make_private_folder, split_address
from slacktide._validation import MAX_JOB_BYTES
from slacktide._version import __version__
from slacktide.api.v1 import (
    access_pb2_grpc,
    agents_pb2_grpc,
    cluster_pb2_grpc,
    files_pb2_grpc,
    jobs_pb2_grpc,
    managers_pb2_grpc,
)
from slacktide.errors import Refused

_LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "[::]")
_SERVER_OPTIONS: list[tuple[str, int | str]] = [
    *KEEPALIVE_OPTIONS,
    # Or the server drops clients for their keepalive pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Or two servers would silently share a port.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_JOB_BYTES + 2**16),
]

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Options:
    listen: str | None
    config: Path | None
    state_dir: Path | None
    parent_pid: int | None


def run(options: Options) -> None:
    settings = config.load(options.config)
    state = options.state_dir or home() / "state"
    statedir.check_is_local(state)
    with contextlib.ExitStack() as stack:
        stack.enter_context(statedir.locked(make_private_folder(home()) / "server.lock"))
        stack.enter_context(statedir.locked(make_private_folder(state) / "state.lock"))
        journal = stack.enter_context(contextlib.closing(Journal(state / "journal.sqlite3")))
        runtime = stack.enter_context(contextlib.closing(Runtime(journal, settings)))
        asyncio.run(_serve(runtime, state, options))


async def _serve(runtime: Runtime, state: Path, options: Options) -> None:
    stop = _stop_event(options.parent_pid)
    files, advertise = runtime.config.tls, runtime.config.advertise
    tls = (
        from_operator_files(files, advertise)
        if files
        else from_own_authority(state / "authority.pem")
    )
    tokens = Tokens(runtime)
    guard = Guard(tokens)
    server = grpc.aio.server(interceptors=[guard], options=_SERVER_OPTIONS)
    host, port = _bind(server, tls, options.listen or runtime.config.listen, state / "port")
    outside = f"{socket.gethostname() if host in _EVERYWHERE else host}:{port}"

    agents, managers = AgentsService(runtime, guard), ManagersService(runtime, guard)
    runtime.listeners += [agents, managers]
    access = AccessService(runtime, guard, tokens, tls, lambda: runtime.config.advertise or outside)
    access_pb2_grpc.add_AccessServicer_to_server(access, server)
    agents_pb2_grpc.add_AgentsServicer_to_server(agents, server)
    jobs_pb2_grpc.add_JobsServicer_to_server(JobsService(runtime, guard, agents), server)
    managers_pb2_grpc.add_ManagersServicer_to_server(managers, server)
    cluster = ClusterService(runtime, guard, options.config)
    cluster_pb2_grpc.add_ClusterServicer_to_server(cluster, server)
    bundles = FilesService(runtime, guard)
    files_pb2_grpc.add_FilesServicer_to_server(bundles, server)
    await _add_standard_services(server)

    chores = [runtime.run(), runtime.prune_for_ever(), agents.cut_off_the_silent(), stop.wait()]
    chores.append(bundles.sweep_for_ever())
    running = [asyncio.ensure_future(chore) for chore in chores]
    try:
        await server.start()
        inside = f"{_LOOPBACK}:{port},{outside}" if host in _EVERYWHERE else outside
        await leave_credentials(tokens, tls, inside)
        jobs = len(runtime.cluster.jobs.managers)
        log.info("serving", listen=f"{host}:{port}", version=__version__, jobs=jobs)
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        log.info("stopping; tasks go on, and a restart picks them up")
    finally:
        await server.stop(grace=None)
        for task in running:
            task.cancel()


def _stop_event(parent_pid: int | None) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if parent_pid is not None:
        loop.add_reader(os.pidfd_open(parent_pid), stop.set)
    return stop


def _bind(
    server: grpc.aio.Server, tls: ServerIdentity, listen: str | None, port_file: Path
) -> tuple[str, int]:
    identity = grpc.ssl_server_credentials([tls.key_and_chain_pem()])
    cause = ""
    for host, port in _addresses(listen, port_file):
        try:
            _try_to_bind(host, port)
            port = server.add_secure_port(f"{host}:{port}", identity)
        except (OSError, RuntimeError) as error:
            cause = f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}"
            continue
        port_file.write_text(f"{port}\n")
        return host, port
    raise Refused(f"{cause}. Choose another address with --listen")


def _addresses(listen: str | None, port_file: Path) -> Iterator[tuple[str, int]]:
    """With no address given, keep to the last port, which is where clients will look."""
    if listen:
        yield split_address(listen)
        return
    with contextlib.suppress(FileNotFoundError, ValueError):
        yield _LOOPBACK, int(port_file.read_text())
    yield _LOOPBACK, DEFAULT_PORT
    yield _LOOPBACK, 0


def _try_to_bind(host: str, port: int) -> None:
    """gRPC's own error does not say why."""
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    socket.create_server((host.strip("[]"), port), family=family).close()


async def _add_standard_services(server: grpc.aio.Server) -> None:
    services = sorted({method.split("/")[1] for method in ROLES})
    checks = health.aio.HealthServicer()
    for service in services:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(services, server)
