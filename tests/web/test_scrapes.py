"""Prometheus gets its answer over TLS, and when the server is in trouble."""

import asyncio
import contextlib
import json
import re
import resource
import shutil
import ssl
import subprocess
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from slacktide._host.home import load_credentials
from slacktide.errors import Refused
from slacktide_rm.access.tokens import Role
from slacktide_rm.web import views
from slacktide_rm.web.app import Application, HttpRequest
from tests.e2e.test_operator_tls import CONFIG, install, issue
from tests.harness import eventually
from tests.web.client import Visitor, new_link, token_of

SAMPLE = Path(__file__).parents[2] / "deploy/prometheus"
BEYOND_LOOPBACK = 'http_listen = "0.0.0.0:0"\n'
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")


def fetch(request, trust=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    with urllib.request.build_opener(*handlers).open(request, timeout=60) as reply:
        return json.load(reply)


def start_with_operators_certificate(cluster):
    root = issue("root")
    middle = issue("middle", root)
    server = issue("head", middle, host="localhost")
    install(cluster.folder, root, server[0], server, middle)
    return cluster.start(BEYOND_LOOPBACK + CONFIG)


def test_with_the_operators_certificate_the_link_needs_only_trust_in_their_root(cluster):
    link = urlsplit(new_link(start_with_operators_certificate(cluster)))
    assert (link.scheme, link.hostname) == ("https", "localhost")
    trust = ssl.create_default_context(cafile=cluster.folder / "root.pem")
    # The test's certificates have no key identifiers, which Python 3.13 asks for.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def ask(method, path, secret):
        url, headers = f"https://{link.netloc}/page/{path}", {"Authorization": f"Bearer {secret}"}
        return fetch(urllib.request.Request(url, headers=headers, method=method), trust)

    session = ask("POST", "session", link.fragment.removeprefix("code="))["session"]
    assert ask("GET", "overview", session)["role"] == "admin"


@needs_prometheus
@pytest.mark.parametrize("name", ["slacktide", "localhost"])
def test_prometheus_scrapes_over_tls_with_the_last_lines_of_the_sample(cluster, name):
    if name == "slacktide":
        cluster.start(BEYOND_LOOPBACK)
    else:
        start_with_operators_certificate(cluster)
    folder = shutil.copytree(SAMPLE, cluster.folder / "prometheus")
    credentials = load_credentials(cluster.home / "client.json")
    (folder / "token").write_text(f"{credentials.token}\n")
    (folder / "authority.pem").write_text(credentials.authority)
    text = re.sub(r"# (scheme|tls_config)", r"\1", (SAMPLE / "prometheus.yml").read_text())
    text = text.replace("7460", str(urlsplit(new_link(cluster)).port)).replace("15s", "1s")
    (folder / "prometheus.yml").write_text(text.replace("name: slacktide}", f"name: {name}}}"))
    command = ["prometheus", "--config.file=prometheus.yml", "--web.listen-address=127.0.0.1:0"]
    with open(cluster.folder / "prometheus.log", "w") as log:
        prometheus = subprocess.Popen(
            [*command, "--storage.tsdb.path=data"], stderr=log, cwd=folder, env=cluster.env
        )
    try:
        listening = r'Listening on" address=(127\.0\.0\.1:[1-9]\d*)'
        address = eventually(lambda: re.search(listening, cluster.log("prometheus")))[1]
        eventually(lambda: "ready to receive" in cluster.log("prometheus"))
        query = f"http://{address}/api/v1/query?query=slacktide_leader"
        [series] = eventually(lambda: fetch(query)["data"]["result"])
        assert series["value"][1] == "1"
    finally:
        prometheus.kill()
        prometheus.wait()


def test_a_full_disk_shows_in_the_metrics_while_it_lasts(cluster):
    visitor = Visitor(new_link(cluster.start()))

    def count(name):
        text = visitor.request("/metrics", token_of(cluster)).text
        return float(re.search(rf"^slacktide_{name}_total (.*)", text, re.M)[1])

    assert count("journal_failures") == 0
    server = psutil.Process(cluster.server.pid)
    # Less than any commit writes.
    server.rlimit(resource.RLIMIT_FSIZE, (4096, server.rlimit(resource.RLIMIT_FSIZE)[1]))
    with pytest.raises(Refused):
        cluster.submit(["true"])
    assert count("journal_failures") >= 1
    assert count("faults") == 0


def test_a_scrape_does_not_wait_for_a_slow_view(monkeypatch):
    building = asyncio.Event()

    async def endless(visit):
        building.set()
        await asyncio.Future()

    who = SimpleNamespace(name="ana", role=Role.USER, is_invite=False)
    site = SimpleNamespace(
        runtime=SimpleNamespace(now=float),
        sessions=SimpleNamespace(token_of=str),
        tokens=SimpleNamespace(identify=lambda _: who, while_valid=contextlib.nullcontext),
        monitor=SimpleNamespace(scrape=lambda: asyncio.sleep(0, b"")),
    )
    monkeypatch.setitem(views.BY_PATH, "/page/overview", endless)
    routes = Application(site, encrypted=True)

    def get(path):
        return routes.answer(HttpRequest("GET", path, "", {}))

    async def both():
        view = asyncio.create_task(get("/page/overview"))
        await building.wait()
        scrape = await get("/metrics")
        view.cancel()
        return scrape.status

    assert asyncio.run(both()) == 200
