"""Asks when many jobs will start and end, in few calls."""

from collections.abc import Sequence

from slacktide._rpc import replies
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import jobs_pb2
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.results import JobForecast

_JOBS_AT_ONCE = 1_000


def forecasts(connection: Connection, ids: Sequence[int]) -> dict[int, JobForecast]:
    """Jobs that do not exist are left out."""
    found = {}
    for first in range(0, len(ids), _JOBS_AT_ONCE):
        request = jobs_pb2.ForecastRequest(jobs=ids[first : first + _JOBS_AT_ONCE])
        for each in connection.call(JobsStub, lambda jobs: jobs.Forecast, request).forecasts:
            found[each.job] = replies.read(JobForecast, each)
    return found
