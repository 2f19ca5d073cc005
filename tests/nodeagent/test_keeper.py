"""A real keeper, with the test in the agent's place."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from slacktide_nodeagent.keeper import cgroup_pool, procfs
from slacktide_nodeagent.keeper import protocol as p
from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import GATE, UNRULY, alive, all_frozen, none_frozen, recorded


@pytest.fixture
def keeper(tmp_path, request):
    with driven(tmp_path, getattr(request, "param", "none")) as driver:
        yield driver


in_each_isolation = pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)


def test_the_keeper_imports_only_the_standard_library():
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); import slacktide_nodeagent.keeper.__main__"
    )
    project = os.path.dirname(p.__file__) + "/../.."
    subprocess.run([sys.executable, "-I", "-S", "-c", script, project], check=True)


def test_only_the_owner_may_connect(keeper):
    assert (keeper.state / p.SOCKET_NAME).stat().st_mode & 0o077 == 0


def test_exit_code_and_output_are_captured_and_a_silent_stream_makes_no_file(keeper):
    exited = keeper.run("printf 'a\\377b'; exit 3")
    assert (exited.kind, exited.exit_code, exited.stdout_tail) == ("exited", 3, "a\xffb")
    assert (keeper.folder / "1.out").read_bytes() == b"a\xffb"
    assert not (keeper.folder / "1.err").exists()


def test_death_by_a_signal_is_128_plus_its_number(keeper):
    assert keeper.run("kill -USR1 $$").exit_code == 138


@in_each_isolation
def test_a_task_starts_with_three_files_and_no_signal_ignored(keeper):
    ignored = keeper.run(["grep", "SigIgn", "/proc/self/status"]).stdout_tail.split()[1]
    # The C library keeps signals 32 and 33 to itself.
    assert int(ignored, 16) % 2**31 == 0
    assert keeper.run(["ls", "/proc/self/fd"], "2").stdout_tail.split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("launcher", [["nice", "-n", "7"], ["chrt", "--idle", "0"]])
def test_a_task_is_scheduled_as_the_agent_was_and_not_as_the_keeper_is(tmp_path, launcher):
    probe = ["sh", "-c", "nice; chrt -p $$ | cut -d: -f2; grep -s se.slice /proc/self/sched; true"]
    with driven(tmp_path, launcher=launcher) as keeper:
        seen = keeper.run(probe).stdout_tail
    assert seen == subprocess.check_output([*launcher, *probe], text=True)


@in_each_isolation
def test_freezing_thawing_and_stopping_reach_the_whole_tree(keeper):
    keeper.spawn(UNRULY + "wait")
    keeper.spawn("(setsid sleep 600 & echo $! >> neighbour); sleep 600", "2")
    tree, neighbour = recorded(keeper.folder, 4), recorded(keeper.folder, 1, "neighbour")
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen(tree))
    assert none_frozen(neighbour)
    keeper.send(p.Update("1", False, {}))
    eventually(lambda: none_frozen(tree))
    keeper.send(p.Stop("1", "stopped"))
    assert keeper.expect(p.Exited, "1").kind == "stopped"
    assert not any(map(alive, tree))
    assert alive(neighbour[0])


@in_each_isolation
def test_a_frozen_task_is_killed_with_no_grace(keeper):
    keeper.spawn(UNRULY + "wait", grace_seconds=600)
    tree = recorded(keeper.folder, 4)
    keeper.send(p.Update("1", True, {}), p.Stop("1", "stopped"))
    assert keeper.expect(p.Exited).exit_code == 137
    assert not any(map(alive, tree))


@in_each_isolation
def test_a_stopped_task_has_time_to_clean_up(keeper):
    keeper.spawn("trap 'echo saved; exit 0' TERM; echo $$ > pids; " + GATE, grace_seconds=600)
    recorded(keeper.folder, 1)
    keeper.send(p.Stop("1", "stopped"))
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.stdout_tail) == ("stopped", "saved\n")


@in_each_isolation
def test_the_end_of_a_command_ends_what_it_left_and_keeps_its_code(keeper):
    keeper.spawn(f"{UNRULY}{GATE}; exit 7")
    tree = recorded(keeper.folder, 4)
    (keeper.folder / "go").touch()
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.exit_code) == ("exited", 7)
    assert not any(map(alive, tree))


@in_each_isolation
def test_a_task_that_keeps_forking_is_stopped_whole(keeper):
    keeper.spawn("trap '' TERM; while :; do (setsid sleep 600 & echo $! >> pids); sleep 0.01; done")
    recorded(keeper.folder, 5)
    keeper.send(p.Stop("1", "stopped"))
    keeper.expect(p.Exited)
    assert keeper.task_processes() == []


def test_frozen_time_does_not_count_against_the_time_limit(keeper):
    keeper.send(keeper.order(["sleep", "600"], time_limit_seconds=0.3), p.Update("1", True, {}))
    keeper.expect(p.Started)
    keeper.connect()
    just_frozen = keeper.expect(p.Kept, "1")
    assert keeper.run(["sleep", "600"], "2", time_limit_seconds=0.5).kind == "time_limit"
    keeper.connect()
    assert keeper.expect(p.Kept, "1") == just_frozen
    keeper.send(p.Update("1", False, {}))
    exited = keeper.expect(p.Exited, "1")
    assert exited.kind == "time_limit"
    assert exited.run_seconds >= 0.3


@in_each_isolation
def test_the_memory_limit_is_on_the_sum_of_the_tree(keeper):
    hog = f"{sys.executable} -c 'import time; kept = b\"x\" * 40 * 2**20; time.sleep(600)'"
    exited = keeper.run(f"(setsid {hog} &); {hog}", memory_limit_bytes=70 * 2**20)
    assert exited.kind == "out_of_memory"
    assert "out of memory" in exited.detail


@in_each_isolation
def test_pages_that_forks_share_count_once(keeper):
    script = "import os, time; kept = b'x' * 50 * 2**20; os.fork(); os.fork(); time.sleep(0.6)"
    exited = keeper.run([sys.executable, "-c", script], memory_limit_bytes=100 * 2**20)
    assert (exited.kind, exited.exit_code) == ("exited", 0)


def test_a_log_that_cannot_be_written_costs_the_task_nothing(keeper):
    exited = keeper.run("echo one; echo two", log=str(keeper.folder / "gone" / "1"))
    assert exited.exit_code == 0
    assert "two" in exited.stdout_tail


def test_output_files_are_uncapped_begun_afresh_and_may_be_one(keeper):
    path = keeper.folder / "made" / "both"
    for key in "12":
        keeper.run(
            "echo a; echo b >&2; echo c", key, stdout=str(path), stderr=str(path), log_limit_bytes=1
        )
    assert path.read_text() == "a\nb\nc\n"


def test_a_fifo_that_nobody_reads_does_not_block_the_keeper(keeper):
    os.mkfifo(keeper.folder / "fifo")
    assert keeper.run("true", stdout=str(keeper.folder / "fifo")).kind == "start_failed"


@pytest.mark.parametrize(
    ("content", "mode", "code", "cause"),
    [
        (None, 0, 127, "command not found: tool"),
        (b"#!/bin/sh\n", 0o644, 126, "not executable"),
        (b"echo hello\n", 0o755, 126, "#!"),
        (b"#!/bin/sh\r\n", 0o755, 126, "CRLF"),
    ],
)
def test_a_command_that_cannot_run_says_why(keeper, content, mode, code, cause):
    if content:
        (keeper.folder / "tool").write_bytes(content)
        (keeper.folder / "tool").chmod(mode)
    exited = keeper.run(["tool"], env={"PATH": f"/nowhere:{keeper.folder}"})
    assert (exited.kind, exited.exit_code, exited.started) == ("start_failed", code, False)
    assert cause in exited.detail


@in_each_isolation
def test_failed_starts_and_ended_tasks_leave_no_file_open(keeper):
    (keeper.folder / "bad").touch(0o755)
    keeper.spawn(["sleep", "600"], "keeps the cgroups in being")
    keeper.run("true", "0")
    before = psutil.Process(keeper.process.pid).num_fds()
    assert keeper.run(["./bad"], "1").kind == "start_failed"
    assert keeper.run("true", "2", cwd="/no/such/folder").kind == "unsuitable"
    assert keeper.run("true", "3", inputs=["/no/such/file"]).kind == "input_missing"
    assert keeper.run("echo", "4", stderr=str(keeper.folder / "err")).kind == "exited"
    # Either count may include a file that the keeper has open just to measure a task.
    eventually(lambda: psutil.Process(keeper.process.pid).num_fds() <= before)


@in_each_isolation
def test_tasks_freeze_when_the_lease_ends_and_thaw_only_once_reconciled(keeper):
    keeper.spawn(UNRULY + "wait")
    tree = recorded(keeper.folder, 4)
    keeper.renew(0.1)
    keeper.disconnect()
    eventually(lambda: all_frozen(tree))
    assert keeper.connect().fenced
    keeper.renew(reconciled=False)
    assert keeper.run("true", "2").kind == "no_room"
    assert all_frozen(tree)
    keeper.renew(reconciled=True)
    eventually(lambda: none_frozen(tree))


def test_exits_and_notes_are_kept_for_the_next_agent_until_forgotten(keeper):
    keeper.spawn("sleep 600", "1", note={"priority": 1, "cores": 2})
    keeper.send(p.Update("1", False, {"priority": 5}))
    keeper.run("exit 4", "2")
    keeper.run("exit 5", "3")
    keeper.send(p.Forget(["3"]))
    keeper.run("exit 6", "4")
    assert keeper.connect().keeper_id == keeper.greeting.keeper_id
    assert keeper.expect(p.Kept).note == {"priority": 5, "cores": 2}
    others = [event for event in keeper.events if not isinstance(event, p.Used)]
    assert [(event.key, event.exit_code) for event in others] == [("2", 4), ("4", 6)]


def test_thousands_of_exits_reach_the_next_agent(keeper):
    # Their news is more than a socket holds.
    for key in range(2000):
        keeper.spawn(["missing-" * 30], str(key), env={})
    keeper.run("true", "last")
    keeper.connect()
    assert len({event.key for event in keeper.events}) == 2001


def test_a_keeper_with_no_agent_and_nothing_to_keep_exits_when_its_lease_ends(keeper):
    until = p.lease_clock() + 1.5
    keeper.send(p.Renew(until, True, {}))
    keeper.disconnect()
    assert keeper.process.wait(60) == 0
    assert p.lease_clock() >= until


def restarted(keeper, end=p.Quit):
    """The id of the keeper that follows."""
    keeper.send(end()) if end else keeper.process.kill()
    keeper.process.wait(60)
    return keeper.start().keeper_id


@in_each_isolation
def test_only_a_keeper_that_ends_holding_nothing_hands_its_id_on(keeper):
    keeper.run("true")
    keeper.send(p.Forget(["1"]))
    ids = [keeper.greeting.keeper_id]
    assert restarted(keeper) == restarted(keeper) == ids[0]

    ids.append(restarted(keeper, end=None))
    keeper.run("true")
    ids.append(restarted(keeper))
    keeper.spawn("sleep 600")
    ids.append(restarted(keeper))
    assert len(set(ids)) == 4


@pytest.mark.parametrize("mishap", ["copied", "rebooted", "cut short"])
def test_an_id_is_handed_on_only_whole_and_in_its_own_folder_and_boot(keeper, mishap):
    keeper.send(p.Quit())
    keeper.process.wait(60)
    lock = keeper.state / p.LOCK_NAME
    record = lock.read_text()
    assert keeper.greeting.keeper_id in record
    if mishap == "copied":
        lock.rename(keeper.state / "original")
    changed = {"rebooted": record.replace(procfs.boot_id(), "0" * 36), "cut short": record[:-1]}
    lock.write_text(changed.get(mishap, record))
    assert keeper.start().keeper_id[:16] != keeper.greeting.keeper_id[:16]


def test_a_keeper_that_no_agent_could_find_again_stops_its_tasks(keeper):
    keeper.spawn(UNRULY + "wait")
    tree = recorded(keeper.folder, 4)
    (keeper.state / p.LOCK_NAME).unlink()
    keeper.disconnect()
    keeper.process.wait(60)
    assert not any(map(alive, tree))


@in_each_isolation
def test_a_new_keeper_stops_the_tasks_of_a_dead_one_before_it_answers(keeper):
    keeper.spawn(UNRULY + "wait")
    tree = recorded(keeper.folder, 4)
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen(tree))
    keeper.kill_with_its_guard()
    left = cgroups.recorded(keeper.state)
    assert all(map(alive, tree))
    assert bool(left) == (keeper.isolation != "none")
    assert keeper.start().keeper_id != keeper.greeting.keeper_id
    assert not any(map(alive, tree))
    assert not any(map(os.path.exists, left))


@in_each_isolation
def test_what_was_recorded_before_a_reboot_gets_no_stranger_signalled(keeper):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    [stranger] = recorded(keeper.folder, 1)
    keeper.kill_with_its_guard()
    lock = keeper.state / p.LOCK_NAME
    record = lock.read_text()
    lock.write_text(record.replace(procfs.boot_id(), "0" * 36))
    try:
        keeper.start()
        assert alive(stranger)
        assert none_frozen([stranger])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            stranger.kill()
        cgroup_pool.destroy(record.splitlines()[1:])


def test_children_are_found_on_a_kernel_that_does_not_list_them(keeper, monkeypatch):
    keeper.spawn(UNRULY + "wait")
    tree = recorded(keeper.folder, 4)
    monkeypatch.setattr(procfs, "_KERNEL_LISTS_CHILDREN", False)
    assert {process.pid for process in tree} <= set(procfs.descend([keeper.process.pid]))


def test_a_kind_or_field_from_a_later_release_is_ignored():
    data = b'[["New"], ["Started", "1", "new"]]\n[["Sta'
    assert p.Decoder().feed(data) == [p.Started("1")]


def test_a_model_keeps_the_fields_that_a_later_one_does_not_change(keeper):
    first = {"command": ["sh", "-c", "echo $A $B"], "env": {"A": "1", "B": "2"}, "cwd": "/"}
    keeper.send(p.Model({**first, "log_limit_bytes": 99}), p.SpawnLike({"key": "1"}, {"B": "3"}))
    keeper.send(p.Model({"command": ["sh", "-c", "echo $B $A"]}), p.SpawnLike({"key": "2"}, {}))
    assert [keeper.expect(p.Exited, key).stdout_tail for key in "12"] == ["1 3\n", "2 1\n"]


def test_nonsense_costs_the_connection_and_not_the_tasks(keeper):
    keeper.spawn(["sleep", "600"])
    keeper.expect(p.Started)
    no_model = p.encode(p.SpawnLike({}, {}))
    for line in (b"\xff\n", b"3\n", b'[["Stop"]]\n', b"[" * 50_000 + b"\n", no_model):
        keeper.socket.sendall(line)
        while keeper.socket.recv(4096):
            pass
        keeper.connect()
        keeper.expect(p.Kept, "1")


def test_a_convoy_starts_its_tasks_in_turn_and_names_each_in_the_exit_before(keeper):
    keeper.spawn(f"{GATE}; exit 3")
    for key in "234":
        keeper.spawn(f"echo {key} >> order", key, behind="1")
    keeper.send(p.Recall(["1", "3"], "needed elsewhere"))
    recalled = keeper.expect(p.Exited)
    assert (recalled.key, recalled.kind, recalled.started) == ("3", "no_room", False)
    (keeper.folder / "go").touch()
    assert [keeper.expect(p.Exited, key).successor for key in "124"] == ["2", "4", ""]
    assert (keeper.folder / "order").read_text() == "2\n4\n"


@pytest.mark.parametrize("upset", ["stop", "hold", "warning", "lease", "agent"])
def test_a_convoy_halts_behind_a_task_that_was_not_left_alone(keeper, upset):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    keeper.spawn("touch ran", "2", behind="1")
    [leader] = recorded(keeper.folder, 1)
    keeper.send(
        {
            "stop": p.Stop("1", "stopped"),
            "hold": p.Update("1", True, {}),
            "warning": p.Warn("1", 23, p.lease_clock() + 600, "evicted"),
            "lease": p.Renew(0, False, {}),
            "agent": p.Forget([]),
        }[upset]
    )
    keeper.run("true", "barrier")
    if upset == "agent":
        keeper.connect()
    with contextlib.suppress(psutil.NoSuchProcess):
        leader.kill()
    assert keeper.expect(p.Exited, "1").successor == ""
    keeper.connect()
    assert not [event for event in keeper.events if event.key == "2"]


def test_a_keeper_that_is_told_to_end_first_sends_the_exits_that_it_held_back(keeper):
    keeper.spawn(GATE)
    keeper.spawn(f"kill -TERM {keeper.process.pid}; exec sleep 600", "2", behind="1")
    keeper.run("true", "barrier")
    (keeper.folder / "go").touch()
    exited = keeper.expect(p.Exited, "1")
    assert (exited.kind, exited.exit_code, exited.successor) == ("exited", 0, "2")
    assert keeper.process.wait() == 0


def test_a_successor_may_write_more_than_a_pipe_holds(keeper):
    keeper.spawn(GATE)
    keeper.spawn("head -c 300000 /dev/zero", "2", behind="1")
    keeper.run("touch go", "3")
    assert keeper.expect(p.Exited, "2").stdout_bytes == 300_000
