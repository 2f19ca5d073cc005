"""Asks the server who used how much."""

import time
from typing import NamedTuple

from slacktide._formats.dates import Moment, parse_span
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import cluster_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.errors import InvalidInput
from slacktide.results import Usage

_DEFAULT_SINCE = "30d"


class Period(NamedTuple):
    since: float
    # None is now, by the server's clock.
    until: float | None


def parse_period(since: Moment | None, until: Moment | None) -> Period:
    """A day or a month at either end is included whole."""
    now = time.time()
    end = now if until is None else parse_span(until, now).end
    if since is None:
        start = parse_span(_DEFAULT_SINCE, min(end, now)).start
    else:
        start = parse_span(since, now).start
    if start > end:
        raise InvalidInput("the period begins after it ends: give an earlier --since")
    return Period(start, end if end < now else None)


def fetch_usage(connection: Connection, period: Period) -> list[Usage]:
    request = cluster_pb2.GetUsageRequest(since=period.since, until=period.until)
    reply = connection.call(ClusterStub, lambda cluster: cluster.GetUsage, request)
    return [
        Usage(
            user=row.user,
            queue=row.queue,
            core_hours=row.core_seconds / 3600,
            recent_share=row.recent_share,
        )
        for row in reply.usage
    ]
