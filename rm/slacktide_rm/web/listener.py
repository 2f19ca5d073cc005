"""This is the HTTP port of the server that leads, and the gRPC call that makes links to it."""

import asyncio
import importlib
import ipaddress
import socket
from pathlib import Path

import structlog
from cryptography.hazmat.primitives import hashes

from slacktide._host.home import SERVER_NAME, split_address
from slacktide.api.v1 import dashboard_pb2 as pb
from slacktide.api.v1 import dashboard_pb2_grpc
from slacktide.errors import Refused
from slacktide_rm.access.guard import Context, secret_of
from slacktide_rm.config.values import DEFAULT_HTTP_PORT
from slacktide_rm.port import bind_beside
from slacktide_rm.web.sessions import LINK_SECONDS
from slacktide_rm.web.site import Site

_RETRY_SECONDS = 2.0

log = structlog.get_logger()


class WebListener(dashboard_pb2_grpc.DashboardServicer):
    def __init__(self, site: Site, grpc_listen: str, port_file: Path) -> None:
        self._site, self._grpc_listen, self._port_file = site, grpc_listen, port_file
        self._socket: socket.socket | None = None
        self._fault = "it is starting"

    async def CreateLink(
        self, request: pb.CreateLinkRequest, context: Context
    ) -> pb.CreateLinkResponse:
        if self._socket is None:
            raise Refused(f"the server has no dashboard: {self._fault}")
        code = self._site.links.issue(secret_of(context.invocation_metadata()))
        fingerprint = self._site.tls.chain[0].fingerprint(hashes.SHA256())
        return pb.CreateLinkResponse(
            url=f"{self._url(self._socket)}#code={code}",
            valid_seconds=LINK_SECONDS,
            certificate_fingerprint=b"" if _is_loopback(self._socket) else fingerprint,
        )

    async def listen_for_ever(self) -> None:
        """No fault here stops the scheduling, be it a taken port or an upgrade of the files."""
        while True:
            try:
                await self._serve(self._bind())
            except Refused as error:
                if str(error) != self._fault:
                    log.error("no dashboard or metrics", cause=str(error))
                self._fault = str(error)
            except Exception:
                self._socket, self._fault = None, "it has failed, and the server's log says why"
                log.exception("the dashboard failed")
            await asyncio.sleep(_RETRY_SECONDS)

    async def sample_for_ever(self) -> None:
        await self._site.sampler.run()

    async def _serve(self, listening: socket.socket) -> None:
        with listening:
            listening.setblocking(False)
            self._socket = listening
            log.info("dashboard", url=self._url(listening))
            await _first_client(listening)
            http = await asyncio.to_thread(importlib.import_module, "slacktide_rm.web.http")
            await http.serve(listening, self._site, encrypted=not _is_loopback(listening))

    def _bind(self) -> socket.socket:
        chosen, remedy = self._site.runtime.config.http_listen, "See `http_listen`"
        return bind_beside(self._grpc_listen, chosen, DEFAULT_HTTP_PORT, self._port_file, remedy)

    def _url(self, listening: socket.socket) -> str:
        host, port = listening.getsockname()[:2]
        address, advertise = ipaddress.ip_address(host), self._site.runtime.config.advertise
        if address.is_loopback:
            return f"http://{_bracketed(host)}:{port}/"
        if self._site.tls.name != SERVER_NAME:
            host = self._site.tls.name
        elif advertise:
            host = split_address(advertise)[0].strip("[]")
        elif address.is_unspecified:
            host = socket.gethostname()
        return f"https://{_bracketed(host)}:{port}/"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_loopback(listening: socket.socket) -> bool:
    return ipaddress.ip_address(listening.getsockname()[0]).is_loopback


async def _first_client(listening: socket.socket) -> None:
    loop, waiting, descriptor = asyncio.get_running_loop(), asyncio.Event(), listening.fileno()
    loop.add_reader(descriptor, waiting.set)
    try:
        await waiting.wait()
    finally:
        loop.remove_reader(descriptor)
