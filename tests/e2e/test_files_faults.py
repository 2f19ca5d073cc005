"""Transfers that are cut in the middle."""

import contextlib
import hashlib
import os
import random
import signal
import time

import psutil
import pytest

from slacktide._formats.bundles import CHUNK_BYTES, MAX_BUNDLE_BYTES, PART_BYTES
from tests.harness import eventually, words_of
from tests.nodeagent.probes import alive, finished, keeper_of, output, recorded, task_of

# A sender reads one part ahead. The third is more than a socket holds.
SIZE = 2 * PART_BYTES + 4 * CHUNK_BYTES


@pytest.fixture
def source(cluster):
    path = cluster.folder / "source"
    path.write_bytes(random.Random(1).randbytes(SIZE))
    cluster.start('[agent]\nkill_grace = "1s"', n1=1)
    return path


def submit(cluster, script, **options):
    """Each run adds a line to `pids`, and then waits for the test to make the file `go`."""
    gate = f"echo $$ >> {cluster.folder}/pids; until [ -e {cluster.folder}/go ]; do sleep .02; done"
    return cluster.submit(["sh", "-ec", f"{gate}; {script}"], cwd=None, **options)


def porter_of(agent):
    module = "slacktide_nodeagent.files.pack_process"
    return next((child for child in agent.children() if module in words_of(child)), None)


def halt(process):
    """Its other threads go on until the one that takes the signal gets to run."""
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def freeze_transfer(cluster, begin, under_way):
    """Hold a transfer still in its middle, and return what `begin` did and the frozen packer.

    The agent and the server run in turns, so a round moves a part at most however slow it is.
    """
    agent, server = psutil.Process(cluster.agents["n1"].pid), psutil.Process(cluster.server.pid)
    halt(agent)
    begun = begin()

    def one_round():
        for resting, running in ((server, agent), (agent, server)):
            halt(resting)
            running.resume()
            time.sleep(0.02)
        return under_way() and porter_of(agent)

    packer = eventually(one_round)
    packer.suspend()
    agent.resume()
    return begun, packer


def upload_half(cluster):
    job = submit(cluster, f"cp {cluster.folder}/source result", collect="result")
    eventually(lambda: task_of(job).state == "running")
    _, packer = freeze_transfer(
        cluster,
        (cluster.folder / "go").touch,
        lambda: cluster.journal_says("SELECT total(received) FROM bundles"),
    )
    assert task_of(job).state == "running"
    assert job.collected().files == ()
    return job, packer


def restart_server(cluster):
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()


def restart_agent(cluster):
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    cluster.start_agent("n1", 1, wait=False)


def assert_ran_once_and_delivered(cluster, job, source):
    assert (finished(job).state, task_of(job).attempts) == ("succeeded", 1)
    assert (cluster.folder / "pids").read_text().count("\n") == 1
    job.download(cluster.folder / "back")
    assert (cluster.folder / "back/result").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("restart", [restart_server, restart_agent])
def test_a_restart_during_an_upload_loses_nothing_and_reruns_nothing(cluster, source, restart):
    job, packer = upload_half(cluster)
    restart(cluster)
    with contextlib.suppress(psutil.NoSuchProcess):
        packer.resume()
    assert_ran_once_and_delivered(cluster, job, source)
    assert cluster.journal_says("SELECT count(*) FROM bundles") == 1


def test_an_upload_starts_over_if_its_process_is_killed(cluster, source):
    job, packer = upload_half(cluster)
    packer.kill()
    assert_ran_once_and_delivered(cluster, job, source)


