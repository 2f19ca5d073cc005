"""A task moves, and the commands, the dashboard and the metrics all show what that kept."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness import LiveCluster, eventually
from tests.web.client import Visitor, new_link, token_of
from tests.web.test_browser import go_to, open_view, region

SAVES_WHEN_LET = """
await() { until [ -e $1 ]; do sleep 0.05; done; }
trap 'touch warned; await may-save; touch "$SLACKTIDE_CHECKPOINT/state"; exit' TERM
[ -e "$SLACKTIDE_CHECKPOINT/state" ] || { touch runs; await never; }
"""


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("moves"))
    # So that no node finds CRIU.
    cluster.env["PATH"] = "/usr/bin:/bin"
    try:
        yield cluster.start(n1=2, n2=0)
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def moved(live):
    """The job, and what `why` said as it saved itself and as it waited."""
    job = live.submit(["sh", "-c", SAVES_WHEN_LET], cores=2, checkpoint="self", grace="5m")
    eventually(lambda: (live.folder / "runs").exists() and next(job.tasks()).run_seconds > 1)
    live.client.drain("n1", deadline="0")
    eventually((live.folder / "warned").exists)
    [saving] = job.why().explanations
    (live.folder / "may-save").touch()
    eventually(lambda: "pending" in job.status().counts)
    [waiting] = job.why().explanations
    live.set_cores("n2", 2)
    assert job.wait().state == "succeeded"
    return job, saving, waiting


def test_why_tells_of_the_save_and_of_the_checkpoint(moved):
    _, saving, waiting = moved
    assert (saving.reason, "it is saving itself on n1" in saving.summary) == ("saving", True)
    assert re.search(r"its checkpoint keeps \S+ of progress", waiting.summary)


def test_status_counts_the_move_and_adds_up_the_run(live, moved):
    status = live.json("status", moved[0].id)
    [task] = status["tasks"]
    assert (status["moves"], task["moves"], task["attempts"], task["node"]) == (1, 1, 2, "n2")
    assert 1 < task["kept_seconds"] <= task["run_seconds"]
    assert status["moved_core_seconds"] == pytest.approx(2 * task["kept_seconds"])
    table = live.cli("status", moved[0].id).stdout
    assert re.search(r"1 move kept \S+ of core time", table)
    assert re.search(r"MOVES +TIME +KEPT", table)


def test_the_metrics_count_the_move(live, moved):
    scraped = Visitor(new_link(live)).request("/metrics", token_of(live)).text

    def total(name):
        return sum(map(float, re.findall(rf"^slacktide_{name}{{.*}} (\S+)", scraped, re.MULTILINE)))

    assert total("moves_total") == 1
    assert total("moved_core_seconds_total") == pytest.approx(moved[0].status().moved_core_seconds)


def test_the_dashboard_shows_the_move(page, live, moved):
    open_view(page, live)
    for view in (
        "overview",
        f"job?job={moved[0].id}",
        f"task?job={moved[0].id}&stage=main&index=1",
    ):
        go_to(page, view)
        expect(page.locator(".figure", has_text="Kept by moves")).to_contain_text("1 move")
    go_to(page, "node?name=n2")
    expect(region(page, "Why")).to_contain_text("cannot move from or to it")


def test_a_node_without_criu_says_so_and_so_does_its_task(live, moved):
    assert re.search(r"^n2 .* no\b", live.cli("nodes").stdout, re.MULTILINE)
    obstacle = live.json("nodes")[1]["checkpoint_obstacle"]
    assert obstacle in live.cli("why", "--node", "n2").stdout
    job = live.submit(["sleep", "600"], checkpoint="process")
    eventually(lambda: "running" in job.status().counts)
    [why] = job.why().explanations
    job.cancel()
    assert f"it cannot be saved on n2: {obstacle}" in why.summary
    assert "make CRIU work on n2" in why.remedy


def test_a_job_that_lost_much_work_is_told_of_checkpoints(live, moved):
    live.set_cores("n2", 1000)
    script = "[ $SLACKTIDE_ATTEMPT = 2 ] || sleep 600"
    job = live.submit(["sh", "-c", script], cores=1000, memory="100M")
    eventually(lambda: next(job.tasks()).run_seconds > 1)
    job._requeue(None, by_itself=False)
    assert "--checkpoint process" in live.cli("wait", job.id).stderr
    assert "--checkpoint process" in live.cli("status", job.id).stdout
    assert "--checkpoint" not in live.cli("wait", moved[0].id).stderr
