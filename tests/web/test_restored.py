import asyncio
import contextlib
from types import SimpleNamespace

from slacktide_jobmanager.records import JobChanges
from slacktide_rm.config import ServerConfig
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import CapacityChange
from slacktide_rm.journal import Journal, Reader, copying
from slacktide_rm.web.trends import Trends


def record(location, at, millicores):
    changes = Changes(JobChanges(), {}, [CapacityChange(at, "a", millicores)], 1, 1)
    with contextlib.closing(Journal(location)) as journal:
        journal.commit(journal.encode(changes, at))


def test_the_trend_of_capacity_reaches_back_before_a_restore(location, tmp_path):
    record(tmp_path / "old", 1000.0, 8000)
    record(tmp_path / "old", 1010.0, 2000)
    copying.back_up(tmp_path / "old", tmp_path / "backup")
    copying.restore(tmp_path / "backup", location, ServerConfig(), 1015.0)
    record(location, 1020.0, 4000)

    async def read(query):
        with Reader(location) as reader, reader.one_moment():
            return query(reader)

    capacity = asyncio.run(Trends(SimpleNamespace(read=read, now=lambda: 1030.0)).capacity())
    assert capacity.total.at_ends(995, 1025, 3) == [8, 2, 4]
