"""Draws jobs' progress bars on a terminal."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slacktide._cli.forecast import brief_forecast
from slacktide._cli.output import tally
from slacktide._client.forecasts import forecasts
from slacktide._client.job import Job
from slacktide._formats.text import printable
from slacktide._formats.units import format_duration
from slacktide.errors import SlacktideError
from slacktide.results import JobForecast, JobStatus
from slacktide.spec import TaskState

_BARS_SHOWN = 12
_POLL_SECONDS = 1
# A job that is over before the first has no need of a forecast.
_FIRST_FORECAST_SECONDS, _FORECAST_SECONDS = 1, 10


def terminal() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def show_progress(jobs: Sequence[Job], statuses: list[JobStatus]) -> None:
    """Draws until all have ended. It follows the first that has not, and polls the others."""
    with (
        _forecasts_of(jobs, statuses) as known,
        Live(console=terminal(), get_renderable=lambda: _job_bars(statuses, known)),
    ):
        for place, job in enumerate(jobs):
            while not statuses[place].state.ended:
                with contextlib.suppress(TimeoutError):
                    for status in job.watch(_POLL_SECONDS):
                        statuses[place] = status
                for other in _shown(statuses):
                    if other > place and not statuses[other].state.ended:
                        with contextlib.suppress(TimeoutError):
                            statuses[other] = next(jobs[other].watch(_POLL_SECONDS))


def bars(rows: Sequence[tuple[str, Mapping[TaskState, int], str]]) -> Table:
    """Each row has a bar's label, its counts of tasks by state, and a remark."""
    table = Table.grid(padding=(0, 2))
    for label, counts, note in rows:
        total = sum(counts.values())
        ended = sum(count for state, count in counts.items() if state.ended)
        spoiled = ended > counts.get(TaskState.SUCCEEDED, 0)
        colour = "red" if spoiled else "green"
        others = dict(counts)
        others.pop(TaskState.SUCCEEDED, None)
        table.add_row(
            Text(printable(label)),
            ProgressBar(total or 1, ended, 20, complete_style=colour, finished_style=colour),
            Text(f"{ended:,}/{total:,}", justify="right"),
            Text("  ".join(filter(None, (note, tally(others))))),
        )
    return table


@contextlib.contextmanager
def _forecasts_of(
    jobs: Sequence[Job], statuses: Sequence[JobStatus]
) -> Iterator[Mapping[int, JobForecast]]:
    """A thread keeps them up to date, so that a slow answer does not delay the news of an end."""
    known: dict[int, JobForecast] = {}
    over = threading.Event()

    def ask() -> None:
        pause = _FIRST_FORECAST_SECONDS
        while not over.wait(pause):
            shown = [statuses[place].id for place in _shown(statuses)]
            with contextlib.suppress(SlacktideError):
                known.update(latest := forecasts(jobs[0]._connection, shown))
                is_ready = all(each.reason != "not_ready" for each in latest.values())
                pause = _FORECAST_SECONDS if is_ready else _FIRST_FORECAST_SECONDS

    threading.Thread(target=ask, daemon=True).start()
    try:
        yield known
    finally:
        over.set()


def _shown(statuses: Sequence[JobStatus]) -> list[int]:
    unfinished_first = sorted(range(len(statuses)), key=lambda place: statuses[place].state.ended)
    return sorted(unfinished_first[:_BARS_SHOWN])


def _job_bars(statuses: Sequence[JobStatus], known: Mapping[int, JobForecast]) -> RenderableType:
    rows = []
    for status in (statuses[place] for place in _shown(statuses)):
        age = format_duration(round(max((status.ended_at or time.time()) - status.submitted_at, 0)))
        note = age + " held" * status.held
        if status.id in known and not (status.held or status.state.ended):
            note += f"  {brief_forecast(known[status.id])}"
        rows.append((f"{status.id} {status.name[:20]}", status.counts, note))
    table = bars(rows)
    if len(statuses) > len(rows):
        table.add_row(f"and {len(statuses) - len(rows):,} more")
    return table
