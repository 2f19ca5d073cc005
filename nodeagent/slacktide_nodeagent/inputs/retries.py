"""This module tries a request on the web again after an error that is likely to pass."""

import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import tenacity

T = TypeVar("T")

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_MOST_TRIES = 8
# The agent gives up on a source that is silent for all of `fetch_timeout`, and knows no cause.
_SHARE_OF_TIMEOUT = 0.75
_backoff = tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25)


def with_retries(request: Callable[[], T], timeout_seconds: float) -> T:
    """Raises the last error once the next pause would take the pauses past their bound."""

    def is_out_of_time(state: tenacity.RetryCallState) -> bool:
        return state.idle_for + state.upcoming_sleep > timeout_seconds * _SHARE_OF_TIMEOUT

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=_pause_seconds,
        stop=lambda state: state.attempt_number >= _MOST_TRIES or is_out_of_time(state),
        reraise=True,
    )(request)


def underlying(error: BaseException) -> BaseException:
    """fsspec calls every failure on the web "not found"."""
    return error.__cause__ or error if isinstance(error, FileNotFoundError) else error


def _may_pass(error: BaseException) -> bool:
    import aiohttp

    error = underlying(error)
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in _PASSING_STATUSES
    broke = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
    return broke and not isinstance(error, aiohttp.ClientSSLError)


def _pause_seconds(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    headers = getattr(error and underlying(error), "headers", None) or {}
    return max(_backoff(state), _seconds_asked(headers.get("Retry-After", ""), headers.get("Date")))


def _seconds_asked(retry_after: str, date: str | None) -> float:
    """It is a number of seconds, or a time by the server's clock."""
    if retry_after.isdecimal():
        return float(retry_after)
    until, now = parsedate_tz(retry_after), parsedate_tz(date or "")
    try:
        return mktime_tz(until) - (mktime_tz(now) if now else time.time()) if until else 0.0
    except (ValueError, OverflowError):
        return 0.0
