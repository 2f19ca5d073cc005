"""These checks need the agent's credentials: whether the server answers, and the date."""

import ctypes
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import grpc
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slacktide._host.home import NODE_FILE, Credentials, home, load_credentials
from slacktide._rpc import invite as invites
from slacktide._rpc.channel import (
    NOT_LEADING_KEY,
    call_metadata,
    channel_options,
    channel_security,
)
from slacktide.errors import SlacktideError
from slacktide_nodeagent.doctor.finding import Finding, Health, broken, from_message, limited, ok

_ANSWER_SECONDS = 10
_JOIN = "start the agent with SLACKTIDE_JOIN set to what `slacktide invite node` prints"
_SET_THE_CLOCK = "run a time service, as with `timedatectl set-ntp true`"
_DENIALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_TIME_ERROR = 5
_TIMEX_BYTES = 512


def check_server(stored: Path, invite: str | None) -> Iterator[Finding]:
    """`stored` is where the agent keeps its token once it has joined."""
    try:
        if invite and not stored.exists():
            # Its secret is not sent, so it is not used up.
            address = invites.as_guest(invite).server
            yield ok(f"the server at {address} is the one that made the invite")
            return
        credentials = _credentials(stored)
    except FileNotFoundError:
        yield broken(f"this node has not joined a cluster, and {home()} holds no server", _JOIN)
    except OSError as error:
        yield broken(f"{error.filename}: {error.strerror}", "run this as the agent's account")
    except SlacktideError as error:
        yield from_message(Health.BROKEN, error)
    else:
        findings = [_ask(credentials, address) for address in credentials.addresses]
        if any(finding.health is Health.OK for finding in findings):
            findings = [limited(f.fact, f.step) if f.step else f for f in findings]
        yield from findings


def check_clock(stored: Path) -> Iterator[Finding]:
    """Leases use another clock, so the date matters only to certificates and to files' times."""
    now = datetime.now(UTC)
    try:
        authority = x509.load_pem_x509_certificate(_credentials(stored).authority.encode())
    except (OSError, ValueError, SlacktideError):
        pass
    else:
        if not authority.not_valid_before_utc <= now <= authority.not_valid_after_utc:
            fact = f"the cluster's certificate is not valid on this host's date, {now:%Y-%m-%d}"
            yield broken(fact, _SET_THE_CLOCK)
            return
    # With no mode set, this only reads.
    if ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) == _TIME_ERROR:
        fact = "nothing keeps the date right, so the times of logs and files may drift"
        yield limited(fact, _SET_THE_CLOCK)
    else:
        yield ok(f"the date is {now:%Y-%m-%d %H:%M} UTC")


def _credentials(stored: Path) -> Credentials:
    return load_credentials(stored if stored.exists() else home() / NODE_FILE)


def _ask(credentials: Credentials, address: str) -> Finding:
    security, options = channel_security(credentials), channel_options(credentials)
    try:
        with grpc.secure_channel(address, security, options) as channel:
            cast(Any, health_pb2_grpc.HealthStub(channel)).Check(
                health_pb2.HealthCheckRequest(),
                metadata=call_metadata(credentials),
                timeout=_ANSWER_SECONDS,
            )
    except grpc.RpcError as error:
        if error.code() in _DENIALS:
            return broken(f"{address} refuses this node's token", _JOIN)
        for key, standing in cast(Any, error.trailing_metadata()) or ():
            if key == NOT_LEADING_KEY:
                return ok(f"{address} answers, and {standing}")
        return broken(
            f"{address} does not answer ({error.details()})",
            "start the server, or open the way to its port, or set SLACKTIDE_SERVER to an address "
            "that reaches it",
        )
    return ok(f"{address} answers, and accepts this node's token")
