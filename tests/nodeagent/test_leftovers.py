"""What a command leaves running gets time to finish its output."""

import contextlib
import gzip
import os
import subprocess

import pytest

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.capture import Capture
from slacktide_nodeagent.keeper.leftovers import LeftoverWait
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_output_through_process_substitution_is_whole(tmp_path, isolation):
    with driven(tmp_path, isolation) as keeper:
        late = keeper.run(["bash", "-c", "exec > >(sleep 0.2; sort -n) 2>&1; seq 3 -1 1"])
        assert (late.kind, late.exit_code, late.stdout_tail) == ("exited", 0, "1\n2\n3\n")
        script = "seq 3000 | tee >(sleep 0.2; gzip > x.gz) >/dev/null"
        keeper.run(["bash", "-c", script], "2", stdout="out", stderr="out")
        assert len(gzip.decompress((tmp_path / "x.gz").read_bytes()).split()) == 3000


@contextlib.contextmanager
def leftover(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE):
    with subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stdout) as process:
        try:
            yield [process.pid]
        finally:
            process.kill()


def test_a_daemon_is_not_waited_for_and_another_process_only_briefly():
    with leftover("sleep", "600", stdout=subprocess.DEVNULL) as pids:
        assert LeftoverWait([], 0).is_over(pids, 0)
    with leftover("sleep", "600", stdin=subprocess.PIPE) as pids:
        eventually(lambda: not procfs.works(pids[0]))
        assert [LeftoverWait([], 0).is_over(pids, now) for now in (1, 3)] == [False, True]


def test_a_filter_that_works_in_silence_is_waited_for_up_to_a_minute():
    with leftover("sh", "-c", "while :; do :; done", stdin=subprocess.PIPE) as pids:
        assert [LeftoverWait([], 0).is_over(pids, now) for now in (59, 61)] == [False, True]


def test_output_that_moves_or_waits_for_its_reader_prolongs_the_wait():
    capture = Capture("", 100, unread_limit_bytes=2)
    wait = LeftoverWait([capture], 0)
    with leftover("sleep", "600") as pids:
        for now in (50, 1000):
            os.write(capture.write_end, b"x")
            capture.pump()
            assert not wait.is_over(pids, now)
        assert wait.is_over(pids, 2000)
    os.close(capture.write_end)
    capture.close()
