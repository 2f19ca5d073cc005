"""Inputs over real HTTP on loopback, through a node's cache."""

import collections
import contextlib
import hashlib
import http.server
import os
import threading
import uuid
from dataclasses import dataclass, field
from typing import Literal

import psutil
import pytest

from tests.harness import LiveCluster, eventually
from tests.nodeagent.probes import GATE, finished, keeper_of, output, recorded, task_of

CONFIG = '[agent]\ncache_size = "1M"\n'
CAT = ["sh", "-c", 'cat "$SLACKTIDE_INPUT"']
DIGEST = ["sh", "-c", 'sha256sum < "$SLACKTIDE_INPUT"']


@dataclass
class Served:
    body: bytes
    status: int = 200
    key: str | None = None
    states_size: bool = True
    has_etag: bool = True
    # A download stops half way until this is set, and there for good if `cut`.
    gate: threading.Event | None = None
    cut: Literal[False, True, "quietly"] = False
    # How many of the first requests of each method get a 503.
    hiccups: int = 0
    requests: collections.Counter = field(default_factory=collections.Counter)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.files[self.path]
        file.requests[self.command] += 1
        status = 503 if file.requests[self.command] <= file.hiccups else file.status
        self.send_response(status if self.headers["X-Key"] == file.key else 401)
        if status == 503:
            self.send_header("Retry-After", "3600" if file.status == 503 else "1")
        if file.states_size and not (file.cut == "quietly" and self.command == "GET"):
            self.send_header("Content-Length", str(len(file.body)))
        if file.has_etag:
            self.send_header("ETag", hashlib.sha256(file.body).hexdigest())
        self.end_headers()
        return file

    def do_GET(self):
        file = self.do_HEAD()
        half = len(file.body) // 2
        with contextlib.suppress(ConnectionError):
            self.wfile.write(file.body[:half])
            if file.gate:
                file.gate.wait(120)
            if not file.cut:
                self.wfile.write(file.body[half:])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def add(body, name="data.bin", **options):
        path = f"/{uuid.uuid4().hex}/{name}"
        server.files[path] = Served(body, **options)
        return f"http://127.0.0.1:{server.server_port}{path}", server.files[path]

    yield add
    for file in server.files.values():
        if file.gate:
            file.gate.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    live = LiveCluster(tmp_path_factory.mktemp("cluster"))
    (live.folder / "data").mkdir()
    try:
        yield live.start(CONFIG + 'data = ["data"]\n', n1=4)
    finally:
        live.close()


def read(cluster, source, command=CAT, **options):
    job = cluster.submit(command, input=source, **options)
    task = finished(job)
    assert task.state == "succeeded", task.detail
    return output(job)


def cached_files(cluster):
    tree = os.walk(cluster.folder / "n1" / "input-cache")
    return [name for _, _, names in tree for name in names]


def test_a_url_is_fetched_once_keeps_its_name_and_is_fetched_again_when_it_changes(node, serve):
    url, file = serve(b"first", "reads%201.fq.gz?sig=a%2Fb")
    before = node.client.nodes()[0].fetched_bytes
    assert read(node, url, ["sh", "-c", 'basename "$SLACKTIDE_INPUT"']) == "reads 1.fq.gz\n"
    assert read(node, url) == "first"
    assert file.requests["GET"] == 1
    file.body = b"other"
    assert read(node, url) == "other"
    assert node.client.nodes()[0].fetched_bytes == before + 10


def test_a_source_that_cannot_show_a_change_is_fetched_for_each_job(node, serve):
    url, file = serve(b"first", has_etag=False, states_size=False)
    assert read(node, url) == "first"
    file.body = b"other"
    assert read(node, url) == "other"


def test_concurrent_jobs_share_one_download_even_if_its_first_owner_is_cancelled(node, serve):
    url, file = serve(os.urandom(200_000), gate=threading.Event())
    first = node.submit(DIGEST, input=url)
    eventually(lambda: file.requests["GET"])
    others = [node.submit(DIGEST, input=url, array=array) for array in ("1", "1-2")]
    eventually(lambda: file.requests["HEAD"] >= 3)
    assert file.requests["GET"] == 1
    first.cancel()
    assert finished(first).state == "cancelled"
    file.gate.set()
    assert [job.wait(120).state for job in others] == ["succeeded"] * 2
    assert "".join(map(output, others)).split()[::2] == [hashlib.sha256(file.body).hexdigest()] * 3
    assert file.requests["GET"] == 2


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (10, {"status": 503}, "answered 503"),
        (1000, {"cut": "quietly"}, "should have 1,000 bytes, but 500 arrived"),
        (10, {"status": 403}, "answered 403"),
        (2 * 2**20, {}, "larger than the node's cache of 1 MiB"),
        (2 * 2**20, {"states_size": False}, "larger than the room in the node's cache"),
    ],
)
def test_a_failed_download_never_reaches_a_task_nor_its_secret_a_log(
    node, serve, tmp_path, size, options, cause
):
    url, _ = serve(bytes(size), "broken.bin?token=hunter2", **options)
    task = finished(node.submit(["touch", "ran"], input=url, cwd=tmp_path))
    assert (task.state, task.reason) == ("failed", "input_failed")
    assert cause in task.detail
    assert not (tmp_path / "ran").exists()
    assert "hunter2" not in task.detail + node.log("n1") + node.log("server")
    eventually(lambda: not [n for n in cached_files(node) if "broken" in n or "partial" in n])


