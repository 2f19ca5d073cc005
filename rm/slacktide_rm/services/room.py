"""This module words the remedy when the server has no room for a job's files or records."""

import sys

from slacktide._formats.units import format_size
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.explain.advice import Asker, run
from slacktide_rm.journal.archive import largest_jobs
from slacktide_rm.runtime import Runtime

_DELETE = "see `slacktide storage`, then run `slacktide delete ID` for jobs that can go"


async def remedy(runtime: Runtime, job: JobRecord, asker: Asker) -> str:
    if not asker.owns(job):
        return f"ask {job.user}, who can see how much room it needs"
    quota = runtime.holdings.quota_bytes
    needed = runtime.holdings.of(job.user) + runtime.cluster.jobs.bytes_awaiting_room(job.user)
    if needed <= quota:
        disk = asker.as_admin("free the server's disk, if that is full")
        return f"{_DELETE}; or {disk}"
    jobs = await runtime.read(lambda reader: largest_jobs(reader.database, job.user, sys.maxsize))
    deletable = sum(size for size, record in jobs if record.state.ended)
    sizes = f"{job.user} needs {format_size(needed)} so far, and may keep {format_size(quota)}"
    grant = asker.as_admin(
        f"raise user_storage to at least {(needed >> 20) + 1}M and {run('reload')}"
    )
    if needed - deletable <= quota:
        return f"{sizes}: {_DELETE}; or {grant}"
    cancel = run(f"cancel {job.id}")
    return f"{sizes}. Deleting ended jobs would not free enough: {grant}; or {cancel}"
