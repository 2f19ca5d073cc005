"""Who gets what from the HTTP listener."""

import base64
import contextlib
import hashlib
import http.client
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.parse import urlsplit

import grpc
import pytest

from slacktide._host.home import load_credentials
from slacktide.api.v1.jobs_pb2 import ListJobsRequest
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide_rm.web.app import MAX_WAITING_PER_TOKEN
from slacktide_rm.web.http import MAX_CONNECTIONS
from slacktide_rm.web.job_views import PAGE
from slacktide_rm.web.views import BY_PATH
from tests.harness import LiveCluster, eventually
from tests.web.client import Visitor, new_link, token_of

VIEWS = [*BY_PATH, "/page/log"]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("web"))
    try:
        yield cluster.start(n1=2)
    finally:
        cluster.close()


@pytest.fixture
def admin(live):
    return Visitor(new_link(live)).sign_in()


def test_only_a_session_opens_the_views_and_it_opens_nothing_else(live, admin):
    unspent = Visitor(new_link(live)).code
    node = load_credentials(live.home / "node.json").token
    for secret in (None, "wrong", admin.code, unspent, token_of(live), node):
        for path in (*VIEWS, "/nothing"):
            reply = admin.request(path, secret)
            assert (reply.status, reply.json) == (401, {"error": "this needs a token"})
    for secret in (None, admin.session, unspent, node):
        assert admin.request("/metrics", secret).status == 401
    assert "slacktide_" in admin.request("/metrics", token_of(live)).text
    for secret in (admin.session, admin.code, token_of(live)):
        assert admin.request("/page/session", secret, "POST").status == 401
    for secret in (admin.session, unspent):
        with live.channel(secret) as channel, pytest.raises(grpc.RpcError) as refusal:
            JobsStub(channel).ListJobs(ListJobsRequest())
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert admin.view("overview").status == 200
    admin.request("/page/session", admin.session, "DELETE")
    assert admin.view("overview").status == 401


def test_no_route_shows_a_viewer_or_another_user_what_is_private(live, admin):
    (live.folder / "sheet.csv").write_text("sample\nSECRET-row\n")
    options = {"each_row": live.folder / "sheet.csv", "env": {"KEY": "SECRET-env"}, "name": "plain"}
    running = live.submit(["sh", "-c", "echo $KEY; sleep 600", "SECRET-argument"], **options)
    failed = live.submit(["/no/SECRET-program"], **options)
    failed.wait()
    [task] = running.tasks()
    where = {"stage": task.stage, "index": task.index, "name": "n1"}
    printed = eventually(lambda: admin.view("log", job=running.id, **where).json["stdout"])
    assert base64.b64decode(printed) == b"SECRET-env\n"

    def replies(visitor):
        return {
            (view, job.id, state): visitor.view(view, job=job.id, state=state, **where)
            for view in (path.removeprefix("/page/") for path in VIEWS)
            for job in (running, failed)
            for state in (("", "running") if view == "job" else ("",))
        }

    seen = "".join(reply.text for reply in replies(admin).values())
    assert all(f"SECRET-{kind}" in seen for kind in ("row", "argument", "program"))
    assert "SECRET-env" not in seen
    for name, role in (("vera", "viewer"), ("bo", "user")):
        live.login(name, "--role", role).close()
        visitor = Visitor(new_link(live, name)).sign_in()
        for (view, *_), reply in replies(visitor).items():
            assert reply.status == (403 if view == "log" else 200)
            assert "SECRET" not in reply.text
        assert "SECRET" not in visitor.request("/metrics", token_of(live, name)).text
    running.cancel()

    unspent = Visitor(new_link(live, "bo"))
    live.cli("revoke", "bo")
    assert visitor.view("overview").status == 401
    assert unspent.request("/page/session", unspent.code, "POST").status == 401


def test_other_sites_and_other_names_get_nothing(admin):
    for headers, status in [
        ({"Host": "rebound.example"}, 421),
        ({"Host": "127.0.0.1.example"}, 421),
        ({"Host": "localhost:8000"}, 200),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ]:
        reply = admin.request("/page/queues", admin.session, headers=headers)
        assert reply.status == status
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert not {"access-control-allow-origin", "set-cookie"} & set(
            map(str.lower, reply.headers)
        )


