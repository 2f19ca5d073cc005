"""A real keeper passes signals on, and gives a task that it stops its own signal and grace."""

import os
import signal

import pytest

from slacktide_nodeagent.keeper import protocol as p
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.probes import GATE, all_frozen, recorded

# A shell that starts a child with vfork is not always shown as stopped.
WAIT = "echo $$ >> pids; while :; do sleep 0.02 & wait; done"
SAVES = f"trap 'echo $$ > saving; {GATE}; echo saved; exit 0' USR1; {WAIT}"


@pytest.fixture
def keeper(tmp_path, request):
    with driven(tmp_path, getattr(request, "param", "none")) as driver:
        yield driver


def stop(grace_seconds=600, **fields):
    return p.Stop("1", "stopped", "", signal.SIGUSR1, grace_seconds, receipt={}, **fields)


@pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
def test_a_held_task_saves_itself_at_the_lowest_weight_even_if_its_command_dies_first(keeper):
    (keeper.folder / "saves").write_text(SAVES)
    keeper.spawn("sh saves; :")
    processes = recorded(keeper.folder, 1)
    keeper.send(p.Update("1", True, {}))
    eventually(lambda: all_frozen(processes))
    keeper.send(stop(despite_hold=True), p.Update("1", True, {"note": 1}))
    [saver] = recorded(keeper.folder, 1, "saving")
    assert os.getpriority(os.PRIO_PROCESS, saver.pid) == 19
    (keeper.folder / "go").touch()
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.stdout_tail, exited.receipt) == ("stopped", "saved\n", {})


@pytest.mark.parametrize("ender", [stop(0.1), p.Renew(0, True, {})], ids=["stop", "lease"])
def test_a_long_grace_is_cut_short_by_a_shorter_one_or_the_end_of_the_lease(keeper, ender):
    keeper.spawn(SAVES)
    recorded(keeper.folder, 1)
    keeper.send(stop(despite_hold=True))
    recorded(keeper.folder, 1, "saving")
    keeper.send(ender)
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.exit_code, exited.receipt) == ("stopped", 137, None)


@pytest.mark.parametrize(
    ("which", "heard"),
    [
        ({}, ["child", "command", "step"]),
        ({"command_only": True}, ["command"]),
        ({"other_sessions_only": True}, ["step"]),
    ],
)
def test_a_signal_reaches_those_it_is_for_once_the_task_is_thawed(keeper, which, heard):
    listen = f"trap 'echo $1' USR1; trap exit USR2; {WAIT}"
    (keeper.folder / "listen").write_text(listen)
    keeper.spawn("sh listen child & setsid sh listen step & exec sh listen command")
    processes = recorded(keeper.folder, 3)
    keeper.send(p.Update("1", True, {}), p.Signal("1", signal.SIGUSR1, **which))
    eventually(lambda: all_frozen(processes))
    keeper.send(p.Update("1", False, {}))
    log = keeper.folder / "1.out"
    eventually(lambda: log.exists() and len(log.read_text().split()) >= len(heard))
    keeper.send(p.Signal("1", signal.SIGUSR2))
    assert sorted(keeper.expect(p.Exited).stdout_tail.split()) == heard


def test_time_that_a_task_ran_elsewhere_counts_against_its_limit(keeper):
    exited = keeper.run("sleep 600", time_limit_seconds=600.1, earlier_run_seconds=600)
    assert (exited.kind, exited.detail) == ("time_limit", "it reached its time limit of 600.1 s")
    assert exited.run_seconds < 300
