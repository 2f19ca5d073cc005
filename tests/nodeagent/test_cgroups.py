"""Tasks in cgroups, on the real kernel. `test_cgroup_files.py` has what that cannot show."""

import os
import sys
import uuid

import pytest

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper import protocol as p
from slacktide_nodeagent.keeper.delegation import LEAF
from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import GATE, alive, all_frozen, recorded

MIB = 2**20
PYTHON = f"{sys.executable} -I -S -c"
HOG = f"{PYTHON} 'kept = b\"x\" * 200 * 2**20'"
# It has 60 MiB and at least 0.3 s, and gives the memory back at once.
WORK = f"""{PYTHON} '
import time
len(b"x" * 60 * 2**20)
while time.process_time() < 0.3: pass
import os; print(os.getpid(), flush=True)
while not os.path.exists("go"): time.sleep(0.05)
open("spent", "w").write(str(time.process_time()))'"""


@pytest.fixture(params=ISOLATIONS[1:])
def keeper(tmp_path, request):
    with driven(tmp_path, request.param) as driver:
        yield driver


@pytest.fixture
def limiting(tmp_path):
    """A keeper whose kernel enforces memory limits."""
    if cgroups.best() == "none" or cgroups.require(cgroups.best()).shortfall:
        pytest.skip("needs the right to make cgroups with the cpu and memory controllers")
    with driven(tmp_path, cgroups.best()) as driver:
        yield driver


def freezer_of(keeper, process):
    return cgroups.folder_of(process, "freezer" if keeper.isolation == "cgroup-v1" else "")


@pytest.mark.parametrize("limit", [None, 100 * MIB])
def test_a_task_is_born_in_its_own_cgroup_below_the_keepers_which_stays_outside(keeper, limit):
    def membership(pid):
        with open(f"/proc/{pid}/cgroup") as file:
            return file.read()

    keeper.spawn("echo $$ > pids; exec sleep 600", "neighbour")
    [neighbour] = recorded(keeper.folder, 1)
    its = keeper.run(["cat", "/proc/self/cgroup"], memory_limit_bytes=limit).stdout_tail
    assert membership(keeper.process.pid) == membership("self")
    assert its not in (membership("self"), membership(neighbour.pid))
    for line, ours in zip(its.splitlines(), membership("self").splitlines(), strict=True):
        assert line.startswith(ours.removesuffix(f"/{LEAF}"))


def test_a_process_that_hides_its_origin_is_frozen_and_ends_with_its_task(keeper):
    hidden = "ulimit -x 5; trap '' TERM; echo $$ > pids; exec sleep 600"
    (keeper.folder / "hide").write_text(hidden)
    keeper.spawn(f"(setsid bash hide &); {GATE}")
    [process] = recorded(keeper.folder, 1)
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen([process]))
    keeper.send(p.Update("1", False, {}))
    (keeper.folder / "go").touch()
    assert keeper.expect(p.Exited).exit_code == 0
    # The kernel takes a dying process off its cgroup's list before it makes it a zombie.
    assert procfs.exiting(process.pid) or not alive(process)


def test_a_process_that_is_moved_out_of_its_cgroup_is_still_frozen_and_killed(keeper):
    keeper.spawn("sleep 600 & echo $! > pids; wait")
    keeper.expect(p.Started)
    [moved] = recorded(keeper.folder, 1)
    (freezer_of(keeper, keeper.process) / "cgroup.procs").write_text(str(moved.pid))
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen([moved]))
    keeper.send(p.Stop("1", "stopped"))
    keeper.expect(p.Exited)
    assert not alive(moved)


def test_cgroups_go_when_their_tasks_have_even_those_that_a_task_made(keeper):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    [task] = recorded(keeper.folder, 1)
    (inner := freezer_of(keeper, task) / "inner").mkdir()
    (inner / "cgroup.procs").write_text(str(task.pid))
    keeper.run("true", "2")
    keeper.send(p.Update("1", True, {}), p.Stop("1", "stopped"))
    keeper.expect(p.Exited, "1")
    eventually(lambda: not cgroups.recorded(keeper.state))
    assert keeper.run("true", "3").exit_code == 0


def test_a_keeper_that_is_stopped_takes_its_frozen_tasks_and_its_cgroups(keeper):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    tasks = recorded(keeper.folder, 1)
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen(tasks))
    keeper.process.terminate()
    assert keeper.process.wait(60) == 0
    assert not alive(tasks[0])
    assert cgroups.recorded(keeper.state) == []


def test_any_new_keeper_removes_the_empty_cgroups_of_one_that_had_no_successor(keeper, tmp_path):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    keeper.expect(p.Started)
    [task] = recorded(keeper.folder, 1)
    keeper.kill_with_its_guard()
    task.kill()
    eventually(lambda: not alive(task))
    (tmp_path / "other").mkdir()
    with driven(tmp_path / "other", keeper.isolation):
        eventually(lambda: not cgroups.recorded(keeper.state))


