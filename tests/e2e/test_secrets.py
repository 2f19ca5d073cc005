"""A job's environment leaves the journal once no retry can need it."""

import contextlib
import dataclasses
import os
import random
import re
import sqlite3

import pytest
from msgspec.msgpack import decode, encode

import slacktide
from slacktide.errors import Refused
from slacktide.spec import JobSpec, StageSpec
from slacktide_jobmanager.records import JobChanges
from slacktide_rm.config import ServerConfig
from slacktide_rm.core.instructions import Changes
from slacktide_rm.journal import Journal, Reader, copying
from slacktide_rm.journal.schema import tables
from tests.compatibility.make_journal import FOLDER
from tests.harness import eventually
from tests.nodeagent.probes import output


def secrets_in(*paths):
    """The names of those that these files hold, whether or not a query could reach them."""
    data = b"".join(path.read_bytes() for path in paths if path.is_file())
    names = ("inherited", "chosen", "row", "managed", "failed", "deleted")
    return {name for name in names if f"hunter2-{name}".encode() in data}


def test_only_a_job_that_can_be_retried_keeps_its_environment_on_the_disk(cluster, monkeypatch):
    cluster.start(n1=2)
    (sheet := cluster.folder / "rows.csv").write_text("name,password\na,hunter2-row\n")
    with monkeypatch.context() as patch:
        patch.setenv("SECRET", "hunter2-inherited")
        gate = ["sh", "-c", "until [ -e go ]; do sleep .02; done"]
        done = cluster.submit(gate, env={"OTHER": "hunter2-chosen"}, each_row=sheet)
        patch.setenv("SECRET", "hunter2-managed")
        patch.setenv("SLACKTIDE_HOME", str(cluster.home))
        with slacktide.Executor(max_workers=1) as executor:
            assert executor.submit(os.getenv, "SECRET").result() == "hunter2-managed"
        patch.setenv("SECRET", "hunter2-failed")
        failed = cluster.submit(["sh", "-c", "echo ${#SECRET}; exit 1"])
        patch.setenv("SECRET", "hunter2-deleted")
        deleted = cluster.submit(["false"])
    state = cluster.home / "state"
    assert secrets_in(*state.iterdir()) >= {"inherited", "chosen", "row", "failed", "deleted"}

    (cluster.folder / "go").touch()
    cluster.client.wait_all([done, failed, deleted])
    deleted.delete()

    eventually(lambda: secrets_in(*state.iterdir()) == {"failed", "row"})
    cluster.cli("backup", "backup")
    assert secrets_in(cluster.folder / "backup") == {"failed", "row"}
    assert secrets_in(*cluster.folder.glob("*.log"), *cluster.folder.glob("n1/**/*")) == set()
    assert [task.item for task in done.tasks()] == ["a"]
    with pytest.raises(Refused, match="no task that can be retried"):
        done.retry()
    done.delete()
    eventually(lambda: secrets_in(*state.iterdir()) == {"failed"})
    failed.retry()
    failed.wait()
    assert output(failed) == f"{len('hunter2-failed')}\n"


def test_jobs_that_succeeded_under_the_first_release_lose_theirs(location, tmp_path):
    with contextlib.closing(sqlite3.connect(old := tmp_path / "old")) as journal, journal:
        journal.executescript((FOLDER / "0.1.0.sql").read_text())
        for job, state, spec in journal.execute(
            "SELECT id, state, spec FROM jobs JOIN job_specs ON job = id WHERE ended_at"
        ).fetchall():
            secret = "hunter2-inherited" if state == "succeeded" else "hunter2-failed"
            spec = dataclasses.replace(decode(spec, type=JobSpec), env={"SECRET": secret})
            journal.execute("UPDATE job_specs SET spec = ? WHERE job = ?", (encode(spec), job))
    assert secrets_in(old) == {"inherited", "failed"}
    with Reader(old) as reader:
        now = reader.clock()
    copying.restore(old, location, ServerConfig(), now)

    with contextlib.closing(Journal(location)) as journal:
        while journal.archive.count(now):
            pass
        assert journal.holdings.users()
    with Reader(location) as reader, reader.one_moment():
        rows = [row for table in tables() for row in reader.database.rows_of(table)]
    (tmp_path / "rows").write_text(repr(rows))
    assert secrets_in(tmp_path / "rows") == {"failed"}
    assert secrets_in(*tmp_path.glob("journal*")) <= {"failed"}


def test_no_stray_copy_is_left_when_sqlite_rebalances_its_tables(tmp_path):
    """With this seed, unpadded rows do leave some."""
    chance, live = random.Random(3), []

    def save(job, env):
        changes = JobChanges(job_specs={job: JobSpec(stages=(), env=env)})
        changes.stage_specs[job, 0] = StageSpec(command=["true"], env=env)
        return Journal.encode(Changes(changes, {}, [], 1, 1), 0)

    batch = []
    for job in range(3000):
        batch += save(job, {"A": f"hunter2-{job};" * chance.randint(1, 30)})
        live.append(job)
        if len(live) > 500:
            batch += save(ended := live.pop(chance.randrange(len(live))), {})
            if chance.random() < 0.5:
                tables = ("job_specs", "stage_specs")
                batch += [(f"DELETE FROM {table} WHERE job = ?", [(ended,)]) for table in tables]
    with contextlib.closing(Journal(path := tmp_path / "journal")) as journal:
        journal.commit(batch)
    assert set(map(int, re.findall(rb"hunter2-(\d+);", path.read_bytes()))) == set(live)
