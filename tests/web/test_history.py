"""The cores in use, as one server hands them on to the next."""

import asyncio
import contextlib
from types import SimpleNamespace

from slacktide_rm.journal import Journal, Reader, used_cores
from slacktide_rm.web.sampling import Sampler


class Server:
    """This is as much of a runtime as a sampler needs, with a real journal."""

    def __init__(self, journal, at):
        self.journal, self.at, self.used, self.writes = journal, at, {}, 0
        nodes = SimpleNamespace(used_millicores=lambda: self.used)
        self.cluster = SimpleNamespace(scheduler=SimpleNamespace(nodes=nodes))
        self.sampler = Sampler(self)
        asyncio.run(self.sampler.resume())

    def now(self):
        return self.at

    async def read(self, query):
        with Reader(self.journal.location) as reader, reader.one_moment():
            return query(reader)

    async def write(self, change):
        self.writes += 1
        change(self.journal)

    def sample(self, at, **used):
        self.at, self.used = at, used
        asyncio.run(self.sampler.sample())


def test_the_next_server_knows_the_past_and_when_nobody_was_looking(location):
    with contextlib.closing(Journal(location)) as journal:
        first = Server(journal, 1000)
        first.sample(1005, a=0, b=0)
        first.sample(1015, a=2000, b=0)
        first.sample(1029, a=2000, b=500)
        second = Server(journal, 1050)
        second.sample(1055, a=1000)
        second.sample(1065)
        writes = second.writes
        second.sample(1085)
        assert second.writes == writes
        used = Server(journal, 1095).sampler.used
    assert used.total.at_ends(990, 1090, 10) == [None, 0, 2, 2.5, None, None, 1, 0, 0, 0]
    assert used.of("b").at_ends(990, 1090, 10) == [None, 0, 0, 0.5, None, None, 0, 0, 0, 0]
    assert used.of("idle").at_ends(1020, 1060, 4) == [0, None, None, 0]


def test_what_is_kept_is_bounded_and_reaches_back_a_day(location):
    times = [*range(0, 200_000, 100), *range(200_000, 204_000, 3)]
    with contextlib.closing(Journal(location)) as journal:
        journal.commit([step for at in times for step in used_cores.saving(float(at), {"a": at})])
    with Reader(location) as reader, reader.one_moment():
        kept = [at for at, _ in used_cores.samples(reader)]
    assert len(kept) < 500
    assert times[-1] - 87_000 < kept[0] <= times[-1] - 86_400 + 300
    assert kept[-1] == times[-1]
