"""Tasks that span nodes, on a real server and real agents."""

import ipaddress
import signal
from pathlib import Path

import pytest

from tests.harness import LiveCluster, eventually

UNTIL_TOLD = "until [ -e {0} ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    live = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        live.start(n1=2)
        live.start_agent("n2", 2, "--address", "two.example")
        yield live
    finally:
        live.close()


def holder(cluster, job):
    """The process that holds the node of the job's second member, once the command runs."""

    def find():
        for process in cluster.processes():
            env = process.info["environ"]
            if (env.get("SLACKTIDE_JOB"), env.get("SLACKTIDE_NODE_RANK")) == (str(job.id), "1"):
                return process
        return None

    eventually(lambda: task_of(job).state == "running")
    return eventually(find)


def task_of(job):
    return next(iter(job.tasks()))


def test_each_member_has_its_files_and_knows_the_others_and_only_the_first_runs(pair):
    (pair.folder / "sent.txt").write_text("hello")
    go, out = pair.folder / "go", pair.folder / "out.txt"
    script = f'echo $SLACKTIDE_NODES; cat "$SLACKTIDE_HOSTFILE"; {UNTIL_TOLD.format(go)}'
    flags = "--nodes", 2, "--cores", 2, "--file", "sent.txt", "--stdout", out, "--shell", script
    job = pair.client.job(int(pair.cli("submit", *flags).stdout))
    peer, (first, second) = holder(pair, job), task_of(job).nodes
    env = peer.environ()
    assert (env["SLACKTIDE_NODE"], env["SLACKTIDE_NODES"]) == (second, f"{first},{second}")
    addresses = dict(zip((first, second), env["SLACKTIDE_ADDRESSES"].split(","), strict=True))
    assert addresses["n2"] == "two.example"
    assert ipaddress.ip_address(addresses["n1"])
    assert Path(peer.cwd(), "sent.txt").read_text() == "hello"
    assert f"{first},{second}" in pair.cli("status", job.id).stdout

    pair.agents[second].terminate()
    pair.agents[second].wait()
    pair.wait_for_node(second, "silent")
    pair.start_agent(second, 2)
    assert Path(env["SLACKTIDE_HOSTFILE"]).read_text().split() == [first, first, second, second]

    go.touch()
    assert job.wait().state == "succeeded"
    assert out.read_text().split() == [f"{first},{second}", first, first, second, second]
    assert not peer.is_running()
    assert task_of(job).attempts == 1


def test_a_gang_is_frozen_by_one_shrink_and_starts_again_from_its_checkpoint(pair):
    go = pair.folder / "go-on"
    script = f"""
        cd "$SLACKTIDE_CHECKPOINT"
        trap 'echo saved > state; exit' USR1
        trap 'touch {go}.signalled' USR2
        cat state || touch {go}.ready
        {UNTIL_TOLD.format(go)}
    """
    saving = {"checkpoint": "self", "signal": "USR1", "grace": 60}
    job = pair.submit(["sh", "-c", script], nodes=2, cores=2, **saving)
    peer, second = holder(pair, job), task_of(job).nodes[1]
    eventually(Path(f"{go}.ready").exists)
    pair.set_cores(second, 1)
    eventually(lambda: all(node.suspended_tasks == 1 for node in pair.client.nodes()))
    pair.set_cores(second, 2)
    eventually(lambda: task_of(job).state == "running")

    job.signal("USR2")
    eventually(Path(f"{go}.signalled").exists)
    assert peer.is_running()
    job._requeue(None, by_itself=False)
    eventually(lambda: task_of(job).moves == 1)
    copy = Path(holder(pair, job).environ()["SLACKTIDE_CHECKPOINT"])
    assert (copy / "state").read_text() == "saved\n"
    assert not (copy.stat().st_mode | (copy / "state").stat().st_mode) & 0o222
    go.touch()
    assert job.wait().state == "succeeded"


def test_a_command_that_dies_with_a_peer_that_leaves_is_requeued_once(pair):
    pid = pair.folder / "peer.pid"
    script = f"""
        [ $SLACKTIDE_ATTEMPT = 2 ] && exit
        {UNTIL_TOLD.format(pid)}
        while kill -0 $(cat {pid}); do sleep 0.01; done
        exit 1
    """
    job = pair.submit(["sh", "-c", script], nodes=2)
    peer, second = holder(pair, job), task_of(job).nodes[1]
    pid.with_suffix(".draft").write_text(str(peer.pid))
    pid.with_suffix(".draft").rename(pid)
    pair.agents[second].send_signal(signal.SIGQUIT)
    pair.agents[second].wait()
    eventually(lambda: task_of(job).state == "pending")
    pair.start_agent(second, 2)
    status = job.wait()
    assert (status.state, status.requeues, task_of(job).attempts) == ("succeeded", 1, 2)
