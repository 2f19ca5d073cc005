"""A node's memory shrinks on the real kernel, which kills a task before the agent can stop one."""

import sys
from pathlib import Path

import pytest

from slacktide_nodeagent.capacity.gauge import offered_of
from tests import cgroups
from tests.harness import eventually
from tests.nodeagent.probes import GATE, finished, recorded

MIB = 2**20
HOG = f"{sys.executable} -I -S -c 'kept = b\"x\" * 400 * 2**20'"


@pytest.fixture(params=["cgroups", "none"])
def set_memory(cluster, request):
    """Of the one node, which has started with 1 GiB."""
    with cgroups.node_of_its_own() as (node, cluster.launchers["n1"]):

        def limit(size):
            node.limit_memory(size)
            if node.version == "cgroup-v2":
                # Or the agent would die with the task.
                Path(node.folders[0], "memory.oom.group").write_text("0")

        limit(1024 * MIB)
        cluster.start('[scheduling]\nmemory_per_core = "100M"')
        cluster.start_agent("n1", 1, "--isolation", request.param)
        yield limit


def test_a_task_that_is_killed_for_a_shrink_is_requeued_and_uses_no_retry(cluster, set_memory):
    job = cluster.submit(None, shell=f"[ -e pids ] && exit; echo $$ > pids; {GATE}; {HOG}")
    recorded(cluster.folder, 1)
    set_memory(300 * MIB)
    (cluster.folder / "go").touch()
    task = finished(job)
    assert (task.state, task.attempts) == ("succeeded", 2)
    story = [step.cause for step in job.why().explanations[0].story]
    assert "n1 stopped it: the node's memory shrank" in story


def test_a_task_that_is_too_large_for_the_shrunken_node_fails_there_at_once(cluster, set_memory):
    set_memory(300 * MIB)
    eventually(lambda: cluster.client.nodes()[0].memory_bytes == offered_of(300 * MIB))
    task = finished(cluster.submit(None, shell=HOG))
    assert (task.state, task.attempts, task.exit_code) == ("failed", 1, 137)
