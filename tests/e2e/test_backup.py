"""Backing up a live cluster, and starting a new head node from the file."""

import contextlib
import shutil
import signal
import sqlite3
import stat
import threading

import pytest

from slacktide.errors import NotFound
from tests.harness import eventually

# Each attempt holds a lock for as long as it lives, frozen or not.
ALONE = (
    "exec 9> lock.$SLACKTIDE_JOB; flock -n 9 || echo $SLACKTIDE_JOB >> overlaps; "
    "echo $SLACKTIDE_NODE >> runs.$SLACKTIDE_JOB; until [ -e go ]; do sleep 0.05; done"
)


def runs(cluster, job):
    path = cluster.folder / f"runs.{job.id}"
    return path.read_text().split() if path.exists() else []


def lose_the_head(cluster):
    cluster.server.kill()
    cluster.server.wait()
    shutil.rmtree(cluster.home / "state")


def test_a_restored_cluster_stops_the_old_attempts_and_reuses_no_id(cluster):
    cluster.start('node_lease = "8s"', n1=4)
    ana = cluster.login("ana")
    unused_invite = cluster.cli("invite", "user", "bo").stdout
    done = cluster.submit(["seq", "20000"])
    done.wait()
    running = cluster.submit(None, shell=ALONE)
    once = cluster.submit(None, shell=ALONE, at_most_once=True)
    eventually(lambda: runs(cluster, running) and runs(cluster, once))
    later = cluster.submit(None, shell=ALONE, require={"kind": "late"})
    once_later = cluster.submit(None, shell=ALONE, require={"kind": "late"}, at_most_once=True)
    cluster.cli("backup", "saved")
    cluster.start_agent("n2", 2, "--label", "kind=late")
    eventually(lambda: runs(cluster, later) and runs(cluster, once_later))
    forgotten = cluster.submit(["true"])
    lose_the_head(cluster)

    said = cluster.cli("restore", "saved", "--config", cluster.config).stderr
    cluster.start_server()

    assert "2 unfinished jobs" in said
    assert "2 at-most-once tasks" in said
    eventually(lambda: len(runs(cluster, running)) == len(runs(cluster, later)) == 2)
    (cluster.folder / "go").touch()
    assert [job.wait().state for job in (running, later)] == ["succeeded"] * 2
    assert not (cluster.folder / "overlaps").exists()
    assert [task.state for job in (once, once_later) for task in job.tasks()] == [
        "lost",
        "cancelled",
    ]
    assert len(runs(cluster, once)) == len(runs(cluster, once_later)) == 1
    assert cluster.submit(["true"]).id > forgotten.id
    with pytest.raises(NotFound):
        forgotten.status()
    assert len(b"".join(chunk.stdout for chunk in done.logs()).split()) == 20_000
    with contextlib.closing(ana):
        assert ana.nodes()
    cluster.cli("login", unused_invite, home=cluster.folder / "bo", status=1)


def test_restored_jobs_wait_out_the_lease_even_if_released_and_new_ones_do_not(cluster):
    waiting = cluster.start().submit(["true"])
    cluster.cli("backup", "saved")
    lose_the_head(cluster)
    cluster.cli("restore", "saved")
    cluster.start_server()
    cluster.start_agent("n1", 2)

    waiting.release()

    assert cluster.submit(["true"]).wait().state == "succeeded"
    assert waiting.status().state == "pending"
    assert "restored from a backup" in cluster.cli("why", waiting.id).stdout


def test_a_backup_under_load_is_one_private_file_of_one_moment(cluster):
    cluster.start()
    acknowledged, enough = [], threading.Event()

    def keep_submitting():
        while not enough.wait(0.002):
            acknowledged.append(cluster.submit(["true"]).id)

    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    (safe := cluster.folder / "safe").mkdir()
    try:
        before = eventually(lambda: len(acknowledged))
        cluster.cli("backup", safe / "saved")
    finally:
        enough.set()
        submitter.join()

    [file] = safe.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with contextlib.closing(sqlite3.connect(file)) as copy:
        tables = ("jobs", "job_specs", "stages", "stage_specs")
        counts = {copy.execute(f"SELECT count(*) FROM {table}").fetchone() for table in tables}
        [(next_job,)] = copy.execute("SELECT next_job FROM cluster")
    assert counts == {(next_job - 1,)}
    assert next_job > before


def test_nothing_is_overwritten_and_no_stale_copy_passes_for_the_journal(cluster):
    def refusal(*arguments, status=1):
        return cluster.cli(*arguments, status=status).stderr

    assert "there is no journal" in refusal("backup", "saved", status=2)
    cluster.start().submit(["true"])
    journal, saved = cluster.home / "state/journal.sqlite3", cluster.folder / "saved"
    cluster.cli("backup", saved)
    content = saved.read_bytes()
    (cluster.folder / "half").write_bytes(content[: len(content) // 2])

    assert "never overwritten" in refusal("backup", saved)
    assert "another server" in refusal("restore", saved)
    assert "stop it first" in refusal("restore", "--move", journal, "--state-dir", "new")
    cluster.server.send_signal(signal.SIGTERM)
    cluster.server.wait()
    assert "never overwritten" in refusal("restore", saved)
    assert "malformed" in refusal("restore", "half", "--state-dir", "new")
    assert "is a backup" in refusal("restore", "--move", saved, "--state-dir", "new")
    assert [path.name for path in (cluster.folder / "new").iterdir()] == ["state.lock"]
    assert saved.read_bytes() == content
    shutil.copy(saved, journal)
    assert "is a backup" in refusal("server", "--listen", "127.0.0.1:0")
