"""One user cannot use up the server's disk, and no result is lost for want of room on it."""

import os
import random
import shutil
import stat
import subprocess

import pytest

from slacktide.errors import AccessDenied, NotFound, Refused
from tests.harness import eventually
from tests.nodeagent.probes import finished, output, task_of

QUOTA = 'user_storage = "1M"\n'
SIZE = 600_000


def send(cluster, client=None, seed=0, size=SIZE, **options):
    path = cluster.folder / f"sent-{seed}"
    path.write_bytes(random.Random(seed).randbytes(size))
    return (client or cluster.client).submit(["true"], file=path, no_env=True, **options)


def produce(cluster, size=SIZE, **options):
    script = f"echo ran >> {cluster.folder}/runs; head -c {size} /dev/zero > result"
    return cluster.submit(["sh", "-c", script], cwd=None, collect="result", **options)


def waits_for_room(job):
    return eventually(lambda: any(task.reason == "storage" for task in job.tasks()))


def assert_delivered_by_one_run(cluster, job, size=SIZE):
    assert (finished(job).state, task_of(job).attempts) == ("succeeded", 1)
    assert (cluster.folder / "runs").read_text() == "ran\n"
    job.download(cluster.folder / "back")
    assert (cluster.folder / "back/result").read_bytes() == bytes(size)


def test_a_user_who_sends_files_until_refused_harms_nobody_and_can_free_the_room(cluster):
    cluster.start(QUOTA, n1=1)
    with cluster.login("ana") as ana, cluster.login("bo") as bo:
        first = send(cluster, ana, require="absent=label")
        with pytest.raises(Refused, match=r"ana keeps .* quota of 1 MiB.*slacktide delete"):
            send(cluster, ana, seed=1)
        assert_delivered_by_one_run(cluster, produce(cluster))

        [held] = ana.storage()
        assert (held.user, held.quota_bytes) == ("ana", 2**20)
        assert [(job.id, job.bytes) for job in held.largest_jobs] == [(first.id, held.bytes)]
        assert SIZE < held.bytes < SIZE + 12_000
        assert held in cluster.client.storage()

        home = cluster.folder / "ana"
        assert "cancel it first" in cluster.cli("delete", first.id, home=home, status=1).stderr
        first.cancel()
        with pytest.raises(AccessDenied):
            bo.job(first.id).delete()
        cluster.cli("delete", first.id, home=home)

        assert "ana keeps 0 B of a quota of 1 MiB" in cluster.cli("storage", home=home).stderr
        chunks = "SELECT sum(length(data)) FROM bundle_chunks"
        eventually(lambda: cluster.journal_says(chunks) == SIZE)
        with pytest.raises(NotFound):
            first.retry()
        send(cluster, ana, seed=1)


def test_files_that_two_jobs_were_sent_go_with_the_last_of_them(cluster):
    cluster.start(QUOTA)
    first, second = send(cluster), send(cluster)
    second.cancel()
    second.delete()
    cluster.start_agent("n1", 1)
    assert finished(first).state == "succeeded"
    first.delete()
    assert [held.bytes for held in cluster.client.storage()] == [0]


def test_a_result_with_no_room_waits_without_its_cores_through_restarts(cluster):
    cluster.start(QUOTA, n1=1)
    (old := send(cluster)).wait()
    waits_for_room(job := produce(cluster))
    assert "wait on n1 for room on the server" in cluster.cli("status", job.id).stdout
    [why] = job.why().explanations
    assert (why.reason, "slacktide delete" in why.remedy) == ("storage", True)

    gate = f"until [ -e {cluster.folder}/go ]; do sleep .02; done"
    other = cluster.submit(["sh", "-c", gate])
    eventually(lambda: task_of(other).state == "running")
    for process in (cluster.server, cluster.agents["n1"]):
        process.kill()
        process.wait()
    cluster.start_server()
    cluster.start_agent("n1", 1)
    (cluster.folder / "go").touch()
    assert (other.wait().state, other.status().suspensions) == ("succeeded", 0)
    assert task_of(job).reason == "storage"

    old.delete()
    assert_delivered_by_one_run(cluster, job)


