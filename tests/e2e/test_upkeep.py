"""Drains across reboots."""

from slacktide._version import __version__
from tests.harness import eventually
from tests.nodeagent.probes import keeper_of, recorded, task_of


def restart_server(cluster):
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()


def test_a_drain_and_its_deadline_survive_a_reboot_of_the_head_and_of_the_node(cluster):
    cluster.start(n1=1)
    job = cluster.submit(["sh", "-c", "echo $$ >> pids; exec sleep 600"])
    [process] = recorded(cluster.folder, 1)
    cluster.cli("drain", "n1", "--reason", "new disk", "--deadline", "2h")
    assert "node=n1 by=" in cluster.log("server")
    assert 'reason="new disk"' in cluster.log("server")

    restart_server(cluster)
    cluster.wait_for_node("n1", "draining")
    assert "tasks still there in " in cluster.cli("why", "--node", "n1").stdout

    for victim in (cluster.agents["n1"], keeper_of(cluster, "n1"), process):
        victim.kill()
    cluster.agents["n1"].wait()
    restart_server(cluster)
    cluster.start_agent("n1", 1, wait=False)
    cluster.wait_for_node("n1", "drained")
    [row] = cluster.cli("nodes").stdout.splitlines()[1:]
    assert __version__ in row.split()
    assert row.endswith("new disk")
    eventually(lambda: task_of(job).state == "pending")

    cluster.cli("undrain", "n1")
    eventually(lambda: task_of(job).state == "running")


def test_a_deadline_set_before_the_head_went_down_still_requeues(cluster):
    cluster.start(n1=1)
    job = cluster.submit(["sh", "-c", "echo $$ >> pids; exec sleep 600"])
    recorded(cluster.folder, 1)
    cluster.client.drain("n1", deadline="2s")
    restart_server(cluster)
    cluster.wait_for_node("n1", "drained")
    # Nodes are shown as they are now, and tasks as they were last committed.
    eventually(lambda: task_of(job).state == "pending")
    assert task_of(job).reason == "drain"
