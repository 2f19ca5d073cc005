"""Makes a client's calls to the server, repeats them, and puts their failures into words."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import grpc

from slacktide._host.home import Credentials, load_credentials, remember_servers
from slacktide._rpc.channel import (
    LOST_DATABASE_KEY,
    NO_DATABASE,
    NOT_LEADING_KEY,
    STANDING_BY,
    call_metadata,
    channel_options,
    channel_security,
    servers_in,
)
from slacktide._rpc.specs import ERRORS_BY_CODE
from slacktide.errors import AccessDenied, SlacktideError, Unreachable

# gRPC would print its own account of each failed handshake and lost server. Unlike os.environ,
# putenv keeps the setting out of the environment that jobs inherit.
if "GRPC_VERBOSITY" not in os.environ:
    os.putenv("GRPC_VERBOSITY", "NONE")

# A server that has never answered is probably not there. One that has may be restarting.
FIRST_CONTACT_SECONDS = 2.0
OUTAGE_SECONDS = 30.0
# One that stands by may be about to take over.
_TAKEOVER_SECONDS = 15.0

_CALL_SECONDS = 60.0
_GRACE_SECONDS = 3.0
_UNREMARKABLE_SECONDS = 0.5
_RETRY_PAUSE_SECONDS = 0.1
_OPTIONS: dict[str, int | str] = {
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 4_000,
}
# A server that is shutting down cancels the calls in flight.
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)

Stub = TypeVar("Stub")
Request = TypeVar("Request")
Response = TypeVar("Response")


class _PagedRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


PagedRequest = TypeVar("PagedRequest", bound=_PagedRequest)
Page = TypeVar("Page", bound=_Page)


class NoAnswer(Unreachable):
    """The server went away with the request in hand, and may have acted on it."""


class Connection:
    """A connection calls whichever of its addresses answers. Threads may share one."""

    def __init__(
        self,
        credentials: Credentials,
        *,
        denial_advice: str = "ask for a new invite, and run `slacktide login INVITE`",
        stored_in: Path | None = None,
    ) -> None:
        """Servers that it hears of are noted in the file that the credentials are `stored_in`."""
        self.on_outage: Callable[[str], None] = lambda message: None
        self._stored_in = stored_in
        self._heard_of: list[str] | None = None
        self._learning = threading.RLock()
        # The last for each address is in use. Earlier ones may still carry calls.
        self._channels: list[tuple[str, grpc.Channel]] = []
        self._dial(credentials)
        self._metadata = call_metadata(credentials)
        self._denial_advice = denial_advice
        self._current = 0
        self.has_answered = False
        self._announced = False
        self._closed = False

    @property
    def address(self) -> str:
        """The one that calls go to at present."""
        return self._addresses[self._current]

    def close(self) -> None:
        with self._learning:
            self._closed = True
        for _, channel in self._channels:
            channel.close()

    def call(
        self,
        service: type[Stub],
        method: "Callable[[Stub], grpc.UnaryUnaryMultiCallable[Request, Response]]",
        request: Request,
        *,
        repeatable: bool = True,
        patience: float = OUTAGE_SECONDS,
        deadline: float = float("inf"),
    ) -> Response:
        """Ride out an outage of `patience` seconds, if the call is safe to make twice.

        A monotonic `deadline` cuts it short, but each try gets a moment.
        """
        outage = _Outage()
        while True:
            outage.tried = self._current
            seconds = min(max(deadline - time.monotonic(), 0) + _GRACE_SECONDS, _CALL_SECONDS)
            try:
                response, call = method(self._stub(service, outage.tried)).with_call(
                    request, metadata=self._metadata, timeout=seconds
                )
            except grpc.RpcError as error:
                outage.sent |= error.code() in _TRANSIENT and not _never_sent(error)
                if outage.sent and not repeatable:
                    raise NoAnswer(
                        f"the server at {self._addresses[outage.tried]} went away before it "
                        "answered: check whether the request took effect before you repeat it"
                    ) from None
                self._recover(error, outage, patience if time.monotonic() < deadline else 0)
            else:
                self.has_answered, self._announced = True, False
                self._learn(call.trailing_metadata())
                return response

    def pages(
        self,
        service: type[Stub],
        method: "Callable[[Stub], grpc.UnaryUnaryMultiCallable[PagedRequest, Page]]",
        request: PagedRequest,
        *,
        patience: float = OUTAGE_SECONDS,
    ) -> Iterator[Page]:
        while True:
            yield (page := self.call(service, method, request, patience=patience))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def watch(
        self,
        service: type[Stub],
        method: "Callable[[Stub], grpc.UnaryStreamMultiCallable[Request, Response]]",
        request: Request,
        timeout: float | None,
    ) -> Iterator[Response]:
        """Read a stream, and open it again whenever it ends, until the caller or time stops it."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        outage = _Outage()
        while (left := deadline - time.monotonic()) > 0:
            tried = self._current
            stream = method(self._stub(service, tried))(
                request, metadata=self._metadata, timeout=None if timeout is None else left
            )
            try:
                for response in self._replies(stream):
                    self.has_answered, self._announced, outage = True, False, _Outage()
                    yield response
                time.sleep(_RETRY_PAUSE_SECONDS)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    outage.tried = tried
                    self._recover(error, outage, float("inf"))
            finally:
                stream.cancel()

    def converse(
        self,
        service: type[Stub],
        method: "Callable[[Stub], grpc.StreamStreamMultiCallable[Request, Response]]",
        requests: Iterator[Request],
    ) -> Iterator[Response]:
        """One two-way stream. After `Unreachable`, the next one tries the next address."""
        tried = self._current
        stream = method(self._stub(service, tried))(requests, metadata=self._metadata)
        try:
            yield from self._replies(stream)
        except grpc.RpcError as error:
            outage = _Outage(tried=tried)
            self._move_on(error, outage)
            raise Unreachable(outage.in_words(error, self._addresses[tried])) from None
        finally:
            stream.cancel()

    def _dial(self, credentials: Credentials) -> None:
        """Another thread may hold a place in the list of addresses, so it only ever grows."""
        security = channel_security(credentials)
        options = list((_OPTIONS | dict(channel_options(credentials))).items())
        self._channels += [
            (address, grpc.secure_channel(f"dns:///{address}", security, options))
            for address in credentials.addresses
        ]
        self.credentials, self._addresses = credentials, credentials.addresses
        self._stubs: dict[tuple[object, int], Any] = {}

    def _learn(self, metadata: object) -> None:
        # A server that is alone sends none, with every reply.
        if not metadata and self._heard_of == []:
            return
        servers = servers_in(metadata)
        if servers is None or servers == self._heard_of:
            return
        with self._learning:
            self._heard_of = servers
            self._add(servers)
            if self._stored_in:
                remember_servers(self._stored_in, self.credentials.token, servers)

    def _learn_from_the_file(self) -> None:
        """Another process may have heard of a server while this one was idle."""
        if self._stored_in:
            with contextlib.suppress(OSError, SlacktideError):
                stored = load_credentials(self._stored_in)
                if stored.authority == self.credentials.authority:
                    self._add(stored.addresses)

    def _add(self, servers: list[str]) -> None:
        with self._learning:
            new = [server for server in servers if server not in self._addresses]
            if new and not self._closed:
                self._dial(replace(self.credentials, server=",".join(self._addresses + new)))

    def _replies(self, stream: Any) -> Iterator[Any]:
        """The headers count only once a reply has shown that a leader sent them."""
        for reply in islice(stream, 1):
            self._learn(stream.initial_metadata())
            yield reply
        yield from stream

    def _stub(self, service: type[Stub], current: int) -> Stub:
        if self._closed:
            raise SlacktideError("this client is closed")
        stubs = self._stubs
        if (service, current) not in stubs:
            channel = dict(self._channels)[self._addresses[current]]
            stubs[service, current] = cast(Any, service)(channel)
        stub: Stub = stubs[service, current]
        return stub

    def _move_on(self, error: grpc.RpcError, outage: "_Outage") -> None:
        """Turns to the next address. Raises if no other would do better."""
        if self._closed:
            raise SlacktideError("this client is closed") from None
        address = self._addresses[outage.tried]
        if error.code() not in _TRANSIENT:
            raise self._refusal(error, address) from None
        outage.note(error, address)
        if servers_in(trailers := error.trailing_metadata()):
            self._learn(trailers)
        self._learn_from_the_file()
        # Another thread may have moved on already.
        if self._current == outage.tried:
            self._current = (outage.tried + 1) % len(self._addresses)

    def _recover(self, error: grpc.RpcError, outage: "_Outage", patience: float) -> None:
        """Return when the call should be made again, and raise if it should not."""
        self._move_on(error, outage)
        if outage.failures % len(self._addresses):
            return
        if outage.impostor and not outage.not_leading:
            raise AccessDenied(
                f"the server at {outage.impostor} is not the cluster that you logged in to (its "
                "certificate differs): check the address, or log in again with a new invite"
            ) from None
        if not self.has_answered:
            standby = STANDING_BY in outage.not_leading.values()
            patience = max(min(patience, _TAKEOVER_SECONDS) * standby, FIRST_CONTACT_SECONDS)
        everywhere = ", ".join(self._addresses)
        lasted = time.monotonic() - outage.since
        gave_no_answer = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and not self.has_answered
        if gave_no_answer or lasted >= patience:
            kind = NoAnswer if outage.sent else Unreachable
            raise kind(outage.in_words(error, everywhere)) from None
        if self.has_answered and lasted > _UNREMARKABLE_SECONDS and not self._announced:
            self._announced = True
            self.on_outage(f"the server at {everywhere} is away; waiting for it to come back")
        time.sleep(_RETRY_PAUSE_SECONDS)

    def _refusal(self, error: grpc.RpcError, address: str) -> SlacktideError:
        details = error.details() or ""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            advice = "" if ": " in details else f": {self._denial_advice}"
            return AccessDenied(f"the server at {address} refused the token: {details}{advice}")
        if kind := ERRORS_BY_CODE.get(error.code()):
            return kind(details)
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return SlacktideError(f"the server at {address} cannot do this: upgrade it")
        return SlacktideError(f"the server at {address} failed ({details}): see its log")