def test_odd_requests_get_a_reason(live, admin):
    job = live.submit(["true"]).id
    for view, query, status in [
        ("job", {"job": "-1"}, 400),
        ("job", {"job": "9" * 30}, 400),
        ("job", {"job": 2**62}, 404),
        ("job", {"job": job, "state": "odd"}, 400),
        ("job", {"job": job, "state": "all", "from": "x"}, 400),
        ("job", {"job": job, "stage": "\0"}, 404),
        ("task", {"job": job, "index": 99}, 404),
        ("log", {"job": job, "attempt": 2**40}, 400),
        ("jobs", {"user": "\0", "from": "5"}, 200),
        ("node", {"name": b"\xff"}, 404),
        ("nodes", {"page": 2**62, "order": "odd"}, 200),
        ("overview", {"window": 10**9}, 400),
        ("overview", {"pad": "x" * 3000}, 414),
        ("../pyproject.toml", {}, 404),
    ]:
        assert admin.view(view, **query).status == status, (view, query)
    assert admin.request("/", method="POST", headers={"Content-Length": "999999"}).status == 413
    assert admin.request("/page/jobs", admin.session, "DELETE").status == 404
    assert "Traceback" not in live.log("server")


def test_a_million_tasks_come_a_page_at_a_time(live, admin):
    job = live.submit(["sleep", "600"], array="1-1000000")
    eventually(lambda: admin.view("job", job=job.id).json["job"]["counts"].get("running"))
    assert admin.view("job", job=job.id).json["state"] == "placed"
    first = admin.view("job", job=job.id, state="all").json
    second = admin.view("job", job=job.id, state="all", **{"from": first["next"]}).json
    indices = [row["task"]["index"] for row in first["tasks"] + second["tasks"]]
    assert indices == list(range(1, 2 * PAGE + 1))
    job.cancel()


def test_idle_connections_make_room_for_one_that_asks(admin):
    address = admin.url.hostname, admin.url.port
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(address, timeout=20))
            for _ in range(MAX_CONNECTIONS)
        ]
        assert admin.view("queues").status == 200
        assert idle[0].recv(1) == b""


def test_a_taken_port_stops_no_job_and_beyond_loopback_there_is_only_tls(cluster):
    # A socket that does not listen keeps the port from being given to another test meanwhile.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("0.0.0.0", 0))
        port = reserved.getsockname()[1]
        with socket.create_server(("127.0.0.1", port)):
            cluster.start(f'http_listen = "0.0.0.0:{port}"')
            assert "Address already in use" in cluster.cli("dashboard", status=1).stderr
        eventually(lambda: "url=https://" in cluster.log("server"))
    done = cluster.cli("dashboard", "--address", "localhost")
    assert urlsplit(done.stdout)[:2] == ("https", f"localhost:{port}")

    credentials = load_credentials(cluster.home / "client.json")
    trust = ssl.create_default_context(cadata=credentials.authority)
    with contextlib.closing(
        http.client.HTTPSConnection("127.0.0.1", port, context=trust)
    ) as server:
        server.request("GET", "/metrics", headers={"Authorization": f"Bearer {credentials.token}"})
        assert hashlib.sha256(server.sock.getpeercert(True)).hexdigest() in done.stderr
        assert server.getresponse().status == 200
    with pytest.raises((OSError, http.client.HTTPException)):
        Visitor(f"http://127.0.0.1:{port}/").request("/")
    assert "Traceback" not in cluster.log("server")


def test_a_flood_from_one_token_is_refused_and_leaves_room_for_another(live, admin):
    live.login("flo", "--role", "viewer").close()
    other = Visitor(new_link(live, "flo")).sign_in()
    job = live.submit(["sleep", "600"])
    [task] = eventually(lambda: list(job.tasks(state="running")))
    log = f"/page/log?job={job.id}&stage={task.stage}&index={task.index}"
    # While its node does not answer, each request for the log stays open.
    live.agents["n1"].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(count := 2 * MAX_WAITING_PER_TOKEN) as pool:
        try:
            asked = [pool.submit(admin.request, log, admin.session) for _ in range(count)]
            assert next(as_completed(asked)).result().status == 429
            assert other.view("queues").status == 200
        finally:
            live.agents["n1"].send_signal(signal.SIGCONT)
    job.cancel()
