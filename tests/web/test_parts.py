import asyncio
import subprocess
import sys
from types import SimpleNamespace

from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import CapacityChange
from slacktide_rm.journal import Journal, Reader
from slacktide_rm.web import trends
from slacktide_rm.web.series import StepSeries
from slacktide_rm.web.sessions import MAX_PER_TOKEN, ShortLivedSecrets


def test_a_secret_expires_and_a_token_has_only_so_many():
    clock = SimpleNamespace(now=0.0)
    issued = ShortLivedSecrets(10, lambda: clock.now)
    other = issued.issue("bo")
    oldest, *rest = [issued.issue("ana") for _ in range(MAX_PER_TOKEN + 1)]
    assert [issued.token_of(s) for s in (other, oldest, rest[0])] == ["bo", "", "ana"]
    clock.now = 10
    assert issued.token_of(other) == ""


def test_a_brief_shrink_survives_downsampling():
    steps = StepSeries()
    for at, cores in [(25, 8), (51, 1), (51.001, 8), (75, 4), (85, 16)]:
        steps.set(at, 1000 * cores)
    assert steps.lows(0, 100, 10) == [None, None, 8, 8, 8, 1, 8, 4, 4, 16]
    assert steps.at_ends(0, 100, 10) == [None, None, 8, 8, 8, 8, 8, 4, 16, 16]
    assert StepSeries().lows(0, 1, 2) == StepSeries().at_ends(0, 1, 2) == [None, None]


def test_samples_are_bounded_and_keep_their_start_and_their_recent_end():
    steps = StepSeries()
    for at in range(5000):
        steps.set(at, at % 2)
        steps.thin(100)
    assert len(steps.times) == len(steps.millicores) <= 100
    assert (steps.times[0], list(steps.times[-50:])) == (0, list(range(4950, 5000)))


def test_trends_read_the_last_day_in_pieces(location, monkeypatch):
    monkeypatch.setattr(trends, "_PIECE", 2)
    now, journal = 10.0 * trends.DAY_SECONDS, Journal(location)
    changes = Changes(JobChanges(), {}, [], 6, 1)
    journal.begin_epoch()
    history = [(1, "a", 8000), (2, "b", 4000), (3, "c", 1000), (4, "c", None), (5, "a", 6000)]
    history += [(now - 30, "a", 2000), (now - 20, "b", 5000), (now - 10, "a", 3000)]
    changes.capacity += [CapacityChange(*change) for change in history]
    for job, ended_at in enumerate([5.0, now - 9, now - 9, now - 9, now - 1], 1):
        record = JobRecord(job, "ana", "", "short", 3, 0.0, ended_at=ended_at, suspensions=1)
        record.saved_core_seconds = 10.0**job
        changes.jobs.jobs[job] = record
    journal.commit(journal.encode(changes, now))

    async def read(query):
        with Reader(location) as reader, reader.one_moment():
            return query(reader)

    # Job 5 has been retried since.
    cluster = SimpleNamespace(jobs=SimpleNamespace(managers={5: SimpleNamespace(record=record)}))
    seen = trends.Trends(SimpleNamespace(read=read, now=lambda: now, cluster=cluster))
    capacity = asyncio.run(seen.capacity())
    assert capacity.total.at_ends(now - 45, now - 5, 4) == [10, 6, 7, 8]
    assert list(capacity.shrinks) == [trends.Shrink(now - 30, "a", 6, 2)]
    assert asyncio.run(seen.savings()) == trends.Savings(111_100, 0, 4, 0)
    journal.close()


def test_a_server_starts_without_the_web_stack():
    stack = {"h11", "slacktide_rm.web.app", "prometheus_client"}
    script = f"import sys, slacktide_rm.server; print({stack} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"