def test_an_agent_that_wants_no_cgroups_still_controls_the_tasks_that_have_one(keeper):
    keeper.spawn("echo $$ >> pids; exec sleep 600")
    recorded(keeper.folder, 1)
    keeper.send(p.Update("1", True, {}), p.Isolate(False))
    keeper.spawn("echo $$ >> pids; exec sleep 600", "2")
    keeper.expect(p.Started, "2")
    old, new = recorded(keeper.folder, 2)
    assert freezer_of(keeper, old) != freezer_of(keeper, new) == freezer_of(keeper, keeper.process)
    keeper.send(p.Stop("1", "stopped"))
    assert keeper.expect(p.Exited).exit_code == 137


def test_from_its_leaf_in_v2_the_keeper_puts_tasks_beside_itself(tmp_path):
    delegated = cgroups.require("cgroup-v2").parent.child(f"test-{uuid.uuid4().hex}")
    leaf = delegated.child(LEAF)
    enter = ["sh", "-c", f'echo 0 > {leaf.entrances()[0]} && exec "$@"', "-"]
    try:
        delegated.create()
        leaf.create()
        with driven(tmp_path, "cgroup-v2", enter) as keeper:
            keeper.spawn("echo $$ > pids; exec sleep 600")
            [task] = recorded(tmp_path, 1)
            assert str(cgroups.folder_of(task, "").parents[1]) == delegated.folders[0]
            eventually(lambda: keeper.process.pid in leaf.pids() and task.pid not in leaf.pids())
    finally:
        eventually(delegated.remove)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("limit", [None, 100 * MIB])
def test_a_task_of_another_account_is_in_its_cgroup_with_only_that_accounts_ids(keeper, limit):
    account = {"uid": 65534, "gid": 65533, "groups": [7], "cwd": "/"}
    script = "grep -E '^(Uid|Gid|Groups)' /proc/self/status; cat /proc/self/cgroup"
    told = keeper.run(script, memory_limit_bytes=limit, **account).stdout_tail
    assert told.split()[:12] == ["Uid:", *["65534"] * 4, "Gid:", *["65533"] * 4, "Groups:", "7"]
    assert "/slacktide-" in told


@pytest.mark.parametrize("command", [HOG, f"{HOG}; exit 0", f"{HOG}; sleep 600"])
def test_the_kernel_holds_a_task_to_its_limit_and_all_of_it_ends(limiting, command):
    limiting.spawn(GATE, "neighbour", memory_limit_bytes=40 * MIB)
    exited = limiting.run(command, memory_limit_bytes=40 * MIB)
    assert exited.kind == "out_of_memory"
    assert exited.detail == "out of memory: it passed its limit of 40 MiB"
    assert 30 * MIB < exited.peak_memory_bytes <= 41 * MIB
    (limiting.folder / "go").touch()
    assert limiting.expect(p.Exited, "neighbour").exit_code == 0


def test_a_limit_too_small_to_start_in_ends_the_task_and_not_the_keeper(limiting):
    assert limiting.run("sleep 600", memory_limit_bytes=1).kind == "out_of_memory"
    assert limiting.run("true", "2").exit_code == 0


def test_files_that_a_task_writes_count_neither_against_its_limit_nor_as_its_peak(limiting):
    if os.popen(f"stat -f -c %T {limiting.folder}").read().strip() == "tmpfs":
        pytest.skip("needs a temporary folder on a disk")
    writing = "dd if=/dev/zero of=big bs=1M count=60 oflag=sync"
    for key, limit in (("1", 30 * MIB), ("2", None)):
        exited = limiting.run(writing, key, memory_limit_bytes=limit)
        assert (exited.kind, exited.exit_code) == ("exited", 0)
        assert exited.peak_memory_bytes < 25 * MIB


def test_cpu_weight_follows_cores_even_in_a_cgroup_that_is_used_again(limiting):
    limiting.run("true", "0", millicores=500)
    for count, (key, millicores) in enumerate((("1", 1000), ("2", 3000)), 1):
        limiting.spawn("echo $$ >> pids; exec sleep 600", key, millicores=millicores)
        tasks = recorded(limiting.folder, count)
    v1 = limiting.isolation == "cgroup-v1"
    controller, name = ("cpu", "cpu.shares") if v1 else ("", "cpu.weight")
    one, three = (int((cgroups.folder_of(task, controller) / name).read_text()) for task in tasks)
    assert three == 3 * one


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_cpu_time_and_peak_memory_are_known_while_a_task_runs_and_at_its_end(tmp_path, isolation):
    with driven(tmp_path, isolation) as keeper:
        keeper.spawn(f"({WORK} > pids; touch done) & until [ -e done ]; do sleep 0.2; done")
        recorded(keeper.folder, 1)
        while (used := keeper.expect(p.Used)).cpu_seconds < 0.28:
            pass
        (keeper.folder / "go").touch()
        exited = keeper.expect(p.Exited)
        spent = float((keeper.folder / "spent").read_text())
        assert used.cpu_seconds <= exited.cpu_seconds < spent + exited.run_seconds / 10 + 0.1
        assert 60 * MIB <= used.peak_memory_bytes <= exited.peak_memory_bytes < 90 * MIB
        # Too brief to be sampled, and after a task whose figures it must not inherit.
        brief = keeper.run(f"{PYTHON} 'len(b\"x\" * 30 * 2**20)'", "2")
        assert 30 * MIB <= brief.peak_memory_bytes < 55 * MIB
        spun = keeper.run("i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done", "3")
        assert 0 < keeper.run(["true"], "4").cpu_seconds < spun.cpu_seconds / 2
