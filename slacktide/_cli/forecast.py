"""Puts a job's forecast into words."""

import contextlib
import time

from slacktide._cli.output import moment
from slacktide._client.job import Job
from slacktide._formats.units import format_duration
from slacktide.errors import SlacktideError
from slacktide.results import JobForecast, JobStatus, TimeRange


def forecast_if_any(job: Job, status: JobStatus) -> JobForecast | None:
    """What else there is to say of a job is worth showing without one."""
    with contextlib.suppress(SlacktideError):
        return None if status.state.ended else job.forecast()
    return None


def forecast_lines(forecast: JobForecast | None) -> list[str]:
    if forecast is None:
        return []
    lines = [
        f"Likely {event}: {_times(likely)} ({_from_now(likely)})"
        for event, likely in (("start", forecast.start), ("end", forecast.end))
        if likely
    ]
    if forecast.detail:
        lines.append(f"No forecast{' of its end' if lines else ''}: {forecast.detail}")
    return lines


def brief_forecast(forecast: JobForecast) -> str:
    events = (("starts", forecast.start), ("ends", forecast.end))
    words = [f"{event} {_from_now(likely)}" for event, likely in events if likely]
    if forecast.reason and not words:
        return f"no forecast ({forecast.reason})"
    return ", ".join(words)


def _times(likely: TimeRange) -> str:
    return _span(moment(likely.early), moment(likely.late))


def _from_now(likely: TimeRange) -> str:
    now = time.time()
    return "in " + _span(_roughly(likely.early - now), _roughly(likely.late - now))


def _roughly(seconds: float) -> str:
    unit = 60 if seconds > 600 else 1
    return format_duration(max(round(seconds / unit), 0) * unit)


def _span(early: str, late: str) -> str:
    return early if early == late else f"{early} to {late}"
