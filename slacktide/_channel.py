"""How clients and agents dial the resource manager."""

import grpc

from slacktide._home import Credentials

KEEPALIVE_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Without this one, a frozen peer goes unnoticed.
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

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
    return [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", credentials.server_name)]


def channel_security(credentials: Credentials) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(credentials.authority.encode())


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {credentials.token}"),)
