"""The server as a process: restarts, its files, and what it refuses."""

import contextlib
import json
import resource
import signal
import sqlite3
import stat
import sys
import threading
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from slacktide.errors import IncompleteOutput, NotFound, Refused, SlacktideError
from slacktide_rm.journal import Journal
from tests.harness import SLACKTIDE, eventually

UNTIL_GO = "echo started >> runs; until [ -e go ]; do sleep 0.05; done; echo done"
# `wait` is patient only with a server that has answered once, and gives no sign of that itself.
SAY_WHEN_WAITING = f"""
import runpy, sys
from slacktide._client import batches
wait_all = batches.wait_all
batches.wait_all = lambda *arguments: print("answered", flush=True) or wait_all(*arguments)
del sys.argv[:{len(SLACKTIDE)}]
runpy.run_module("slacktide", run_name="__main__")
"""


@pytest.fixture
def either(location):
    """Configuration for each kind of journal."""
    return "" if isinstance(location, Path) else f'journal = "{location.secret}"\n'


def journal_of(cluster):
    return cluster.home / "state" / "journal.sqlite3"


def stop_server(cluster, number=signal.SIGKILL):
    cluster.server.send_signal(number)
    return cluster.server.wait()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_keeps_every_job_and_disturbs_no_task(cluster, either, number):
    cluster.start(either, n1=1)
    done = cluster.submit(["echo", "early"])
    done.wait()
    running = cluster.submit(None, shell=UNTIL_GO)
    eventually(lambda: running.status().counts.get("running"))
    array = cluster.submit(["true"], array="1-5")
    dependant = cluster.submit(["true"], after=array.id)
    held = cluster.submit(["true"])
    held.hold()

    assert stop_server(cluster, number) == (0 if number == signal.SIGTERM else -number)
    cluster.start_server()
    (cluster.folder / "go").touch()

    assert [job.wait().state for job in (running, array, dependant)] == ["succeeded"] * 3
    assert (cluster.folder / "runs").read_text() == "started\n"
    assert [chunk.stdout for chunk in done.logs()] == [b"early\n"]
    assert (held.status().state, held.status().held) == ("pending", True)
    assert cluster.submit(["true"]).id == held.id + 1


def test_no_acknowledged_job_is_lost_or_doubled_when_the_server_is_killed_under_load(cluster):
    cluster.start(n1=4)
    jobs, enough = [], threading.Event()

    def keep_submitting():
        while not enough.is_set():
            jobs.append(cluster.submit(None, shell="echo $SLACKTIDE_JOB >> ran"))

    submitters = [threading.Thread(target=keep_submitting) for _ in range(3)]
    for thread in submitters:
        thread.start()
    try:
        for _ in range(3):
            target = len(jobs) + 20
            eventually(lambda target=target: len(jobs) > target)
            stop_server(cluster)
            cluster.start_server()
    finally:
        enough.set()
        for thread in submitters:
            thread.join()

    assert {job.wait().state for job in jobs} == {"succeeded"}
    ids = sorted(job.id for job in jobs)
    assert sorted(status.id for status in cluster.client.jobs()) == ids
    assert sorted(map(int, (cluster.folder / "ran").read_text().split())) == ids


def test_wait_and_logs_follow_carry_on_when_the_server_is_killed(cluster):
    job = cluster.start(n1=1).submit(None, shell=f"echo early; {UNTIL_GO}")
    cluster.launchers["wait"] = [sys.executable, "-P", "-c", SAY_WHEN_WAITING]
    followers = [cluster.spawn("wait", "wait", job.id), cluster.spawn("logs", "logs", "-f", job.id)]
    eventually(lambda: "early" in cluster.log("logs"))
    eventually(lambda: "answered" in cluster.log("wait"))

    stop_server(cluster)
    (cluster.folder / "go").touch()
    cluster.start_server()

    assert [follower.wait(60) for follower in followers] == [0, 0]
    assert [line for line in cluster.log("logs").split("\n") if line in ("early", "done")] == [
        "early",
        "done",
    ]


def test_retry_after_a_restart_reruns_the_failure_and_revives_a_chain_of_jobs(cluster, either):
    cluster.start(either, n1=2)
    first = cluster.submit(None, shell='[ "$SLACKTIDE_TASK" != 2 -o -e fixed ]', array="1-3")
    second = cluster.submit(["true"], after=first.id)
    third = cluster.submit(["true"], after=[first.id, second.id])
    assert [job.wait().state for job in (first, second, third)] == ["failed", *["cancelled"] * 2]
    stop_server(cluster)
    cluster.start_server()
    with pytest.raises(Refused, match=f"comes after job {first.id}"):
        second.retry()

    (cluster.folder / "fixed").touch()
    retried = first.retry()

    assert (retried.tasks, retried.revived_jobs) == (1, (second.id, third.id))
    assert third.wait().state == "succeeded"
    assert [task.attempts for task in first.tasks()] == [1, 2, 1]
    with pytest.raises(Refused, match="no task that can be retried"):
        first.retry()