@pytest.mark.parametrize("restart", [restart_server, restart_agent])
def test_a_restart_during_a_download_starts_the_task_once_with_whole_files(
    cluster, source, restart
):
    (cluster.folder / "go").touch()
    cluster.client.drain("n1")
    job = submit(cluster, "sha256sum source", file=source)
    _, packer = freeze_transfer(
        cluster,
        lambda: cluster.client.undrain("n1"),
        lambda: any(p.stat().st_size for p in cluster.folder.glob("n1/agent-state/job-files/*")),
    )
    assert task_of(job).state == "assigned"
    restart(cluster)
    with contextlib.suppress(psutil.NoSuchProcess):
        packer.resume()
    assert finished(job).state == "succeeded"
    assert (cluster.folder / "pids").read_text().count("\n") == 1
    assert output(job).split()[0] == hashlib.sha256(source.read_bytes()).hexdigest()


def test_a_task_that_ends_while_its_agent_and_server_are_down_is_collected(cluster, source):
    job = submit(cluster, f"cp {source} result", collect="result")
    [task] = recorded(cluster.folder, 1)
    for process in (cluster.agents["n1"], cluster.server):
        process.kill()
        process.wait()
    (cluster.folder / "go").touch()
    eventually(lambda: not alive(task))

    cluster.start_agent("n1", 1, wait=False)
    eventually(lambda: "adopted" in cluster.log("n1"))
    cluster.start_server()

    assert_ran_once_and_delivered(cluster, job, source)


def test_a_refusal_outlasts_the_agent_that_made_it(cluster, source):
    job = submit(cluster, f"truncate -s {MAX_BUNDLE_BYTES + 1} big", collect="big")
    recorded(cluster.folder, 1)
    cluster.server.kill()
    cluster.server.wait()
    (cluster.folder / "go").touch()
    kept = eventually(lambda: list(cluster.folder.glob("n1/uncollected-files/*/big")))
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()

    cluster.start_server()
    cluster.start_agent("n1", 1)

    assert finished(job).reason == "collect_failed"
    assert kept[0].exists()


def test_a_task_that_is_cancelled_during_its_upload_leaves_no_files(cluster, source):
    job, packer = upload_half(cluster)
    job.cancel()
    with contextlib.suppress(psutil.NoSuchProcess):
        packer.resume()
    assert finished(job).state == "cancelled"
    assert job.collected().files == ()
    eventually(lambda: not os.listdir(cluster.folder / "n1/task-scratch"))
    assert not os.listdir(cluster.folder / "n1/uncollected-files")


def test_a_shrink_during_an_upload_does_not_throw_the_work_away(cluster, source):
    cluster.config.write_text('[scheduling]\non_shrink = "restart"')
    cluster.client.reload()
    job, packer = upload_half(cluster)
    cluster.set_cores("n1", 0)
    eventually(lambda: task_of(job).state == "suspended")
    packer.resume()
    assert_ran_once_and_delivered(cluster, job, source)


@pytest.mark.parametrize("stopped_before", [False, True])
def test_a_node_that_leaves_during_an_upload_hands_its_task_back(cluster, source, stopped_before):
    job, _ = upload_half(cluster)
    if stopped_before:
        cluster.client.drain("n1", deadline="0")
        # The agent answers this behind the order to stop.
        output(job)
    cluster.agents["n1"].send_signal(signal.SIGQUIT)
    assert cluster.agents["n1"].wait() == 0
    assert keeper_of(cluster, "n1") is None

    cluster.start_agent("n2", 1)

    assert (finished(job).node, task_of(job).attempts) == ("n2", 2)
    job.download(cluster.folder / "back")
    assert (cluster.folder / "back/result").read_bytes() == source.read_bytes()


def test_collected_files_are_pruned_with_their_job(cluster):
    cluster.start('keep_jobs = "1s"', n1=1)
    cluster.submit(["sh", "-c", "echo 1 > result"], cwd=None, collect="result")
    eventually(lambda: cluster.journal_says("SELECT next_bundle > 1 FROM cluster"))
    for table in ("jobs", "bundles", "bundle_chunks", "bundle_lists", "collected_totals"):
        eventually(lambda table=table: not cluster.journal_says(f"SELECT count(*) FROM {table}"))