@dataclass
class _Outage:
    """An outage is what one call has learnt from its failed tries."""

    since: float = 0.0
    failures: int = 0
    # Whether the request may have reached the server.
    sent: bool = False
    # An address that answered with another cluster's certificate.
    impostor: str = ""
    # The place of the address that the last try went to.
    tried: int = 0
    # What each server that answered, but does not lead, last said of itself.
    not_leading: dict[str, str] = field(default_factory=dict)

    def note(self, error: grpc.RpcError, address: str) -> None:
        self.failures += 1
        self.since = self.since or time.monotonic()
        if _is_wrong_certificate(error):
            self.impostor = address
        if state := _trailer(error, NOT_LEADING_KEY):
            self.not_leading[address] = state
        elif _trailer(error, LOST_DATABASE_KEY):
            self.not_leading[address] = NO_DATABASE

    def in_words(self, error: grpc.RpcError, everywhere: str) -> str:
        for address, state in self.not_leading.items():
            if state != STANDING_BY:
                return (
                    f"the server at {address} cannot use its database, and takes no requests until "
                    "it can: try again later, or see its log"
                )
        if self.not_leading:
            return (
                f"no leader answers at {everywhere}, only a server that stands by: try again in a "
                "few seconds, or list every server in SLACKTIDE_SERVER, with commas"
            )
        return (
            f"no server answers at {everywhere} ({_cause(error)}): start one with "
            "`slacktide up` or `slacktide server`, or set SLACKTIDE_SERVER to its address"
        )


def _trailer(error: grpc.RpcError, wanted: str) -> str:
    trailers: Any = error.trailing_metadata() or ()
    return next((value for key, value in trailers if key == wanted), "")


# gRPC reports every failure to connect as UNAVAILABLE, and only its text tells them apart.
def _never_sent(error: grpc.RpcError) -> bool:
    details = (error.details() or "").lower()
    refused_unread = bool(_trailer(error, NOT_LEADING_KEY))
    return refused_unread or "failed to connect" in details or "resol" in details


def _is_wrong_certificate(error: grpc.RpcError) -> bool:
    details = error.details() or ""
    return "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details


def _cause(error: grpc.RpcError) -> str:
    details = error.details() or ""
    for sign, words in (
        ("refused", "connection refused"),
        ("resol", "the host name is unknown"),
        ("timed out", "timed out"),
        ("timeout", "timed out"),
        ("deadline", "timed out"),
        ("handshake", "what listens there is not Slacktide, or is very slow"),
    ):
        if sign in details.lower():
            return words
    return details.rpartition(": ")[2] or "connection lost"
