"""One cluster lives through a shrink, a failure and a drain. Its logs, metrics and usage agree."""

import csv
import getpass
import io
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slacktide._cli.usage import print_csv
from slacktide.results import Usage
from tests.harness import LiveCluster, eventually

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/operating/watching.md").read_text()
SECRET = "hunter2"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)


def wait_for_task(job, state, attempts=1):
    eventually(lambda: [(t.state, t.attempts) for t in job.tasks()] == [(state, attempts)])


@pytest.fixture(scope="module")
def lived(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("monitoring"))
    cluster.env["SLACKTIDE_LOG_FORMAT"] = "json"
    try:
        cluster.start(f'[agent]\nrun_as = "{getpass.getuser()}"', n1=2)
        job = cluster.submit(["sh", "-c", "sleep 600", SECRET], cores=2, env={"KEY": SECRET})
        wait_for_task(job, "running")
        cluster.set_cores("n1", 1)
        wait_for_task(job, "suspended")
        cluster.set_cores("n1", 2)
        wait_for_task(job, "running")
        cluster.client.drain("n1", deadline="0")
        wait_for_task(job, "pending")
        cluster.client.undrain("n1")
        wait_for_task(job, "running", attempts=2)
        job.cancel()
        cluster.submit([f"./{SECRET}"]).wait()
        with cluster.login("ana") as ana:
            ana.submit(["sleep", "1"], cores=2, cwd=cluster.folder).wait()
        yield cluster
    finally:
        cluster.close()


def lines_of(cluster, name, **fields):
    lines = map(json.loads, cluster.log(name).splitlines())
    return [line for line in lines if fields.items() <= line.items()]


def address_of(cluster):
    return urllib.parse.urlsplit(cluster.cli("dashboard").stdout.strip()).netloc


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as reply:
        return reply.read().decode()


@pytest.fixture(scope="module")
def scraped(lived):
    token = json.loads((lived.home / "client.json").read_text())["token"]
    return get(f"http://{address_of(lived)}/metrics", Authorization=f"Bearer {token}")


def total(scraped, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(scraped)
        for sample in family.samples
        if sample.name == f"slacktide_{name}" and labels.items() <= sample.labels.items()
    )


def section_of(title):
    return GUIDE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def follow_guide(cluster, section):
    [script] = re.findall(r"```sh\n(.*?)```", section_of(section), re.S)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", script],
        env={**cluster.env, "PATH": path},
        cwd=cluster.folder,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def test_the_log_follows_a_task_and_a_node(lived):
    story = lines_of(lived, "server", job=1, task=1, node="n1")
    assert [(line["event"], line["attempt"], line.get("reason")) for line in story] == [
        ("task placed", 1, None),
        ("task started", 1, None),
        ("task suspended", 1, "shrink"),
        ("task resumed", 1, None),
        ("task requeued", 1, "drain"),
        ("task placed", 2, None),
        ("task started", 2, None),
        ("task cancelled", 2, "cancelled"),
    ]
    assert story[2]["cause"] == "n1 shrank to 1 core"
    sizes = lines_of(lived, "server", node="n1", event="node capacity")
    assert [line["cores"] for line in sizes] == [2, 1, 2]
    assert {line["node"] for line in lines_of(lived, "n1")} == {"n1"}
    assert follow_guide(lived, "Logs").count("task suspended") == 2


def test_no_command_environment_or_token_reaches_a_log(lived):
    token = json.loads((lived.home / "client.json").read_text())["token"]
    assert lines_of(lived, "server", job=2, event="task failed", reason="start_failed")
    for secret in (SECRET, token):
        assert secret not in lived.log("server") + lived.log("n1")


@pytest.mark.parametrize("daemon", ["server", "agent", "acquirer"])
def test_a_daemon_that_cannot_start_says_why_in_json(lived, daemon):
    done = lived.cli(daemon, "--config", "absent.toml", "--log-format", "JSON", status=2)
    [line] = map(json.loads, done.stderr.splitlines())
    assert (line["level"], "absent.toml" in line["cause"]) == ("error", True)


