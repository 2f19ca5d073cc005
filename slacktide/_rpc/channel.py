"""Holds the gRPC settings and metadata with which clients and agents dial a server."""

import os
from typing import Any

import grpc

from slacktide._host.home import Credentials, split_addresses
from slacktide.errors import InvalidInput

KEEPALIVE_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Without this one, a frozen peer goes unnoticed.
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# With another server to turn to, one that is frozen or cut off is given up within five seconds.
_FAILOVER_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 1_500),
    ("grpc.keepalive_timeout_ms", 3_000),
    ("grpc.http2.ping_timeout_ms", 3_000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 2_000),
]

# A server that does not lead refuses each call unread, with this trailer and one of these values.
NOT_LEADING_KEY = "slacktide-not-leading"
STANDING_BY = "is standing by"
NO_DATABASE = "cannot use its database"
# A leader that has lost its database sends this trailer. It may have acted on the request.
LOST_DATABASE_KEY = "slacktide-lost-database"
# A leader that is not alone lists the addresses of all servers under this key, with commas.
SERVERS_KEY = "slacktide-servers"

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    *KEEPALIVE_OPTIONS,
    # http_proxy would capture even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # A new channel must not inherit the backoff of an earlier one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
]


def channel_options(credentials: Credentials) -> list[tuple[str, int | str]]:
    """Any address will do, through a tunnel or a published port too: the name is checked apart."""
    options = dict(_CHANNEL_OPTIONS)
    if len(credentials.addresses) > 1:
        options.update(_FAILOVER_OPTIONS)
    return [*options.items(), ("grpc.ssl_target_name_override", credentials.server_name)]


def channel_security(credentials: Credentials) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(credentials.authority.encode())


def servers_in(metadata: Any) -> list[str] | None:
    """Those that a leader has listed. None if SLACKTIDE_SERVER leaves no choice."""
    if os.environ.get("SLACKTIDE_SERVER"):
        return None
    listed = next((value for key, value in metadata or () if key == SERVERS_KEY), "")
    try:
        return split_addresses(listed) if listed else []
    except InvalidInput:
        return None


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {credentials.token}"),)