def test_a_server_that_hiccups_fails_no_task(node, serve):
    url, file = serve(b"whole", hiccups=2)
    assert read(node, url) == "whole"
    assert file.requests["GET"] > 2


def test_a_scheme_with_no_driver_fails_with_its_name(node):
    task = finished(node.submit(["true"], input="nosuch://bucket/key"))
    assert task.reason == "input_failed"
    assert "nosuch" in task.detail.rpartition(":")[2]


def test_an_entry_in_use_stays_and_the_next_task_waits_for_its_room(node, serve, tmp_path):
    (held, _), (wanted, file) = serve(b"a" * 700_000), serve(b"b" * 700_000)
    script = f'echo $$ > pids; {GATE}; wc -c < "$SLACKTIDE_INPUT"'
    holder = node.submit(["sh", "-c", script], input=held, cwd=tmp_path)
    recorded(tmp_path, 1)
    waiter = node.submit(["true"], input=wanted)
    eventually(lambda: file.requests["HEAD"])
    assert (task_of(waiter).state, file.requests["GET"]) == ("assigned", 0)
    (tmp_path / "go").touch()
    assert [finished(job).state for job in (holder, waiter)] == ["succeeded"] * 2
    assert output(holder) == "700000\n"


def test_a_path_is_used_in_place_unless_cached_and_a_data_folder_always(node, tmp_path):
    where = ["sh", "-c", 'printf %s "$SLACKTIDE_INPUT"']
    remote, local = tmp_path / "a::b.txt", node.folder / "data" / "local.txt"
    for path in (remote, local):
        path.write_text("content")
    assert read(node, remote, where) == str(remote)
    assert read(node, local, where, cache=True) == str(local)
    copy = read(node, remote, where, cache=True)
    assert copy.startswith(str(node.folder / "n1"))
    assert copy.endswith("/a::b.txt")
    remote.write_text("changed")
    assert read(node, remote, cache=True) == "changed"


@pytest.mark.parametrize("cache", [False, True])
def test_a_path_that_no_node_has_fails_with_its_name(node, tmp_path, cache):
    task = finished(node.submit(["true"], input=tmp_path / "absent.txt", cache=cache))
    assert task.state == "failed"
    assert "absent.txt" in task.detail


def test_the_fetch_has_the_tasks_environment(node, serve):
    url, _ = serve(b"private", key="opensesame")
    assert finished(node.submit(CAT, input=url)).reason == "input_failed"
    env = {"FSSPEC_HTTP": '{"headers": {"X-Key": "opensesame"}}'}
    assert read(node, url, env=env) == "private"


def fetchers_of(keeper):
    children = {child.pid for child in keeper.children()}
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if process.pid in children
        and "slacktide_nodeagent.inputs.fetcher" in (process.info["cmdline"] or ())
    ]


def test_a_stalled_download_times_out_and_the_cache_outlives_the_agent(cluster, serve):
    def restart_agent(config):
        cluster.agents["n1"].kill()
        cluster.agents["n1"].wait()
        cluster.config.write_text(config)
        cluster.start_agent("n1", 2)

    (good, file), (stalled, _) = serve(b"kept"), serve(b"never", gate=threading.Event())
    assert read(cluster.start(n1=2), good) == "kept"
    # On a busy machine, a sound download could pass so short a timeout too.
    restart_agent('[agent]\nfetch_timeout = "3s"\n')
    assert "nothing arrived for 3s" in finished(cluster.submit(CAT, input=stalled)).detail
    eventually(lambda: not fetchers_of(keeper_of(cluster, "n1")))
    restart_agent("")
    assert read(cluster, good) == "kept"
    assert file.requests["GET"] == 1


def test_an_at_most_once_task_outlives_an_agent_that_is_killed_during_its_download(cluster, serve):
    url, file = serve(b"whole", gate=threading.Event())
    job = cluster.start(n1=1).submit(CAT, input=url, at_most_once=True)
    eventually(lambda: file.requests["GET"])
    keeper = keeper_of(cluster, "n1")
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    eventually(lambda: not fetchers_of(keeper))
    file.gate.set()
    cluster.start_agent("n1", 1)
    assert finished(job).state == "succeeded"
    assert output(job) == "whole"