def test_what_python_itself_would_print_is_json_too():
    script = """
import logging, threading, warnings
from slacktide._host.log_options import chosen
from slacktide._host.logging import configure_logging
chosen.log_format = "json"
configure_logging()
warnings.warn("old")
logging.getLogger("asyncio").error("slow\\nfuture: <hunter2>")
(thread := threading.Thread(target=lambda: 1 / 0)).start()
thread.join()
raise KeyError
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    levels = [json.loads(line)["level"] for line in said.splitlines()]
    assert (levels, SECRET in said) == (["warning", "error", "error", "error"], False)


def test_the_metrics_tell_what_happened(lived, scraped):
    jobs = list(lived.client.jobs())
    assert total(scraped, "cores", state="ready") == 2
    assert total(scraped, "shrinks_total") == total(scraped, "shrunk_cores_total") == 1
    assert total(scraped, "suspensions_total", reason="shrink") == 1
    assert total(scraped, "requeues_total", reason="drain") == 1
    for state in ("succeeded", "failed", "cancelled"):
        assert total(scraped, "tasks_ended_total", state=state) == 1
        assert total(scraped, "jobs_ended_total", state=state) == 1
    assert [
        total(scraped, "work_core_seconds_total", outcome="useful"),
        total(scraped, "work_core_seconds_total", outcome="wasted"),
        total(scraped, "saved_core_seconds_total"),
    ] == pytest.approx(
        [jobs[0].useful_core_seconds, jobs[2].wasted_core_seconds, jobs[2].saved_core_seconds]
    )
    assert total(scraped, "commit_duration_seconds_count") > 0


def test_every_metric_in_the_rules_exists(scraped):
    names = set(re.findall(r"slacktide_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text()))
    assert len(names) > 5
    assert [n for n in names if not re.search(rf"^{n}(_count)?[{{ ]", scraped, re.M)] == []


@needs_prometheus
def test_promtool_finds_no_fault_in_a_scrape(scraped):
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=scraped, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@needs_prometheus
def test_prometheus_scrapes_a_server_when_set_up_as_the_guide_says(lived):
    (lived.folder / "deploy").symlink_to(ROOT / "deploy")
    assert "6 rules found" in follow_guide(lived, "Metrics")
    folder = lived.folder / "prometheus"
    config = folder / "prometheus.yml"
    text = config.read_text().replace("127.0.0.1:7460", address_of(lived))
    config.write_text(text.replace("15s", "1s"))
    with open(lived.folder / "prometheus.log", "w") as log:
        command = ["prometheus", "--config.file", config, "--web.listen-address", "127.0.0.1:0"]
        prometheus = subprocess.Popen(
            [*command, "--storage.tsdb.path", folder / "data"], stderr=log, env=lived.env
        )
    try:
        listening = r'Listening on" address=(127\.0\.0\.1:[1-9]\d*)'
        address = eventually(lambda: re.search(listening, lived.log("prometheus")))[1]
        eventually(lambda: "ready to receive" in lived.log("prometheus"))
        query = f"http://{address}/api/v1/query?query=slacktide_shrinks_total"
        [series] = eventually(lambda: json.loads(get(query))["data"]["result"])
        assert series["value"][1] == "1"
    finally:
        prometheus.kill()
        prometheus.wait()


def test_usage_adds_up_to_the_time_that_tasks_ran(lived, scraped):
    rows = lived.client.usage()
    [task] = lived.client.job(3).tasks()
    [anas] = [row.core_hours * 3600 for row in rows if row.user == "ana"]
    assert 2 <= anas == pytest.approx(2 * task.run_seconds)
    assert sum(row.core_hours * 3600 for row in rows) == pytest.approx(
        total(scraped, "work_core_seconds_total")
    )
    assert lived.client.usage(until="2020-01-01") == []


def test_the_guides_commands_show_usage_and_the_cluster(lived):
    table, _, rest = follow_guide(lived, "Usage").partition("user,queue,core_hours\n")
    assert re.search(r"^ana +\w+ +0\.\d{4} +\d+%$", table, re.M)
    assert [row["user"] for row in json.loads(rest[rest.index("[") :])] == ["ana"]
    assert "1 ready" in follow_guide(lived, "top")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@a", " =1"])
def test_a_cell_that_looks_like_a_formula_stays_text(name, capsys):
    print_csv([Usage(user=name, queue="a,b", core_hours=1.5)])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1:] == [
        [f"'{name}", "a,b", "1.500000"]
    ]
