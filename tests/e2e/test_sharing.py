"""Queues, preemption and locality, on real processes."""

import contextlib
import functools
import http.server
import threading

import psutil
import pytest

from slacktide.errors import AccessDenied, InvalidInput, Refused
from tests.harness import eventually

COUNTER = "echo $$ > pid; n=0; until [ -e go ]; do n=$((n+1)); echo $n; sleep 0.02; done"
INPUT_BYTES = 4 * 2**20


def until(flag):
    return f"until [ -e {flag} ]; do sleep 0.02; done"


def running(job, tasks):
    return eventually(lambda: job.status().counts.get("running") == tasks)


def limit_of(job):
    return job.why().explanations[0]


def test_urgent_work_suspends_a_task_which_then_goes_on_where_it_was(cluster):
    cluster.start(n1=1)
    victim = cluster.submit(None, shell=COUNTER)
    eventually(lambda: list(victim.logs()))
    process = psutil.Process(int((cluster.folder / "pid").read_text()))

    urgent = cluster.submit(None, shell=until("done"), priority=5)
    running(urgent, 1)
    eventually(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP))
    assert limit_of(victim).reason == "preempt"
    assert f"job {urgent.id}" in limit_of(victim).summary
    (cluster.folder / "done").touch()
    running(victim, 1)
    (cluster.folder / "go").touch()

    assert victim.wait().state == "succeeded"
    counted = b"".join(chunk.stdout for chunk in victim.logs()).split()
    assert list(map(int, counted)) == list(range(1, len(counted) + 1))
    assert [task.attempts for task in victim.tasks()] == [1]


def test_urgent_work_that_needs_a_gpu_requeues_its_holder(cluster):
    cluster.start()
    cluster.start_agent("n1", 2, "--resource", "gpu=1")
    victim = cluster.submit(None, shell=until("go"), resource={"gpu": 1})
    running(victim, 1)

    urgent = cluster.submit(["printenv", "CUDA_VISIBLE_DEVICES"], resource={"gpu": 1}, priority=5)

    assert urgent.wait().state == "succeeded"
    assert [chunk.stdout for chunk in urgent.logs()] == [b"0\n"]
    (cluster.folder / "go").touch()
    assert (victim.wait().state, victim.status().requeues) == ("succeeded", 1)


def test_a_queue_lends_what_it_leaves_idle_and_takes_it_back(cluster):
    cluster.start('[scheduling]\nreclaim_after = "1s"', n1=5)
    borrower = cluster.submit(None, shell=until("go"), array="1-6", queue="long")
    running(borrower, 5)
    short, long = cluster.client.queues()
    assert (short.guarantee.cores, short.lent_cores) == (3, 3)
    assert (long.borrowed_cores, long.waiting_tasks) == (3, 1)

    owner = cluster.submit(None, shell=until("go"), array="1-4", estimate="10s")

    running(owner, 3)
    assert borrower.status().counts == {"running": 2, "suspended": 3, "pending": 1}
    (cluster.folder / "go").touch()
    assert [job.wait().requeues for job in (owner, borrower)] == [0, 0]


def test_why_names_each_limit_and_reload_lifts_it_with_jobs_running(cluster, tmp_path):
    queues = '[queue.a]\nshare = "25%"\nmax = "{}"\n[queue.b]\nsubmitters = []\nmax_jobs = 1\n'
    cluster.start(queues.format("50%"), n1=4)
    capped = cluster.submit(None, shell=until("go"), array="1-3", queue="a")
    giant = cluster.submit(["true"], cores=64, queue="b")
    running(capped, 2)

    assert "the most that any suitable node has had is 4 cores" in giant.warnings[0]
    assert (limit_of(giant).reason, limit_of(capped).reason) == ("too_large", "queue_max")
    assert "maximum of 2 cores" in limit_of(capped).summary
    assert "maximum of 2 cores" in " ".join(cluster.client.why_node("n1").reasons)
    with pytest.raises(Refused, match="max_jobs of 1"):
        cluster.submit(["true"], queue="b")
    with cluster.login("ana") as ana:
        with pytest.raises(AccessDenied, match="may not submit to queue b"):
            ana.submit(["true"], queue="b")
        with pytest.raises(AccessDenied, match="is 3, not 4"):
            ana.submit(["true"], queue="a", priority=4)

    cluster.config.write_text(queues.format("lots"))
    with pytest.raises(InvalidInput, match="old configuration stays"):
        cluster.client.reload()
    cluster.config.write_text("[queue.b]")
    with pytest.raises(Refused, match="queue a still has 1 job"):
        cluster.client.reload()
    assert limit_of(capped).reason == "queue_max"
    cluster.config.write_text(queues.format("75%"))
    cluster.client.reload()
    running(capped, 3)
    assert [task.attempts for task in capped.tasks()] == [1, 1, 1]


@contextlib.contextmanager
def serving(folder):
    """Yields the folder's URL, and a list of the downloads so far."""
    downloads = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, destination):
            downloads.append(self.path)
            super().copyfile(source, destination)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


@pytest.fixture
def input_on_a_busy_node(cluster, tmp_path):
    """Under load, n1 has the input in its cache and no room, and n2 is idle.

    The link is so narrow that an agent's own heartbeats fill it, so the load never lets up.
    """
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "input").write_bytes(bytes(INPUT_BYTES))

    def arrange(locality_wait):
        cluster.start(
            # With a longer lease, heartbeats that repeat are over a second apart.
            'node_lease = "100s"\n'
            f'[scheduling]\nlocality_wait = "{locality_wait}"\n'
            '[agent]\nnetwork_bandwidth = "10B"\nnetwork_interfaces = ["lo"]\n',
            n1=1,
        )
        assert cluster.submit(["true"], input=f"{url}/input").wait().state == "succeeded"
        running(cluster.submit(None, shell=until("go")), 1)
        cluster.start_agent("n2", 1)
        eventually(lambda: all(node.network_load == 1 for node in cluster.client.nodes()))
        return cluster.submit(["true"], input=f"{url}/input"), downloads

    with serving(tmp_path / "served") as (url, downloads):
        yield arrange


def fetched_bytes(cluster):
    return sum(node.fetched_bytes for node in cluster.client.nodes())


def test_under_load_a_job_waits_for_its_input_and_no_byte_moves(cluster, input_on_a_busy_node):
    job, downloads = input_on_a_busy_node("10m")

    assert limit_of(job).reason == "locality"
    assert "its input is on n1" in limit_of(job).summary
    (cluster.folder / "go").touch()

    assert job.wait().state == "succeeded"
    assert [task.node for task in job.tasks()] == ["n1"]
    assert (len(downloads), fetched_bytes(cluster)) == (1, INPUT_BYTES)


@pytest.mark.parametrize("wait", ["0", "1s"], ids=["with no delay", "when the delay has passed"])
def test_the_input_travels_to_the_idle_node(cluster, input_on_a_busy_node, wait):
    job, downloads = input_on_a_busy_node(wait)

    assert job.wait().state == "succeeded"
    assert [task.node for task in job.tasks()] == ["n2"]
    assert len(downloads) == 2
    eventually(lambda: fetched_bytes(cluster) == 2 * INPUT_BYTES)


def test_queues_shows_the_policy_in_force(cluster):
    cluster.start('[scheduling]\norder = "fair"\nplacement = "blind"\n')
    assert "Order is fair, placement is blind" in cluster.cli("queues").stderr
    assert {(q["order"], q["placement"]) for q in cluster.json("queues")} == {("fair", "blind")}
