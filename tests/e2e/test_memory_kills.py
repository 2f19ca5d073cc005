"""A node of 700 MiB runs out of memory on the real kernel, with and without cgroups for tasks."""

import sys
from pathlib import Path

import pytest

from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.probes import GATE, finished, recorded

MIB = 2**20


def holding(mebibytes):
    """A command that takes that much, writes its pid, and waits for the file `go`."""
    take = f'kept = b"x" * {mebibytes} * 2**20'
    wait = 'print(os.getpid(), file=open("pids", "a"), flush=True)\nwhile not os.path.exists("go"):'
    return f"{sys.executable} -I -S -c 'import os, time\n{take}\n{wait} time.sleep(0.1)'"


@pytest.fixture(params=["cgroups", "none"])
def start_node(cluster, request):
    with cgroups.node_of_its_own() as (node, cluster.launchers["n1"]):
        node.limit_memory(700 * MIB)
        if node.version == "cgroup-v2":
            Path(node.folders[0], "memory.oom.group").write_text("0")

        def start(*flags):
            cluster.start('[scheduling]\nmemory_per_core = "50M"')
            return cluster.start_agent("n1", 2, "--isolation", request.param, *flags)

        yield start


def test_the_task_that_is_over_its_reservation_is_killed_and_not_the_largest(cluster, start_node):
    start_node()
    assert 500 * MIB < cluster.client.nodes()[0].memory_bytes < 600 * MIB
    honest = cluster.submit(None, shell=holding(380), memory="420M")
    recorded(cluster.folder, 1)
    greedy = cluster.submit(None, shell=holding(340))
    eventually(lambda: honest.status().state.ended or greedy.status().state.ended)
    (cluster.folder / "go").touch()
    assert (finished(honest).state, finished(honest).attempts) == ("succeeded", 1)
    assert (finished(greedy).reason, finished(greedy).attempts) == ("out_of_memory", 1)
    assert "with 50 MiB reserved" in finished(greedy).detail


def test_many_small_processes_are_killed_before_the_agent(cluster, start_node):
    agent = start_node()
    swarm = """
import os, time
for _ in range(60):
    if not os.fork():
        kept = b"x" * 12 * 2**20
        time.sleep(600)
    time.sleep(0.01)
os._exit(128 + os.WTERMSIG(os.wait()[1]))"""
    task = cluster.submit([sys.executable, "-I", "-S", "-c", swarm])
    eventually(lambda: agent.poll() is not None or task.status().state.ended)
    assert agent.poll() is None
    assert finished(task).reason == "out_of_memory"
    assert "keeper died" not in cluster.log("n1")


def test_a_task_that_kept_to_its_limit_is_requeued_and_not_blamed(cluster, start_node):
    # More is offered than there is, as when something else on the machine takes its memory.
    start_node("--memory", "1G")
    first_time = f"mkdir ran-$SLACKTIDE_TASK || {{ {GATE}; exit; }}; exec {holding(335)}"
    job = cluster.submit(None, shell=first_time, memory="350M", array="1-2")
    eventually(lambda: any(task.attempts > 1 or task.state.ended for task in job.tasks()))
    (cluster.folder / "go").touch()
    assert job.wait(60).state == "succeeded"
    stories = [job.why(task=index).explanations[0].story for index in (1, 2)]
    assert any("kept to its reservation" in step.cause for story in stories for step in story)
