"""Time limits, ends of nodes and recent use, on a live cluster."""

import signal
from pathlib import Path

import pytest

from tests.harness import eventually

QUEUES = '[queue.all]\ndefault_time_limit = "1h"\nmax_time_limit = "2d"\n'


def node(cluster):
    return next(iter(cluster.client.nodes()), None)


def test_an_operator_limits_tasks_and_plans_a_nodes_end(cluster):
    cluster.start(QUEUES)
    agent = cluster.start_agent("n1", 2, "--lifetime", "1d")
    assert cluster.cli("queues").stdout.split()[-2:] == ["1h", "2d"]
    assert "at most 2d" in cluster.cli("submit", "--time-limit", "3d", "true", status=None).stderr
    sinfo = Path(cluster.cli("slurm-path").stdout.strip(), "sinfo")
    program, cluster.program = cluster.program, [str(sinfo)]
    assert cluster.cli("-h", "-o", "%l %L").stdout.split() == ["2-00:00:00", "1:00:00"]
    cluster.program = program

    # A new life would begin later, and an end that moves by over five seconds is taken up.
    lifetime = cluster.folder / "n1" / "agent-state" / "lifetime"
    stored, ends_at = lifetime.read_bytes(), node(cluster).ends_at
    agent.send_signal(signal.SIGTERM)
    agent.wait(60)
    cluster.wait_for_node("n1", "silent")
    cluster.start_agent("n1", 2, "--lifetime", "1d")
    assert lifetime.read_bytes() == stored
    assert node(cluster).ends_at == pytest.approx(ends_at, abs=60)

    assert "ready until" in cluster.cli("drain", "n1", "--at", "1h", "--reason", "disk").stderr
    assert "(disk)" in cluster.cli("nodes").stdout
    job = cluster.submit(["sleep", "0.1"], estimate="2h", time_limit="3h")
    assert "cannot move from n1" in cluster.cli("why", job.id).stdout
    cluster.cli("undrain", "n1")
    assert job.wait().state == "succeeded"
    assert [row.recent_share for row in cluster.client.usage()] == [1]


def test_an_agent_leaves_when_its_lifetime_is_over(cluster):
    cluster.start()
    agent = cluster.start_agent("n1", 1, "--lifetime", "1s", wait=False)
    assert agent.wait(120) == 0
    assert "its lifetime is over" in cluster.log("n1")
    assert not (cluster.folder / "n1" / "agent-state" / "lifetime").exists()
    eventually(lambda: node(cluster) is None or node(cluster).state == "lost")