def test_while_a_result_waits_no_more_pile_up_and_a_cancel_ends_it(cluster):
    cluster.start(QUOTA, n1=1)
    waits_for_room(job := produce(cluster, size=2**21, array="1-5"))
    assert finished(cluster.submit(["true"])).state == "succeeded"
    assert job.status().counts == {"running": 1, "pending": 4}
    assert {why.reason for why in job.why().explanations} == {"storage"}

    job.cancel()
    assert job.wait().state == "cancelled"
    eventually(lambda: not os.listdir(cluster.folder / "n1/task-scratch"))
    assert finished(produce(cluster)).state == "succeeded"


def test_a_drains_deadline_does_not_wait_for_room(cluster):
    cluster.start(QUOTA, n1=1)
    waits_for_room(job := produce(cluster, size=2**21))
    cluster.client.drain("n1", deadline="0")
    cluster.wait_for_node("n1", "drained")
    assert task_of(job).state == "pending"


def test_records_and_output_count_too_and_a_larger_quota_lets_the_job_go_on(cluster):
    cluster.start('user_storage = "100K"', n1=1)
    chatty = "sleep .06; head -c 5000 /dev/zero | tee /dev/stderr"
    job = cluster.submit(["sh", "-c", chatty], array="1-20", no_env=True)
    eventually(lambda: {why.reason for why in job.why().explanations} >= {"storage"})
    with pytest.raises(Refused, match="quota"):
        cluster.submit(["true"], no_env=True)
    assert job.status().counts["pending"] >= 5

    cluster.config.write_text(QUOTA)
    cluster.client.reload()
    assert job.wait().state == "succeeded"
    [before] = cluster.client.storage()
    stored = cluster.journal_says("SELECT sum(length(record)) FROM tasks")
    assert stored < before.bytes < 1.1 * stored
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    eventually(lambda: cluster.client.storage() == [before])


def test_a_result_waits_while_the_servers_disk_is_full(cluster):
    if os.geteuid():
        pytest.skip("needs root, to mount a small disk")
    state = cluster.home / "state"
    state.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=270m", "tmpfs", state], check=True)
    try:
        cluster.start(n1=1)
        (state / "filler").write_bytes(bytes(shutil.disk_usage(state).free - 250 * 2**20))
        job = produce(cluster)
        eventually(lambda: task_of(job).reason)
        assert (task_of(job).state, task_of(job).reason) == ("running", "storage")
        (state / "filler").unlink()
        assert_delivered_by_one_run(cluster, job)
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


def test_sent_and_downloaded_files_follow_the_umask(cluster):
    cluster.start(n1=1)
    (cluster.folder / "data").mkdir()
    (cluster.folder / "data/sent").write_text("private")
    script = "stat -c %a data data/sent; mkdir out; echo private > out/result"
    before = os.umask(0o077)
    try:
        job = cluster.client.submit(shell=script, file=cluster.folder / "data", collect="out")
        job.wait()
        job.download(cluster.folder / "back")
    finally:
        os.umask(before)
    assert output(job).split() == ["700", "600"]
    paths = ("back", "back/out", "back/out/result")
    modes = [stat.S_IMODE((cluster.folder / path).stat().st_mode) for path in paths]
    assert modes == [0o700, 0o700, 0o600]


def test_a_download_is_no_more_readable_than_the_original_or_the_file_it_replaces(cluster):
    cluster.start(n1=1)
    (back := cluster.folder / "back").mkdir()
    (back / "old").touch(0o600)
    script = "umask 022; mkdir -m 700 keys; echo x | tee key team old open keys/one; "
    job = cluster.client.submit(shell=script + "chmod 600 key; chmod 640 team", collect="*")
    job.wait()
    before = os.umask(0o022)
    try:
        collected = job.download(back, overwrite=True)
    finally:
        os.umask(before)
    modes = {f.path: stat.S_IMODE((back / f.path).stat().st_mode) for f in collected.files}
    assert modes == {"key": 0o600, "keys/one": 0o600, "old": 0o600, "team": 0o640, "open": 0o644}
