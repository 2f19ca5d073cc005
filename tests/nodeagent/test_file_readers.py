"""The ends of a user's files are read by helper processes, which are used again."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from slacktide_nodeagent import file_readers, helpers


@pytest.fixture
def started(monkeypatch):
    processes = []

    def start_helper(*arguments):
        processes.append(helpers.start_helper(*arguments))
        return processes[-1]

    monkeypatch.setattr(file_readers, "start_helper", start_helper)
    monkeypatch.setattr(file_readers, "_LINGER_SECONDS", 3600)
    yield processes
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def readers():
    return file_readers.FileReaders(SimpleNamespace(of=lambda user: None))


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "line\nbreak").write_bytes(bytes(range(256)) * 20)
    return str(path)


END = bytes(range(256)) * 16, ""


def test_a_helper_reads_file_after_file_for_its_user_alone(readers, started, file, tmp_path):
    async def read():
        for _ in range(3):
            both = readers.end_of(file, "ann"), readers.end_of(str(tmp_path), "ann")
            assert await asyncio.gather(*both) == [END, (b"", "it is not a regular file")]
        assert len(started) == 2
        assert await readers.end_of(file, "bob") == END
        assert len(started) == 3

    asyncio.run(read())


def test_a_helper_that_does_not_answer_is_killed_and_replaced(readers, started, file):
    async def read():
        await readers.end_of(file, "ann")
        os.kill(started[0].pid, signal.SIGSTOP)
        await asyncio.to_thread(os.waitid, os.P_PID, started[0].pid, os.WSTOPPED)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await readers.end_of(file, "ann")
        assert await readers.end_of(file, "ann") == END
        assert await asyncio.to_thread(started[0].wait) == -signal.SIGKILL

    asyncio.run(read())


def test_a_helper_ends_when_no_more_is_asked(readers, started, file, monkeypatch):
    monkeypatch.setattr(file_readers, "_LINGER_SECONDS", 0)

    async def read():
        await readers.end_of(file, "ann")
        await asyncio.to_thread(started[0].wait)
        assert await readers.end_of(file, "ann") == END

    asyncio.run(read())
