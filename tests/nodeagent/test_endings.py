"""Whose ending it is, when a command exits just as a real keeper is told to stop it or quit."""

import contextlib
import ctypes
import os
import signal
import time

import pytest

from slacktide_nodeagent.keeper import protocol as p
from slacktide_nodeagent.keeper.tasks import SHUTDOWN_SECONDS
from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import alive, recorded

PTRACE_SEIZE = 0x4206
FREEZE, STOP = p.Update("1", True, {}), p.Stop("1", "stopped")
EVICT = p.Warn("1", signal.SIGUSR1, 0.0, "the node is going")


@pytest.fixture
def keeper(tmp_path, request):
    with driven(tmp_path, getattr(request, "param", "none")) as driver:
        yield driver


@contextlib.contextmanager
def exiting(keeper, code, **options):
    """Task 1 has exited, but the kernel tells its parent only once its tracer has looked."""
    os.mkfifo(keeper.folder / "gate")
    keeper.spawn(f"echo $$ > pids; : < gate; exit {code}", **options)
    [command] = recorded(keeper.folder, 1)
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, command.pid, None, None):
        pytest.skip("needs the right to trace a process")
    try:
        (keeper.folder / "gate").write_text("")
        os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)
        yield
        keeper.run("true", "barrier")
    finally:
        os.waitid(os.P_PID, command.pid, os.WEXITED)


@pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
@pytest.mark.parametrize("orders", [[STOP], [FREEZE, STOP]], ids=["with grace", "frozen"])
def test_a_stop_that_comes_too_late_leaves_the_result_but_halts_the_convoy(keeper, orders):
    with exiting(keeper, 0):
        keeper.spawn("true", "2", behind="1")
        keeper.send(*orders)
    exited = keeper.expect(p.Exited, "1")
    assert (exited.kind, exited.exit_code, exited.successor) == ("exited", 0, "")


def test_a_failure_is_not_put_down_to_an_eviction_that_came_after_it(keeper):
    with exiting(keeper, 3):
        keeper.send(EVICT)
    exited = keeper.expect(p.Exited, "1")
    assert (exited.kind, exited.exit_code, exited.detail) == ("exited", 3, "")


@pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
@pytest.mark.parametrize("orders", [[STOP], [FREEZE, STOP]], ids=["running", "frozen"])
def test_a_shell_that_is_killed_never_gets_to_see_its_child_die(keeper, orders):
    # With job control, even a child that is merely stopped lets it go on.
    script = "set -m; sh -c 'echo $$ > pids; exec sleep 600'; exit 0"
    keeper.spawn(["bash", "-c", script], grace_seconds=0)
    keeper.expect(p.Started)
    [child] = recorded(keeper.folder, 1)
    if keeper.isolation != "none":
        home = cgroups.folder_of(keeper.process, "freezer" * (keeper.isolation == "cgroup-v1"))
        (home / "cgroup.procs").write_text(str(child.pid))
    keeper.send(*orders)
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.exit_code) == ("stopped", 137)


def exits_before_it_hangs_up(keeper):
    with contextlib.suppress(ConnectionResetError):
        while data := keeper.socket.recv(2**20):
            keeper.events += keeper.decoder.feed(data)
    return [event for event in keeper.events if isinstance(event, p.Exited)]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP"])
def test_a_shutdown_that_reaches_a_task_before_the_keeper_is_not_its_failure(keeper, name):
    number = signal.Signals[name]
    keeper.spawn("ulimit -c 0; echo $$ > pids; exec sleep 600")
    [task] = recorded(keeper.folder, 1)
    began = time.monotonic()
    task.send_signal(number)
    eventually(lambda: not task.is_running())
    keeper.process.send_signal(number)
    in_one_sweep = time.monotonic() - began < SHUTDOWN_SECONDS
    assert not (exits_before_it_hangs_up(keeper) and in_one_sweep)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP"])
def test_a_task_that_ignores_a_shutdown_does_not_outlive_its_keeper(keeper, name):
    keeper.spawn("trap '' TERM INT QUIT HUP; echo $$ > pids; exec sleep 600")
    [task] = recorded(keeper.folder, 1)
    keeper.process.send_signal(signal.Signals[name])
    assert keeper.process.wait(60) == 0
    assert not alive(task)


def test_a_keeper_that_is_shut_down_with_its_tasks_tells_a_leaving_agent_of_no_failure(keeper):
    keeper.spawn("trap 'exit 1' TERM; echo $$ > pids; while :; do sleep 0.05; done")
    [task] = recorded(keeper.folder, 1)
    keeper.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, keeper.process.pid, os.WSTOPPED)
    keeper.process.terminate()
    task.terminate()
    eventually(lambda: not alive(task))
    keeper.send(STOP)
    keeper.process.send_signal(signal.SIGCONT)
    assert not exits_before_it_hangs_up(keeper)


@pytest.mark.parametrize("agent_restarts", [False, True])
def test_a_task_that_is_signalled_alone_has_failed(keeper, agent_restarts):
    keeper.spawn("echo $$ > pids; exec sleep 600")
    [task] = recorded(keeper.folder, 1)
    task.terminate()
    eventually(lambda: not task.is_running())
    if agent_restarts:
        keeper.connect()
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.exit_code) == ("exited", 143)
