"""Choosing how tasks are contained, and seeing what they used."""

import signal
import subprocess
import sys

import pytest

from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.probes import GATE, all_frozen, finished, recorded, task_of

HIDE_CGROUPS = ["unshare", "--mount", "sh", "-c", 'umount -anlt cgroup,cgroup2 && exec "$@"', "-"]


@pytest.fixture
def no_cgroups():
    """What goes before a command, so that it can use none."""
    if cgroups.best() == "none":
        return []
    if subprocess.run([*HIDE_CGROUPS, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to hide the cgroups")
    return HIDE_CGROUPS


def isolation_of(cluster):
    return cluster.client.nodes()[0].isolation


def test_the_next_agent_may_turn_cgroups_off_and_still_adopts_and_measures_a_task(cluster):
    cluster.start(n1=1)
    assert isolation_of(cluster) == cgroups.best()
    hog = f"{sys.executable} -I -S -c 'len(b\"x\" * 50 * 2**20)'"
    job = cluster.submit(["sh", "-c", f"{hog}; echo $$ > pids; {GATE}"], at_most_once=True)
    tasks = recorded(cluster.folder, 1)
    eventually(lambda: task_of(job).cpu_seconds)
    cluster.set_cores("n1", 0)
    eventually(lambda: all_frozen(tasks))
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    cluster.start_agent("n1", 1, "--isolation", "none")
    eventually(lambda: isolation_of(cluster) == "none")
    (cluster.folder / "go").touch()
    task = finished(job)
    assert task.state == "succeeded"
    assert 50 * 2**20 <= task.peak_memory_bytes < 80 * 2**20


def test_where_cgroups_are_unusable_auto_does_without_and_a_demand_is_refused(cluster, no_cgroups):
    cluster.launchers["n1"] = no_cgroups
    cluster.start()
    assert cluster.start_agent("n1", 1, "--isolation", "cgroups", wait=False).wait(60) == 1
    refusal = cluster.log("n1").splitlines()[-1]
    assert "cannot put tasks in cgroups" in refusal
    assert "--isolation auto" in refusal
    assert [process.pid for process in cluster.processes()] == [cluster.server.pid]
    cluster.start_agent("n1", 1)
    assert isolation_of(cluster) == "none"
    assert finished(cluster.submit(["true"])).state == "succeeded"


def test_a_tasks_limits_leave_the_nodes_size_alone_and_sigterm_leaves_no_cgroup(cluster):
    agent = cluster.start().spawn("n1", "agent", "--name", "n1", "--work-dir", "n1")
    cluster.wait_for_node("n1")
    [before] = cluster.client.nodes()
    job = cluster.submit(["sh", "-c", f"echo $$ > pids; {GATE}"], cores=0.25, memory="20M")
    recorded(cluster.folder, 1)
    [beside_task] = cluster.client.nodes()
    assert (beside_task.cores, beside_task.memory_bytes) == (before.cores, before.memory_bytes)
    (cluster.folder / "go").touch()
    finished(job)
    agent.send_signal(signal.SIGTERM)
    assert agent.wait(60) == 0
    assert "Traceback" not in cluster.log("n1")
    eventually(lambda: not cgroups.recorded(cluster.folder / "n1" / "agent-state"))
