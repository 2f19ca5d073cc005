import os

import pytest

from slacktide_nodeagent.keeper import listener
from slacktide_nodeagent.keeper.capture import Capture
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.logs import Logs


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path, 2**30)


def feed(capture, data):
    os.write(capture.write_end, data)
    capture.pump()


def finish(capture):
    os.close(capture.write_end)
    capture.close()


def test_a_log_that_is_deleted_meanwhile_never_shows_bytes_at_the_wrong_offset(logs):
    capture = Capture(logs.stem(1) + ".out", 2**20, None)
    feed(capture, b"first")
    os.unlink(logs.stem(1) + ".out")
    feed(capture, b"lost")
    feed(capture, b"third")
    finish(capture)
    assert logs.read(1, (0, 0), streaming=False) == [(9, b"third"), (0, b"")]


def test_a_task_goes_on_when_its_reader_is_gone_but_not_while_the_node_is_cut_off(
    logs, monkeypatch
):
    monkeypatch.setattr(listener, "READER_PATIENCE_SECONDS", -1)
    poller = Poller()
    pipes, capture = listener.PipeListener(poller), Capture(logs.stem(1) + ".out", 2**20, 0)
    os.write(capture.write_end, b"hello")
    pipes.listen_to(capture)
    for cut_off, size in ((True, 0), (False, 5)):
        pipes.check(readers_cut_off=cut_off)
        poller.run_once(0)
        assert capture.size == size
    finish(capture)


def test_logs_whose_reader_has_gone_cost_no_other_task_its_log(tmp_path):
    logs = Logs(tmp_path, 25_000)
    for attempt in range(1, 6):
        if attempt > 1:
            logs.expect_reader(attempt)
        (tmp_path / f"{attempt}.out").write_bytes(bytes(10_000))
        logs.ended(attempt, 10_000, 0)
    assert len(list(tmp_path.glob("*.out"))) == 5
