"""Faults of whole nodes, links and clocks, with real processes."""

import contextlib
import os
import signal
import socket
import threading

import psutil
import pytest

from slacktide.api.v1 import jobs_pb2, jobs_pb2_grpc
from slacktide_rm.core.nodes.fault_evidence import FAILURES_TO_DOUBT
from tests.harness import eventually
from tests.nodeagent.probes import GATE, alive, finished, output, recorded, task_of

QUICK = '[agent]\nkill_grace = "300ms"\n'
# Python's wall clock, moved by the number in a file. Setting the real one would need the machine.
JUMPING_CLOCK = """\
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text())
time.time_ns = lambda: int(time.time() * 1e9)
"""


class Link:
    """A relay on loopback. While it is cut it swallows all, and neither end is told."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut = False
        self._ends = []
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        """Connections that lost bytes are of no more use."""
        ends, self._ends, self.is_cut = self._ends, [], False
        for end in ends:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.mend()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(self._target)
                self._ends += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if not self.is_cut:
                    sink.sendall(data)


def test_a_cut_off_node_freezes_its_tasks_before_they_move_and_stops_them_when_back(cluster):
    cluster.start('node_lease = "4s"\n' + QUICK)
    with contextlib.closing(Link(cluster.address)) as link:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(cluster.env, "SLACKTIDE_SERVER", link.address)
            cluster.start_agent("far", 2)
        script = "echo $$ >> pids; until [ -e go ]; do echo $SLACKTIDE_NODE >> {}; sleep 0.02; done"
        moves = cluster.submit(None, shell=script.format("beats"))
        once = cluster.submit(None, shell=script.format("once"), at_most_once=True)
        stale = recorded(cluster.folder, 2)
        cluster.start_agent("near", 2)

        link.is_cut = True
        recorded(cluster.folder, 3)
        assert (task_of(once).state, task_of(once).reason) == ("lost", "node_lost")
        assert all(map(alive, stale))
        link.mend()
        eventually(lambda: not any(map(alive, stale)))
        cluster.wait_for_node("far")

        eventually(lambda: "near" in (cluster.folder / "beats").read_text())
        (cluster.folder / "go").touch()
        task = finished(moves)
    assert (task.state, task.node, task.attempts) == ("succeeded", "near", 2)
    beats = (cluster.folder / "beats").read_text().split()
    assert set(beats[beats.index("near") :]) == {"near"}
    assert set((cluster.folder / "once").read_text().split()) == {"far"}


def test_a_jump_of_the_date_loses_no_node_and_fires_no_limit(cluster):
    def set_clock(hours):
        (cluster.folder / "draft").write_text(str(hours * 3600))
        (cluster.folder / "draft").replace(clock / "offset")

    (clock := cluster.folder / "clock").mkdir()
    (clock / "sitecustomize.py").write_text(JUMPING_CLOCK)
    set_clock(0)
    cluster.env["PYTHONPATH"] = os.pathsep.join([str(clock), cluster.env.get("PYTHONPATH", "")])
    config = 'node_lease = "100s"\nkeep_jobs = "1h"\n[queue.a]\nmax_job_time = "1h"\n'
    cluster.start(config, n1=2)
    job = cluster.submit(None, shell=GATE, time_limit="1h")
    eventually(lambda: task_of(job).state == "running")
    for hours in (30, -30):
        set_clock(hours)
        # Long enough for a heartbeat, and for the server's look at its deadlines.
        assert finished(cluster.submit(["sleep", "1.2"])).state == "succeeded"
    (cluster.folder / "go").touch()
    task = finished(job)
    assert (task.state, task.attempts, task.suspended_seconds) == ("succeeded", 1, 0)
    assert 2 < task.ended_at - task.started_at < 600
    assert "node disconnected" not in cluster.log("server")


def test_a_failing_job_blames_no_node_and_a_failing_node_costs_no_task(cluster):
    cluster.start(bad=2, good=2)
    hopeless = cluster.submit(["false"], array="1-30")
    assert hopeless.wait(120).counts == {"failed": 30}
    assert {task.attempts for task in hopeless.tasks()} == {1}
    assert {each.state for each in cluster.client.nodes()} == {"ready"}

    # However slow the bad node is, the good one leaves it enough tasks to be doubted.
    (cluster.folder / "failures").touch()
    script = f"""
        [ "$SLACKTIDE_NODE" = good -o -e mended ] || {{ echo >> failures; exit 1; }}
        until sleep 0.2; [ "$(wc -l < failures)" -ge {FAILURES_TO_DOUBT} ]; do :; done
    """
    assert cluster.submit(None, shell=script, array="1-20").wait(120).counts == {"succeeded": 20}
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    cluster.wait_for_node("bad", "quarantined")
    assert "rerun elsewhere succeeded" in cluster.json("nodes")[0]["quarantine_reason"]
    assert "it is quarantined" in cluster.cli("why", "--node", "bad").stdout

    (cluster.folder / "mended").touch()
    cluster.client.drain("good")
    waiting = cluster.submit(None, shell=script)
    assert "quarantined" in waiting.why().explanations[0].summary
    assert cluster.client.undrain("bad").state == "ready"
    assert (finished(waiting).state, task_of(waiting).node) == ("succeeded", "bad")


def test_a_task_that_is_evicted_again_and_again_stays_one_task_and_uses_no_retry(cluster):
    cluster.start(QUICK, n1=1)
    script = f"echo attempt $SLACKTIDE_ATTEMPT; {GATE}"
    job = cluster.submit(None, shell=script, on_shrink="restart")
    for attempt in range(1, 4):
        eventually(lambda n=attempt: output(job) == f"attempt {n}\n")
        cluster.set_cores("n1", 0)
        eventually(lambda: task_of(job).state == "pending")
        cluster.set_cores("n1", 1)
    (cluster.folder / "go").touch()
    assert (finished(job).state, task_of(job).attempts) == ("succeeded", 4)
    *before, _ = job.why().explanations[0].story
    assert not any(step.state.ended for step in before)
    assert [output(job, attempt=n) for n in (1, 3, 4)] == [f"attempt {n}\n" for n in (1, 3, 4)]
    assert cluster.cli("logs", job.id, "--attempt", 2).stdout == "attempt 2\n"


def test_an_upgrade_of_head_and_node_by_restart_disturbs_no_task(cluster):
    job = cluster.start(n1=1).submit(None, shell=f"echo $$ >> pids; {GATE}", at_most_once=True)
    [process] = recorded(cluster.folder, 1)
    for daemon, start in (
        (cluster.server, cluster.start_server),
        (cluster.agents["n1"], lambda: cluster.start_agent("n1", 1)),
    ):
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(60) == 0
        start()
        cluster.wait_for_node("n1")
        assert alive(process)
        assert process.status() != psutil.STATUS_STOPPED
    (cluster.folder / "go").touch()
    task = finished(job)
    assert (task.state, task.attempts, task.suspended_seconds) == ("succeeded", 1, 0)
    assert "Traceback" not in cluster.log("server") + cluster.log("n1")


def test_status_gives_each_tasks_cpu_time_and_peak_memory(shared_cluster):
    code = "import time\nheld = b'x' * 2**26\nwhile time.process_time() < 0.3: pass"
    job = shared_cluster.submit([psutil.Process().exe(), "-c", code])
    job.wait(120)
    [task] = shared_cluster.json("status", job.id)["tasks"]
    assert 0.25 < task["cpu_seconds"] < 5
    assert 2**26 < task["peak_memory_bytes"] < 2**28
    assert {"CPU", "MEMORY"} <= set(shared_cluster.cli("status", job.id).stdout.split())
    assert all(each.isolation for each in shared_cluster.client.nodes())


def test_a_job_too_large_for_any_node_is_warned_and_holds_up_no_other(shared_cluster):
    huge = shared_cluster.submit(["true"], cores=64)
    assert "64 cores" in huge.warnings[0]
    assert finished(shared_cluster.submit(["true"])).state == "succeeded"
    [why] = huge.why().explanations
    assert (why.reason, why.summary.endswith("is 4 cores")) == ("too_large", True)
    assert huge.cancel() == 1


def test_an_admin_who_reads_anothers_log_is_logged_even_with_a_cursor(shared_cluster):
    with shared_cluster.login("ana") as ana:
        job = ana.submit(["true"], cores=64)
        job.cancel()
    with shared_cluster.channel() as channel:
        request = jobs_pb2.ReadLogRequest(job=job.id, index=1, cursor={"attempt": 1})
        for _ in range(5):
            jobs_pb2_grpc.JobsStub(channel).ReadLog(request)
    assert shared_cluster.log("server").count("read a log") in (1, 2)