def test_a_full_disk_refuses_jobs_and_acknowledges_none_that_it_did_not_store(cluster):
    cluster.start(n1=1)
    running = cluster.submit(None, shell=UNTIL_GO)
    eventually(lambda: running.status().counts.get("running"))
    server = psutil.Process(cluster.server.pid)
    unlimited = server.rlimit(resource.RLIMIT_FSIZE)

    # Less than any commit writes.
    server.rlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
    with pytest.raises(Refused, match=r"nothing was changed.*cannot write the journal"):
        cluster.submit(["true"], name="refused")
    assert running.status().state == "running"
    cluster.config.write_text('[scheduling]\norder = "fifo"')
    cluster.client.reload()
    assert cluster.client.queues()[0].order == "fifo"

    server.rlimit(resource.RLIMIT_FSIZE, unlimited)
    (cluster.folder / "go").touch()
    assert running.wait().state == "succeeded"
    assert cluster.submit(["true"], name="later").wait().state == "succeeded"
    assert [job.name for job in cluster.client.jobs()][:-1] == ["later"]
    assert (cluster.folder / "runs").read_text() == "started\n"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ("newer", "from a newer release"),
        ("foreign", "not a Slacktide journal"),
        ("junk", "not a database"),
        ("emptied", "is empty"),
        ("torn", "malformed"),
    ],
)
def test_a_journal_that_cannot_be_used_is_refused_and_left_alone(cluster, spoil, cause):
    path = journal_of(cluster)
    path.parent.mkdir(parents=True)
    Journal(path).close()
    if spoil == "junk":
        path.write_bytes(b"not a journal" * 1000)
    elif spoil == "emptied":
        path.write_bytes(b"")
    elif spoil == "torn":
        page = cluster.journal_says("SELECT rootpage FROM sqlite_master WHERE name = 'nodes'")
        with path.open("r+b") as file:
            file.seek((page - 1) * 4096)
            file.write(b"\xff" * 4096)
    else:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute(
                f"PRAGMA {'user_version' if spoil == 'newer' else 'application_id'}=99"
            )
    before = path.read_bytes()

    refusal = cluster.cli("server", "--listen", "127.0.0.1:0", status=1).stderr

    assert cause in refusal
    assert str(path) in refusal
    assert path.read_bytes() == before


def test_a_second_server_on_the_same_home_state_or_port_is_refused(shared_cluster, tmp_path):
    anywhere = ("server", "--listen", "127.0.0.1:0")
    same_state = (*anywhere, "--state-dir", shared_cluster.home / "state")
    same_port = ("server", "--listen", shared_cluster.address)

    assert "another server" in shared_cluster.cli(*anywhere, status=1).stderr
    assert "another server" in shared_cluster.cli(*same_state, home=tmp_path, status=1).stderr
    assert "already in use" in shared_cluster.cli(*same_port, home=tmp_path, status=1).stderr
    assert len(shared_cluster.client.nodes()) == 2


def test_only_its_owner_can_read_the_home_and_no_secret_is_stored_or_logged(shared_cluster):
    shared_cluster.submit(["true"], env={"PASSWORD": "hunter2"}).wait()
    home = shared_cluster.home
    token = json.loads((home / "client.json").read_text())["token"]

    private = [home, home / "client.json", home / "state", *(home / "state").glob("*.*[3m]")]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private] == [0] * len(private)
    assert not any(token.encode() in path.read_bytes() for path in (home / "state").iterdir())
    for secret in (token, "hunter2"):
        assert not any(secret in shared_cluster.log(name) for name in ("server", "n1", "n2"))


def test_health_and_reflection_answer_over_tls_with_a_token(shared_cluster):
    with shared_cluster.channel() as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        [listing] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        )
    assert check.status == health_pb2.HealthCheckResponse.SERVING
    assert "slacktide.api.v1.Jobs" in {s.name for s in listing.list_services_response.service}

    plain = grpc.insecure_channel(shared_cluster.address, [("grpc.enable_http_proxy", 0)])
    with plain, pytest.raises(grpc.RpcError) as refusal:
        health_pb2_grpc.HealthStub(plain).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_million_tasks_are_submitted_listed_and_cancelled_as_a_range(shared_cluster):
    job = shared_cluster.submit(["sleep", "1000"], array="1-1000000")
    eventually(lambda: job.status().counts.get("running") == 8)

    assert [task.index for task in job.tasks(task="999998-2000000")] == [999998, 999999, 1000000]
    assert job.cancel(task="9-500000") == 499_992
    assert next(job.tasks(state="pending")).index == 500_001
    assert job.cancel() == 500_008
    assert job.wait().counts == {"cancelled": 1_000_000}
    assert journal_of(shared_cluster).stat().st_size < 2**20


def test_the_tail_of_a_log_outlives_its_node_even_with_no_room_in_the_store(cluster):
    cluster.start("logs_total = 0", n1=1)
    job = cluster.submit(["seq", "100000"])
    job.wait()
    assert b"".join(chunk.stdout for chunk in job.logs()).split() == [
        b"%d" % number for number in range(1, 100_001)
    ]

    cluster.agents["n1"].send_signal(signal.SIGQUIT)
    cluster.wait_for_node("n1", "lost")

    tail = next(chunks := job.logs())
    with pytest.raises(IncompleteOutput):
        next(chunks)
    assert tail.stdout.endswith(b"99999\n100000\n")
    assert "can no longer be read from n1" in tail.note


def test_a_job_is_pruned_after_its_retention_and_its_id_is_not_used_again(cluster):
    cluster.start('keep_jobs = "2s"', n1=1)
    live = cluster.submit(["true"], cores=64)
    old = cluster.submit(["true"], array="1-3")

    def gone():
        try:
            old.status()
        except SlacktideError as error:
            return isinstance(error, NotFound)

    def rows():
        with contextlib.closing(sqlite3.connect(journal_of(cluster))) as database:
            tables = ("jobs", "job_specs", "stages", "stage_specs", "tasks")
            return [database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in tables]

    eventually(gone)
    eventually(lambda: rows() == [1, 1, 1, 1, 0])
    stop_server(cluster)
    cluster.start_server()
    assert live.status().state == "pending"
    assert cluster.submit(["true"]).id == old.id + 1
