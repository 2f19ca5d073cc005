"""What the keeper uses again for task after task carries nothing from one to the next."""

import os

import psutil
import pytest

from slacktide_nodeagent.keeper import protocol as p
from slacktide_nodeagent.time_limit_files import TimeLimitFiles
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import GATE


@pytest.fixture
def keeper(tmp_path):
    with driven(tmp_path) as driver:
        yield driver


def test_a_task_has_no_signal_blocked(keeper):
    status = keeper.run(["grep", "SigBlk", "/proc/self/status"]).stdout_tail
    assert int(status.split()[1], 16) == 0


def test_each_task_has_its_own_variables_even_after_one_that_could_not_be_encoded(keeper):
    owns = [{"A": "1", "B": "2"}, {"A": "3", "B": "\0"}, {"A": "1", "B": "4"}, {"B": "5"}, {}]
    exits = [
        keeper.run('echo "$A,$B"', str(key), env={"A": "shared"}, own_env=own)
        for key, own in enumerate(owns)
    ]
    assert [each.stdout_tail for each in exits] == ["1,2\n", "", "1,4\n", "shared,5\n", "shared,\n"]
    assert "null byte" in exits[1].detail


def test_a_follower_that_cannot_start_is_reported_after_the_task_ahead_and_its_output(keeper):
    keeper.spawn(f"{GATE}; echo last words")
    keeper.spawn(["true", "x" * 9 * 2**20], "2", behind="1")
    keeper.run("touch go", "3")
    ahead, follower = keeper.expect(p.Exited), keeper.expect(p.Exited)
    assert (ahead.key, ahead.stdout_tail, ahead.successor) == ("1", "last words\n", "2")
    assert (follower.key, follower.kind) == ("2", "start_failed")


@pytest.mark.parametrize("size", [1, 447, 448, 449, 60_000])
def test_what_a_follower_left_in_its_pipe_reaches_its_log_whole(keeper, size):
    keeper.spawn(GATE)
    keeper.spawn(["head", "-c", str(size), "/dev/zero"], "2", behind="1")
    keeper.run("touch go", "3")
    assert keeper.expect(p.Exited, "2").stdout_bytes == size
    assert (keeper.folder / "2.out").read_bytes() == bytes(size)
    assert not (keeper.folder / "2.err").exists()


@pytest.mark.parametrize("isolation", ISOLATIONS[1:])
def test_the_keeper_closes_the_counters_of_the_cgroups_that_it_removes(tmp_path, isolation):
    with driven(tmp_path, isolation) as keeper:
        process = psutil.Process(keeper.process.pid)
        for key in "123":
            assert keeper.run(["true"], key).cpu_seconds > 0
        keeper.spawn(["sleep", "600"], "4")
        keeper.send(p.Stop("4", "stopped", grace_seconds=0))
        keeper.expect(p.Exited, "4")
        eventually(lambda: not any("/cgroup" in file.path for file in process.open_files()))


def test_a_file_with_a_time_limit_goes_with_its_attempt_even_under_the_next_agent(tmp_path):
    for attempt in "12":
        (tmp_path / attempt).touch()
    files = TimeLimitFiles(tmp_path)
    files.keep_only({2, 3})
    assert os.listdir(tmp_path) == ["2"]
    (tmp_path / "3").touch()
    open(files.path(4), "w").close()
    for attempt in (2, 3, 4, 5):
        files.release(attempt)
    assert not os.listdir(tmp_path)
