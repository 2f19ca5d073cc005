"""Records a journal as this version writes it: python -m tests.compatibility.make_journal

Run it once for each release. Every later version must open what it leaves in journals/.
"""

import contextlib
import dataclasses
import getpass
import hashlib
import json
import socket
import sqlite3
import tempfile
from pathlib import Path

import click
import msgspec

from slacktide import Client, JobSpec, Sheet, StageSpec, __version__
from slacktide_rm.access.tokens import Identity
from tests.harness import MARK, LiveCluster, eventually

FOLDER = Path(__file__).with_name("journals")
CONFIG = f"""
keep_jobs = "36500d"
[agent]
run_as = "{getpass.getuser()}"
isolation = "none"
memory = "4G"
"""
USERS = ("ana", "bo")
# Only the node of the test has this label.
LATER = {"joined": "later"}
SLEEP_AT_FIRST = 'test "$SLACKTIDE_ATTEMPT" != 1 || sleep 600'


def stage(script, name="main", **fields):
    return StageSpec(name=name, command=["sh", "-c", script], **fields)


def submit(cluster, client, name, *stages, **fields):
    env = {"PATH": "/usr/bin:/bin", "GREETING": "hello", MARK: cluster.env[MARK]}
    return client.submit(JobSpec(name=name, stages=stages, env=env, **fields), request_id=name)


def wait_for(job, *states):
    eventually(lambda: tuple(task.state for task in job.tasks()) == states)


def end_some_jobs(cluster, bo):
    collect = stage('echo "$SLACKTIDE_TASK" | tee "$SLACKTIDE_TASK.txt"', array="1-2")
    submit(cluster, bo, "collected", dataclasses.replace(collect, collect=["*.txt"])).wait()
    flaky = stage('echo trouble >&2; test "$SLACKTIDE_ATTEMPT" -gt 2 || exit 3', retries=1)
    failed = submit(cluster, bo, "failed", flaky)
    submit(cluster, bo, "dependant", stage("true"), after=[failed.id]).wait()
    submit(cluster, bo, "cancelled", stage("true", array="0-90:10"), held=True).cancel()


def leave_some_jobs(cluster, ana):
    sleeper = stage(f'test "$SLACKTIDE_TASK" != 2 || {SLEEP_AT_FIRST}', array="1-4%1")
    # From `short`, the job would have moved by the time that the journal is opened.
    array = submit(cluster, ana, "array", sleeper, queue="long")
    wait_for(array, "succeeded", "running", "pending", "pending")
    frozen = submit(cluster, ana, "suspended", stage(SLEEP_AT_FIRST), queue="long")
    wait_for(frozen, "running")
    cluster.set_cores("n1", 1)
    eventually(lambda: cluster.client.nodes()[0].suspended_tasks)

    Path("sent.txt").write_text("sent along\n")
    sheet = Sheet(columns=["SAMPLE", "DOSE"], rows=[["liver", "5"], ["größe", ""]])
    split = 'echo "$SLACKTIDE_ROW_SAMPLE:$SLACKTIDE_ROW_DOSE" > "$SLACKTIDE_TASK.row"'
    stages = (
        stage(split, "split", each_row=sheet, collect=["*.row"], require=LATER),
        stage('test -n "$SLACKTIDE_ROW_SAMPLE"', "check", after_each=["split"], millicores=500),
        stage("cat *.row sent.txt", "join", after=["split", "check"], files=["sent.txt"]),
        stage("true", "report", after_any=["check"]),
    )
    pipeline = submit(cluster, ana, "pipeline", *stages, queue="long")
    greet = stage('echo "$GREETING $WHOM"', env={"WHOM": "world"}, memory_bytes=2**26)
    submit(cluster, ana, "after", greet, after=[pipeline.id], after_any=[array.id], singleton=True)
    submit(cluster, ana, "held", stage("true", at_most_once=True), held=True, priority=4)


def answers(client):
    """What a client is told. It has been through JSON, as the recorded answers have."""
    jobs = {listed.name: client.job(listed.id) for listed in client.jobs()}
    told = {
        "jobs": {
            name: {
                "status": job.status(),
                "tasks": list(job.tasks()),
                "files": job.collected().files,
            }
            for name, job in jobs.items()
        },
        "nodes": {
            node.name: {
                key: getattr(node, key) for key in ("rack", "labels", "peak_cores", "drain_reason")
            }
            for node in client.nodes()
        },
        "usage": [row for row in client.usage(since="2000-01-01") if row.user == "bo"],
    }
    return json.loads(json.dumps(told, default=dataclasses.asdict))


def live(cluster):
    cluster.start(CONFIG)
    cluster.start_agent("n2", 2)
    cluster.start_agent("n1", 2, "--rack", "r1", "--label", "disk=ssd", "--resource", "gpu=1")
    with cluster.login("ana", "--max-priority", "4") as ana, cluster.login("bo") as bo:
        spanned = stage("true", nodes=2, max_memory_bytes=2**30, max_failures=1)
        submit(cluster, bo, "spanned", spanned, begin_at=1.0).wait()
        cluster.client.drain("n2", reason="a new disk")
        end_some_jobs(cluster, bo)
        leave_some_jobs(cluster, ana)
    cluster.cli("invite", "user", "guest", "--role", "viewer", "--expires", "36500d")
    # The server alone is asked, so that no report of a node comes between its answers and its end.
    for daemon in (cluster.server, *cluster.agents.values()):
        daemon.terminate()
        daemon.wait()
    cluster.start_server()
    with Client(home=cluster.home) as client:
        told = answers(client)
    cluster.server.terminate()
    cluster.server.wait()
    return told


def without_secrets(journal):
    """A server makes a new key and admin token. A person's secret becomes their name."""
    journal.execute("DELETE FROM authority")
    for digest, record in journal.execute("DELETE FROM tokens RETURNING *").fetchall():
        if (name := msgspec.msgpack.decode(record, type=Identity).name) in (*USERS, "guest"):
            digest = hashlib.sha256(name.encode()).digest()
            journal.execute("INSERT INTO tokens VALUES (?, ?)", (digest, record))
    journal.commit()


def check_is_anonymous(journal, folder):
    journal.execute("VACUUM")
    for private in (str(folder), getpass.getuser(), socket.gethostname(), "PRIVATE KEY"):
        # A name of a letter or two would be found by chance.
        if len(private) > 3 and private.encode() in journal.serialize():
            raise click.ClickException(f"the journal holds {private!r}, so it is not recorded")


def as_sql(journal):
    for name in ("application_id", "user_version", "journal_mode"):
        yield f"PRAGMA {name} = {journal.execute(f'PRAGMA {name}').fetchone()[0]};"
    yield from journal.iterdump()


@click.command()
@click.option("--unreleased", is_flag=True, help="This version was never released: replace it.")
def main(unreleased):
    """Run a cluster, and keep its journal as SQL beside what it told a client."""
    if (dump := FOLDER / f"{__version__}.sql").exists() and not unreleased:
        raise click.ClickException(f"{dump} exists, and a released journal is never replaced")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.closing(LiveCluster(Path(folder))) as cluster:
            told = live(cluster)
        with contextlib.closing(sqlite3.connect("home/state/journal.sqlite3")) as journal:
            without_secrets(journal)
            check_is_anonymous(journal, folder)
            dump.write_text("\n".join(as_sql(journal)) + "\n")
    dump.with_suffix(".json").write_text(json.dumps(told, indent=1) + "\n")


if __name__ == "__main__":
    main()
