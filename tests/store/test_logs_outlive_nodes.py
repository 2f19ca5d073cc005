"""The logs of ended attempts go to the store, and are read there when their node lacks them."""

import shutil
import signal
import socket

import pytest

from slacktide.errors import IncompleteOutput
from tests.harness import eventually

COUNT = "seq 200000; seq 3000 >&2"
OUT, ERR = ("".join(f"{n}\n" for n in range(1, last + 1)).encode() for last in (200_000, 3_000))


def stored(cluster, folder="home/state/store"):
    """The job of each whole log, in order."""
    found = []
    for path in (cluster.folder / folder).glob("*/log-*"):
        _, job, _, _, size, _ = path.name.split("-")
        if path.exists() and path.stat().st_size == int(size):
            found.append(int(job))
    return sorted(found)


def output(job, **options):
    chunks = list(job.logs(**options))
    return b"".join(c.stdout for c in chunks), b"".join(c.stderr for c in chunks)


def ran(cluster, script, **options):
    (job := cluster.submit(["sh", "-c", script], **options)).wait()
    return job


def leave(cluster, node):
    cluster.agents[node].send_signal(signal.SIGQUIT)
    assert cluster.agents[node].wait(60) == 0
    shutil.rmtree(cluster.folder / node)


def test_a_log_outlives_its_node_and_the_server_until_its_job_is_deleted(cluster):
    cluster.start("[agent]\nlog_limit = '2M'", n1=2)
    ran(cluster, "echo the journal has this")
    whole, cut = ran(cluster, COUNT), ran(cluster, "seq 1000000")
    on_the_node = cluster.cli("logs", cut.id, status=None)
    leave(cluster, "n1")
    assert stored(cluster) == [whole.id, cut.id]
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    assert output(whole) == (OUT, ERR)
    assert cluster.json("status", whole.id)["tasks"][0]["log_missing_bytes"] == 0
    in_the_store = cluster.cli("logs", cut.id, status=None)
    assert "can no longer be read" in in_the_store.stderr
    assert (in_the_store.stdout, in_the_store.stderr) == (on_the_node.stdout, on_the_node.stderr)
    cluster.cli("delete", whole.id)
    eventually(lambda: stored(cluster) == [cut.id])


@pytest.mark.parametrize("store", ["", "{}/shared", "file://{}/bucket"])
def test_a_moved_journal_takes_the_logs_along(cluster, store):
    cluster.start(n1=1)
    job = ran(cluster, COUNT)
    leave(cluster, "n1")
    cluster.server.kill()
    cluster.server.wait()
    old = (cluster.home / "state").rename(cluster.folder / "old")
    if store:
        cluster.config.write_text(f"checkpoint_store = '{store.format(cluster.folder)}'")

    cluster.cli("restore", "--move", old / "journal.sqlite3", "--config", cluster.config)
    shutil.rmtree(old)
    cluster.start_server()

    assert output(job) == (OUT, ERR)


def test_a_leaving_node_stores_the_logs_of_the_tasks_that_it_stops(cluster):
    cluster.start(n1=2)
    scripts = (f"{COUNT}; touch long; exec sleep 600", "echo short; touch short; exec sleep 600")
    long, short = (cluster.submit(["sh", "-c", script]) for script in scripts)
    eventually(lambda: all((cluster.folder / name).exists() for name in ("long", "short")))
    leave(cluster, "n1")
    cluster.start_agent("n2", 2)
    eventually(lambda: all(next(job.tasks()).attempts == 2 for job in (long, short)))
    assert output(long, attempt=1) == (OUT, ERR)
    assert output(short, attempt=1) == (b"short\n", b"")


def test_a_node_is_drained_only_once_its_logs_are_in_the_store(cluster):
    cluster.start(n1=4)
    job = cluster.submit(
        ["sh", "-c", f"until [ -e go ]; do sleep 0.05; done; {COUNT}"], array="1-4"
    )
    eventually(lambda: job.status().counts.get("running") == 4)
    cluster.cli("drain", "n1")
    (cluster.folder / "go").touch()
    cluster.wait_for_node("n1", "drained")
    assert stored(cluster) == [job.id] * 4


def test_the_oldest_logs_go_at_the_bound_and_a_damaged_one_is_never_shown(cluster):
    cluster.start(f"logs_total = '3M'\ncheckpoint_store = 'file://{cluster.folder}/bucket'", n1=1)
    oldest, damaged, newest = (ran(cluster, COUNT) for _ in range(3))
    eventually(lambda: stored(cluster, "bucket") == [damaged.id, newest.id])
    # The node still has it.
    assert output(oldest) == (OUT, ERR)
    [path] = cluster.folder.glob(f"bucket/*/log-{damaged.id}-*")
    with open(path, "r+b") as file:
        file.write(b"damage")
    leave(cluster, "n1")
    assert output(newest) == (OUT, ERR)
    for job in (oldest, damaged):
        with pytest.raises(IncompleteOutput, match="can no longer be read"):
            output(job)


def test_a_taken_port_stops_nothing_else_and_is_used_once_it_is_free(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster.start(f"store_listen = '127.0.0.1:{taken.getsockname()[1]}'", n1=1)
        assert output(ran(cluster, COUNT)) == (OUT, ERR)
        eventually(lambda: "See `store_listen`" in cluster.log("n1"))
    job = ran(cluster, COUNT)
    eventually(lambda: stored(cluster) == [job.id])
