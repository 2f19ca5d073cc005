"""This module finds the jobs that are due a higher rank, without a look at all the others."""

from collections.abc import Iterator

from slacktide_scheduler.model.work import JobEntry
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting import order

# How many times in each step of ageing the ranks are looked at.
LOOKS = 10


class Ageing:
    """This is a calendar of the rises in rank. A page is the time between two looks."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._page_seconds = policy.age_after_seconds / LOOKS
        self._pages: dict[int, dict[JobEntry, None]] = {}
        self._page_of: dict[JobEntry, int] = {}

    def set_rank(self, job: JobEntry, now: float) -> None:
        """Bring its rank up to date, and note when that will next rise."""
        policy = self._policy
        job.rank = order.rank(job, policy, now)
        if policy.order.ranks_jobs and not job.starved:
            page = self._page_of[job] = int(order.next_rise(job, policy) / self._page_seconds)
            self._pages.setdefault(page, {})[job] = None

    def forget(self, job: JobEntry) -> None:
        if (page := self._page_of.pop(job, None)) is not None:
            del self._pages[page][job]
            if not self._pages[page]:
                del self._pages[page]

    def risen(self, now: float) -> Iterator[JobEntry]:
        # A little ahead, in case a time at the edge of a page was rounded up.
        last = now / self._page_seconds + 0.001
        for page, jobs in self._pages.items():
            if page <= last:
                yield from (job for job in jobs if job.rank != order.rank(job, self._policy, now))
