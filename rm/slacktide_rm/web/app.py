"""These are the HTTP routes, and the rules of who may use them.

A browser sends no credential by itself. There is no cookie, which would go to every port of the
host: the page keeps its session in the storage of its origin, and puts it in a header.
"""

import asyncio
import contextlib
import ipaddress
import time
from collections import Counter
from collections.abc import AsyncIterator
from importlib import resources
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec
import structlog

from slacktide.errors import AccessDenied, InvalidInput, NotFound, SlacktideError, Unreachable
from slacktide_rm.access.tokens import Revoked, Role
from slacktide_rm.journal import JournalError
from slacktide_rm.monitoring.monitor import CONTENT_TYPE
from slacktide_rm.web import job_views, views
from slacktide_rm.web.site import Site
from slacktide_rm.web.trends import Trends
from slacktide_rm.web.visit import Visit

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
MAX_WAITING_PER_TOKEN = 16
_MAX_QUERY_BYTES = 2_048
_MAX_REST_SECONDS = 0.5
# Between any two requests, whoever sends them.
_GAP_SECONDS = 0.002
_MEDIA_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_SLOW_VIEWS = {("GET", "/page/log"): job_views.log, ("GET", "/page/forecast"): job_views.forecast}
_STATUSES = {
    InvalidInput: 400,
    Revoked: 401,
    AccessDenied: 403,
    NotFound: 404,
    Unreachable: 503,
    JournalError: 503,
}

log = structlog.get_logger()


class HttpRequest(NamedTuple):
    method: str
    path: str
    query: str
    # By their names in small letters.
    headers: dict[str, str]


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class _RequestTurns:
    """This lock lets one view be built at a time, and then rests for twice as long."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._rested_at = 0.0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            await asyncio.sleep(self._rested_at - time.monotonic())
            began = time.monotonic()
            try:
                yield
            finally:
                now = time.monotonic()
                self._rested_at = now + min(2 * (now - began), _MAX_REST_SECONDS)


class Application:
    """The application answers requests. It checks who asks, and paces the work."""

    def __init__(self, site: Site, *, encrypted: bool) -> None:
        self._site, self._encrypted = site, encrypted
        self._trends, self._turns = Trends(site.runtime), _RequestTurns()
        self._pacing = asyncio.Lock()
        # Apart, or a crowd of browsers would time a scrape out and raise the alarm of no leader.
        self._scrapes = _RequestTurns()
        self._waiting = Counter[str]()
        self._files = {
            f"/{file.name}": _content(file.read_bytes(), _MEDIA_TYPES[kind])
            for file in (resources.files("slacktide_rm.web") / "static").iterdir()
            if (kind := file.name.rpartition(".")[2]) in _MEDIA_TYPES
        }
        self._files["/"] = self._files.pop("/index.html")

    async def answer(self, request: HttpRequest) -> HttpResponse:
        async with self._pacing:
            await asyncio.sleep(_GAP_SECONDS)
        try:
            return self._refusal(request) or await self._route(request)
        except SlacktideError as error:
            codes = (code for kind, code in _STATUSES.items() if isinstance(error, kind))
            return _json({"error": str(error)}, next(codes, 409))
        except Exception:
            log.exception("a request of the dashboard failed")
            return _json({"error": "an internal error"}, 500)

    async def _route(self, request: HttpRequest) -> HttpResponse:
        site, route = self._site, (request.method, request.path)
        secret = request.headers.get("authorization", "").rpartition(" ")[2]
        if request.method == "GET" and (file := self._files.get(request.path)):
            return file
        if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            raise AccessDenied("only the dashboard's own page may ask for this")
        if route == ("GET", "/metrics"):
            token = secret
        elif route == ("POST", "/page/session"):
            token = site.links.spend(secret)
        else:
            token = site.sessions.token_of(secret)
        who = site.tokens.identify(token)
        if who is None or who.is_invite or who.role is Role.NODE:
            return _json({"error": "this needs a token"}, 401, {"WWW-Authenticate": "Bearer"})
        if route == ("POST", "/page/session"):
            log.info("signed in to the dashboard", role=who.role, name=who.name)
            return _json({"session": site.sessions.issue(token)})
        if route == ("DELETE", "/page/session"):
            site.sessions.spend(secret)
            return _json({})
        query = dict(parse_qsl(request.query))
        return await self._admit(route, Visit(site, self._trends, who, token, query))

    async def _admit(self, route: tuple[str, str], visit: Visit) -> HttpResponse:
        token = visit.token
        if self._waiting[token] >= MAX_WAITING_PER_TOKEN:
            return _json({"error": "too many requests are waiting"}, 429, {"Retry-After": "1"})
        self._waiting[token] += 1
        try:
            async with self._site.tokens.while_valid(token):
                return await self._read(route, visit)
        finally:
            self._waiting -= Counter([token])

    async def _read(self, route: tuple[str, str], visit: Visit) -> HttpResponse:
        if route == ("GET", "/metrics"):
            async with self._scrapes.take():
                text = await self._site.monitor.scrape()
            return _content(text, CONTENT_TYPE)
        if slow_view := _SLOW_VIEWS.get(route):
            # It waits for a node or a forecast, and must not hold up the others meanwhile.
            async with self._turns.take():
                pass
            return _json(await slow_view(visit))
        view = views.BY_PATH.get(route[1]) if route[0] == "GET" else None
        if view is None:
            raise NotFound("there is no such page")
        async with self._turns.take():
            about = {"now": visit.now, "user": visit.who.name, "role": visit.who.role}
            return _json({**about, **await view(visit)})

    def _refusal(self, request: HttpRequest) -> HttpResponse | None:
        headers = request.headers
        if len(request.query) > _MAX_QUERY_BYTES:
            return refusal("the address is too long", 414)
        if "transfer-encoding" in headers or headers.get("content-length", "0") != "0":
            return refusal("no request has a body", 413)
        # Another name is somebody else's, pointed here. With TLS, the certificate rules that out.
        if not self._encrypted and not _names_loopback(headers.get("host", "")):
            return refusal("use 127.0.0.1 or localhost", 421)
        return None


def refusal(reason: str, status: int) -> HttpResponse:
    """An answer that also ends the connection."""
    return _json({"error": reason}, status, {"Connection": "close"})


def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _json(data: object, status: int = 200, headers: dict[str, str] | None = None) -> HttpResponse:
    fields = {**_HEADERS, "Content-Type": "application/json", **(headers or {})}
    return HttpResponse(status, fields, msgspec.json.encode(data))


def _content(body: bytes, media_type: str) -> HttpResponse:
    return HttpResponse(200, {**_HEADERS, "Content-Type": media_type}, body)
