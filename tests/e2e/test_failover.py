"""Several servers on one PostgreSQL, as real processes."""

import contextlib
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading

import psutil
import pytest

from benchmarks.witness import Witness
from slacktide._rpc.invite import decode
from tests.harness import eventually
from tests.hosts import CHECKOUT
from tests.postgres import PASSWORD, Heads, PostgresServer

UNTIL_GO = "echo started >> runs; until [ -e go ]; do sleep 0.05; done; echo done"


@pytest.fixture
def heads(cluster, url):
    return Heads(cluster, url, "[agent]\nallow_root = true", a="127.0.0.1", b="127.0.0.1")


def running(cluster):
    job = cluster.submit(None, shell=UNTIL_GO)
    eventually(lambda: job.status().counts.get("running"))
    return job


def finish_undisturbed(cluster, job):
    (cluster.folder / "go").touch()
    assert job.wait().state == "succeeded"
    assert (cluster.folder / "runs").read_text() == "started\n"


def test_the_standby_takes_over_from_a_frozen_a_stopped_and_a_killed_leader(cluster, heads):
    heads.start_all()
    invite = cluster.cli("invite", "node").stdout.strip()
    assert decode(invite).address == ",".join(heads.addresses.values())
    cluster.start_agent("n1", 2, "--join", invite)
    job = running(cluster)
    for_ana = cluster.cli("invite", "user", "ana").stdout

    heads.processes["a"].send_signal(signal.SIGSTOP)
    assert cluster.submit(["true"]).wait().state == "succeeded"
    eventually(lambda: heads.leader == "b")
    heads.processes["a"].send_signal(signal.SIGCONT)
    eventually(lambda: "standing by" in cluster.log("a"))
    # A login is never repeated, unless it is certain that the first address did not act on it.
    cluster.cli("login", for_ana, home=cluster.folder / "ana")

    heads.processes["b"].terminate()
    assert heads.processes["b"].wait() == 0
    cluster.cli("submit", "--", "true", home=cluster.folder / "ana")
    assert cluster.json("jobs", home=cluster.folder / "ana")[0]["user"] == "ana"
    heads.start("b")

    heads.processes["a"].kill()
    assert cluster.json("status", job.id)["state"] == "running"
    finish_undisturbed(cluster, job)
    assert [chunk.stdout for chunk in job.logs()] == [b"done\n"]


def test_a_leader_that_has_not_heard_of_its_successor_renews_no_lease(
    cluster, heads, postgres, url
):
    heads.start("a")
    cluster.start_agent("n1", 1)

    # Its own lease still looks good to it, and it has nothing to write but heartbeats to answer.
    postgres.as_admin("UPDATE cluster SET epoch = epoch + 10", url)

    eventually(lambda: "another server has taken over" in cluster.log("a"))
    eventually(lambda: heads.epoch_of("a") > 11)
    assert cluster.submit(["true"]).wait().state == "succeeded"


def test_while_the_database_is_away_submits_are_refused_and_tasks_go_on(cluster, heads, postgres):
    heads.start_all()
    cluster.start_agent("n1", 2)
    job = running(cluster)
    witness = Witness(cluster.folder)
    ticking = cluster.submit(witness.command(600))
    eventually(witness.runs)

    postgres.crash()
    try:
        eventually(lambda: all("cannot reach" in cluster.log(name) for name in "ab"))
        refusal = cluster.cli("submit", "--", "true", status=1).stderr
        [[run]] = witness.runs().values()
        eventually(lambda: witness.runs()[ticking.id, 1][0].last > run.last)
    finally:
        postgres.start()

    assert "cannot use its database" in refusal
    finish_undisturbed(cluster, job)
    assert len(cluster.json("jobs")) == 2
    assert not any(PASSWORD in cluster.log(name) for name in ("a", "b", "n1"))


@pytest.mark.usefixtures("postgres")
def test_servers_old_and_new_wait_for_a_standby_database_and_follow_its_promotion(cluster):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(contextlib.closing(PostgresServer()))
        url = primary.new_database()
        standby = stack.enter_context(contextlib.closing(PostgresServer(standby_of=primary)))
        url = url.replace("@", f"@{standby.host}:{standby.port},")
        heads = Heads(cluster, url, a="127.0.0.1", late="127.0.0.1")
        heads.start("a")
        cluster.start_agent("n1", 2)
        job = running(cluster)
        last = cluster.submit(["true"])

        primary.crash()
        eventually(lambda: "cannot reach" in cluster.log("a"))
        late = heads.spawn("late")
        eventually(lambda: late.poll() or "waiting for the database" in cluster.log("late"))
        assert late.poll() is None, cluster.log("late")
        standby.as_admin("SELECT pg_promote()")

        eventually(lambda: re.search("serving|standing by", cluster.log("late")))
        late.terminate()
        late.wait()
        eventually(lambda: heads.epoch_of("a") > 1)
        finish_undisturbed(cluster, job)
        assert last.wait().state == "succeeded"
        assert cluster.submit(["true"]).id == last.id + 1


