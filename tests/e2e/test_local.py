import os
import signal

import pytest

from slacktide._client.local_cluster import LocalCluster
from slacktide._host.processes import survivors
from tests.harness import eventually


@pytest.fixture
def cluster(cluster):
    """A home whose server last listened on a free port, so that `up` leaves the usual one alone."""
    cluster.start_server()
    cluster.server.terminate()
    cluster.server.wait()
    return cluster


def running_task(job):
    return eventually(lambda: next(job.tasks(state="running"), None))


def kill(cluster, daemon):
    process = LocalCluster(cluster.home).daemons()[daemon].process
    process.signal(signal.SIGKILL)
    assert not survivors([process], 60)


def test_up_is_ready_at_once_and_jobs_outlive_down(cluster):
    cluster.cli("up", "--nodes", 2, "--cores", 3, "--isolation", "none")
    assert {node["isolation"] for node in cluster.json("nodes")} == {"none"}
    nodes = [(node["name"], node["state"], node["cores"]) for node in cluster.json("nodes")]
    assert nodes == [("n1", "ready", 3), ("n2", "ready", 3)]
    assert "already up" in cluster.cli("up").stderr
    job = cluster.submit(None, shell="test -e again || sleep 600")
    (cluster.home / f"{running_task(job).node}.cores").write_text("0\n")
    eventually(lambda: job.status().suspensions or job.status().requeues)

    cluster.cli("down")
    assert cluster.processes() == []
    assert "No cluster is up" in cluster.cli("down").stderr

    (cluster.folder / "again").touch()
    log = LocalCluster(cluster.home).log_file("n1")
    os.truncate(log, 11 * 2**20)
    cluster.cli("up")
    assert log.stat().st_size < 2**20 < log.with_suffix(".log.1").stat().st_size
    cluster.cli("wait", job.id)


def test_up_revives_a_dead_daemon_and_down_finds_an_orphaned_keeper(cluster):
    # None of these may keep the cluster from coming up here.
    variables = {"SERVER": "127.0.0.1:1", "JOIN": "slacktide1_other", "LOG_LEVEL": "error"}
    cluster.cli("up", env={f"SLACKTIDE_{name}": value for name, value in variables.items()})
    job = cluster.submit(["sleep", "600"])
    running_task(job)
    kill(cluster, "server")
    assert "The server had died" in cluster.cli("up").stderr
    assert running_task(job).attempts == 1
    kill(cluster, "n1")
    cluster.cli("down")
    assert cluster.processes() == []


def test_up_reports_why_a_daemon_failed_and_leaves_nothing(cluster):
    cluster.config.write_text("node_leese = '1m'")
    refusal = cluster.cli("up", "--config", cluster.config, status=2).stderr
    assert "the server did not start" in refusal
    assert "did you mean 'node_lease'" in refusal

    (cluster.home / "local" / "n2").write_text("in the way of a work folder")
    refusal = cluster.cli("up", "--nodes", 2, status=None)
    assert refusal.returncode != 0
    assert "the agent of n2 did not start" in refusal.stderr
    assert cluster.processes() == []


def test_up_does_not_overwrite_a_login_to_another_cluster(cluster):
    (cluster.home / "node.json").unlink()
    (cluster.home / "client.json").write_text("precious")
    assert "another cluster" in cluster.cli("up", status=1).stderr
    assert (cluster.home / "client.json").read_text() == "precious"
