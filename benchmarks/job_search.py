"""What a search costs among 100,000 jobs that are written straight into a new journal.

python -m benchmarks.job_search [--journal URL]
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

import click

from benchmarks.markdown import table
from slacktide.api.v1.jobs_pb2 import ListJobsRequest
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_rm.config import ServerConfig
from slacktide_rm.config.journal_url import parse_journal_url
from slacktide_rm.core.instructions import Changes
from slacktide_rm.journal import Journal
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.job_search import JobSearch

JOBS = 100_000
SEARCHES = {
    "The first, which builds the index": {},
    "All, with a total": {},
    "One queue": {"queue": "long"},
    "Part of a name": {"search": "ple-4242"},
    "Two words that all jobs have": {"search": "align user"},
}


@click.command()
@click.option("--journal", metavar="URL", help="An empty PostgreSQL database, in place of SQLite.")
def main(journal: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        location = parse_journal_url(journal) if journal else Path(folder, "journal")
        with contextlib.closing(Journal(location)) as opened:
            fill(opened)
            rows = asyncio.run(measure(opened))
    table(f"Searches among {JOBS:,} jobs", ["Search", "Found", "Wait", "The RM's CPU time"], rows)


def fill(journal: Journal) -> None:
    now, changes = time.time(), Changes(JobChanges(), {}, [], JOBS + 1, 1)
    for job in range(1, JOBS + 1):
        names = f"user{job % 20}", f"align-sample-{job}", ("short", "long")[job % 2]
        changes.jobs.jobs[job] = JobRecord(job, *names, 3, now, JobState.SUCCEEDED, ended_at=now)
    journal.commit(journal.encode(changes, now))


async def measure(journal: Journal) -> list[list[str]]:
    rows = []
    with contextlib.closing(Runtime(journal, ServerConfig())) as runtime:
        running, search = asyncio.create_task(runtime.run()), JobSearch(runtime)
        for name, fields in SEARCHES.items():
            began = time.perf_counter(), time.process_time()
            page = await search.page(ListJobsRequest(count=True, page_size=50, **fields), ())
            spent = time.perf_counter() - began[0], time.process_time() - began[1]
            rows.append([name, f"{page.total:,}", *(f"{1000 * each:.0f} ms" for each in spent)])
        running.cancel()
    return rows


if __name__ == "__main__":
    main()
