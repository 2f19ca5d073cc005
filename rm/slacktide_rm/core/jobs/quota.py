"""This module bounds the memory that one user's unended jobs take in the RM."""

from collections import Counter
from collections.abc import Iterable

from msgspec.msgpack import encode

from slacktide._formats.job_rules import earlier_stages
from slacktide._formats.units import format_size
from slacktide.errors import Refused
from slacktide.spec import JobSpec, StageSpec

MAX_USER_JOBS = 250_000
MAX_USER_BYTES = 2 * 2**30
# What objects take beyond their text.
_JOB_BYTES = 2_000
_STAGE_BYTES = 3_000
_ITEM_BYTES = 120


def job_bytes(spec: JobSpec, stages: Iterable[StageSpec]) -> int:
    """`spec` is without its stages, as a manager holds it."""
    own = _JOB_BYTES + len(encode(spec)) + _ITEM_BYTES * len(spec.env)
    return own + sum(map(stage_bytes, stages))


def stage_bytes(spec: StageSpec) -> int:
    lists = (spec.env, spec.command, spec.inputs, spec.each_input, earlier_stages(spec))
    # An array's text can stand for a range in every few characters.
    items = sum(map(len, lists)) + (spec.array or "").count(",")
    if sheet := spec.each_row:
        items += len(sheet.rows) * (len(sheet.columns) + 1)
    return _STAGE_BYTES + len(encode(spec)) + _ITEM_BYTES * items


class Quota:
    def __init__(self, command_bytes: Counter[str]) -> None:
        """The managers keep `command_bytes` up to date, for each user."""
        self._command_bytes = command_bytes
        self.jobs_by_user = Counter[str]()
        self._bytes_by_user = Counter[str]()
        self._bytes_by_job: dict[int, int] = {}

    def check(self, user: str, size: int, *, new_job: bool = True) -> None:
        if new_job and self.jobs_by_user[user] >= MAX_USER_JOBS:
            raise Refused(
                f"{user} is at the limit of {MAX_USER_JOBS:,} unended jobs for one user: "
                "submit again when some have ended, or use an array"
            )
        if self._bytes_by_user[user] + self._command_bytes[user] + size > MAX_USER_BYTES:
            raise Refused(
                f"the unended jobs of {user} would pass the limit of "
                f"{format_size(MAX_USER_BYTES)} of the server's memory for one user: "
                "submit again when some have ended, or use an array"
            )

    def charge(self, user: str, job: int, size: int) -> None:
        self.jobs_by_user[user] += job not in self._bytes_by_job
        self._bytes_by_job[job] = self._bytes_by_job.get(job, 0) + size
        self._bytes_by_user[user] += size

    def release(self, user: str, job: int) -> None:
        self._bytes_by_user[user] -= self._bytes_by_job.pop(job)
        self.jobs_by_user[user] -= 1
        if not self.jobs_by_user[user]:
            del self.jobs_by_user[user], self._bytes_by_user[user]
