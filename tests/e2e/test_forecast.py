"""Asking a real server when jobs will start and end."""

import os
import pty
import subprocess
import time

import pytest

from slacktide.errors import NotFound
from tests.harness import eventually

HOUR = 3600
LONG = ["sleep", "3600"]


@pytest.fixture(scope="module")
def jobs(shared_cluster):
    """One job that fills the cluster for an hour, and one that waits for it."""
    running = shared_cluster.submit(LONG, cores=4, array="1-2", estimate=HOUR)
    eventually(lambda: running.status().counts == {"running": 2})
    waiting = shared_cluster.submit(LONG, cores=4, estimate=HOUR)
    eventually(lambda: waiting.forecast().start)
    yield running, waiting
    waiting.cancel()
    running.cancel()


def test_python_and_json_have_the_ranges(shared_cluster, jobs):
    running, waiting = jobs
    forecast = waiting.forecast()
    assert forecast.start.early < running.status().started_at + HOUR < forecast.start.late
    assert forecast.end.middle - forecast.start.middle == pytest.approx(HOUR, rel=0.3)
    assert running.forecast().start is None
    for command in ("status", "why"):
        shown = shared_cluster.json(command, waiting.id)["forecast"]
        assert time.time() < shown["start"]["middle"] < shown["end"]["middle"]
        assert shown["reason"] is None


@pytest.mark.parametrize("command", ["status", "why"])
def test_status_and_why_show_them(shared_cluster, jobs, command):
    shown = shared_cluster.cli(command, jobs[1].id).stdout
    assert "\nLikely start: " in shown
    assert "\nLikely end: " in shown


def test_wait_shows_them_on_a_terminal(shared_cluster, jobs):
    screen, terminal = pty.openpty()
    command = [*shared_cluster.program, "wait", str(jobs[1].id)]
    env = {**shared_cluster.env, "TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=terminal) as wait:
        os.close(terminal)
        try:
            seen = b""
            while b"starts in " not in seen or b"ends in " not in seen:
                seen += os.read(screen, 4096)
        finally:
            wait.kill()
            os.close(screen)


def test_squeue_start_shows_the_middle_and_the_range(shared_cluster, jobs):
    squeue = os.path.join(shared_cluster.cli("slurm-path").stdout.strip(), "squeue")
    command = [squeue, "--start", "--noheader", "-j", str(jobs[1].id)]
    cells = subprocess.check_output(command, env=shared_cluster.env, text=True).split()
    early, late = cells[-1].split("..")
    assert early < cells[5] < late


def test_a_hold_shows_at_once_and_an_ended_job_has_no_forecast(shared_cluster, jobs):
    job = shared_cluster.submit(LONG, cores=4, estimate=HOUR)
    eventually(lambda: job.forecast().end)
    job.hold()
    assert (job.forecast().end, job.forecast().reason) == (None, "held")
    assert "No forecast: it is held\n" in shared_cluster.cli("status", job.id).stdout
    job.cancel()
    assert (job.forecast().end, job.forecast().reason) == (None, None)
    with pytest.raises(NotFound):
        shared_cluster.client.job(2**64 - 1).forecast()
