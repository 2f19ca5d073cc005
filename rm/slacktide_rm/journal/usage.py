"""This is the record of who used how much. It outlives jobs, and grows coarser with age."""

from collections import defaultdict
from itertools import zip_longest

from slacktide.spec import TaskState
from slacktide_rm.core.usage import DAY, HOUR, MINUTE, QUARTER_HOUR, SLOT_WIDTHS, UsageTally
from slacktide_rm.journal.database import Batch, Database
from slacktide_rm.journal.reader import decode_job, decode_task

# For how many days slots of each width stay, before they join wider ones or, the last, go.
_KEPT_DAYS = {MINUTE: 1, QUARTER_HOUR: 40, HOUR: 400, DAY: 3653}
_ADDING = (
    "ON CONFLICT (width, start, owner, queue) "
    "DO UPDATE SET core_seconds = usage.core_seconds + excluded.core_seconds"
)
_CHARGE = f"INSERT INTO usage VALUES (?, ?, ?, ?, ?) {_ADDING}"
# A slot that straddles an edge of the period counts in proportion.
_SUMS = """
SELECT owner, queue, sum(core_seconds * (
    CASE WHEN start + width < ?3 THEN start + width ELSE ?3 END
    - CASE WHEN start > ?2 THEN start ELSE ?2 END
) / width)
FROM usage WHERE width = ?1 AND start > ?2 - ?1 AND start < ?3 GROUP BY owner, queue
"""


def charges(tally: UsageTally) -> Batch:
    return [(_CHARGE, [(*account, amount) for account, amount in tally.used.items()])]


def ageing(now: float) -> Batch:
    old = {width: (width, int(now) - days * DAY) for width, days in _KEPT_DAYS.items()}
    batch: Batch = []
    for width, wider in zip_longest(SLOT_WIDTHS, SLOT_WIDTHS[1:]):
        if wider:
            merge = (
                f"INSERT INTO usage SELECT {wider}, start / {wider} * {wider}, owner, queue, "
                "sum(core_seconds) FROM usage WHERE width = ? AND start < ? "
                f"GROUP BY 2, 3, 4 {_ADDING}"
            )
            batch.append((merge, [old[width]]))
        batch.append(("DELETE FROM usage WHERE width = ? AND start < ?", [old[width]]))
    return batch


def core_seconds(
    database: Database, since: int, until: int, now: float
) -> dict[tuple[str, str], float]:
    """By user and queue. Read it all from one commit, or a report in between would count twice."""
    sums = defaultdict[tuple[str, str], float](float)
    for width in SLOT_WIDTHS:
        for user, queue, amount in database.execute(_SUMS, (width, since, until)).fetchall():
            sums[user, queue] += amount
    # An attempt has been charged up to its last report.
    for job_row, task_row in database.execute(
        "SELECT (SELECT record FROM jobs WHERE id = job), record "
        "FROM tasks INDEXED BY tasks_under_way WHERE ended = 0 AND state = ?",
        (TaskState.RUNNING.value,),
    ):
        job, attempt = decode_job(job_row), decode_task(task_row).attempt
        assert attempt
        if (seconds := min(until, now) - max(since, attempt.since)) > 0:
            sums[job.user, job.queue] += seconds * attempt.millicores / 1000
    return sums