def test_a_database_that_hangs_does_not_hang_the_server(cluster, heads, postgres):
    heads.start("a")
    job = cluster.submit(["true"])
    boss = psutil.Process(postgres.process.pid)
    boss.suspend()
    frozen = [boss, *boss.children()]
    try:
        for process in frozen:
            process.suspend()
        assert "cannot use its database" in eventually(
            lambda: (said := cluster.cli("status", job.id, status=1).stderr).count("use its") * said
        )
    finally:
        # The boss last, since it reaps any child that had exited.
        for process in reversed(frozen):
            process.resume()
    assert job.status().state == "pending"


class LosesOneAnswer(socketserver.BaseRequestHandler):
    """Passes traffic on, until the database has answered the commit of a job named `fateful`."""

    def handle(self):
        asked = b""
        with socket.create_connection(self.server.database) as database:
            other = {database: self.request, self.request: database}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                if source is self.request:
                    asked += data
                elif re.search(b"(?s)fateful.*COMMIT", asked) and not self.server.has_lost:
                    self.server.has_lost = True
                    return
                other[source].sendall(data)


def test_a_submit_whose_commit_got_no_answer_makes_one_job(cluster, postgres, url):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), LosesOneAnswer) as relay:
        relay.daemon_threads, relay.has_lost = True, False
        relay.database = postgres.host, postgres.port
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        relayed = url.replace(f":{postgres.port}/", f":{relay.server_address[1]}/")
        heads = Heads(cluster, relayed, a="127.0.0.1").start_all()
        # Only a server that has answered is waited for until its next term.
        cluster.client.nodes()

        job = cluster.submit(["true"], name="fateful")

        assert relay.has_lost
        assert [listed.id for listed in cluster.client.jobs()] == [job.id] == [1]
        eventually(lambda: heads.epoch_of("a") > 1)
        relay.shutdown()


def test_a_journal_moves_to_postgresql_under_running_tasks_and_comes_back_by_backup(cluster, url):
    cluster.start(n1=2)
    (cluster.folder / "sent").write_text("content")
    done = cluster.submit(
        ["cp", "sent", "made"], cwd=None, file=[cluster.folder / "sent"], collect="made"
    )
    done.wait()
    job = running(cluster)
    old = cluster.home / "state/journal.sqlite3"
    cluster.server.terminate()
    cluster.server.wait()
    cluster.config.write_text(f'journal = "{url}"')
    server = ("server", "--listen", "127.0.0.1:0")
    assert "restore --move" in cluster.cli(*server, "--config", cluster.config, status=1).stderr

    moved = cluster.cli("restore", "--move", old, "--config", cluster.config)

    assert PASSWORD not in moved.stderr + cluster.cli("config", "check", cluster.config).stdout
    assert "has been moved" in cluster.cli(*server, status=1).stderr
    cluster.start_server()
    finish_undisturbed(cluster, job)
    assert cluster.submit(["true"]).id == job.id + 1

    cluster.cli("backup", "saved", "--config", cluster.config)
    again = cluster.cli("restore", "saved", "--config", cluster.config, status=1)
    assert "never overwritten" in again.stderr
    cluster.server.kill()
    cluster.server.wait()
    old.parent.rename(cluster.folder / "old-state")
    cluster.config.write_text("")
    cluster.cli("restore", "saved")
    cluster.start_server()
    done.download(cluster.folder / "back")
    assert (cluster.folder / "back/made").read_text() == "content"


def test_the_example_in_the_docs_runs_its_task_once(cluster, url):
    page = (CHECKOUT / "docs/operating/failover.md").read_text()
    [example] = re.findall(r"```sh\n(.*?)```", page, re.S)
    env = {**cluster.env, "URL": url, "PATH": f"{sys.prefix}/bin:{cluster.env['PATH']}"}
    with open(cluster.folder / "example.log", "w") as log:
        shown = subprocess.check_output(
            ["bash", "-ec", example], cwd=cluster.folder, env=env, stderr=log, timeout=120
        )
    assert shown == b"started\n"
