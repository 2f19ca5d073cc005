"""A real node on which a file system or the keeper itself hangs."""

import signal

from tests.harness import eventually
from tests.hung_mount import hung_mount
from tests.nodeagent.probes import GATE, alive, finished, keeper_of, recorded, task_of


def test_a_task_whose_output_file_hangs_waits_alone_and_says_for_what(cluster):
    with hung_mount(cluster.folder / "hung") as hung:
        cluster.launchers["n1"] = hung.launcher
        cluster.start(n1=2)
        stuck = cluster.submit(["true"], stdout=(path := f"{hung.folder}/out"))
        assert cluster.submit(["true"]).wait(20).state == "succeeded"
        eventually(lambda: path in cluster.cli("why", stuck.id).stdout)
        assert path in task_of(stuck).detail
        stuck.cancel()
        assert cluster.submit(["true"], cores=2).wait(20).state == "succeeded"


def test_a_node_whose_keeper_hangs_is_not_ready_and_loses_nothing_if_that_passes(cluster):
    job = cluster.start(n1=1).submit(None, shell=f"echo $$ > pids; {GATE}")
    recorded(cluster.folder, 1)
    keeper = keeper_of(cluster, "n1")
    keeper.send_signal(signal.SIGSTOP)
    eventually(lambda: cluster.client.nodes()[0].state == "silent", 20)
    keeper.send_signal(signal.SIGCONT)
    cluster.wait_for_node("n1")
    (cluster.folder / "go").touch()
    task = finished(job)
    assert (task.state, task.attempts) == ("succeeded", 1)


def test_a_keeper_that_hangs_for_good_is_replaced_and_its_task_runs_again_alone(cluster):
    cluster.start('node_lease = "3s"', n1=1)
    # The second attempt fails if a process of the first still holds the lock.
    script = "[ -e pids ] && exit; echo $$ > pids; exec sleep 600"
    job = cluster.submit(["flock", "--nonblock", "lock", "sh", "-c", script])
    [first] = recorded(cluster.folder, 1)
    cluster.start_agent("n2", 1)
    keeper = keeper_of(cluster, "n1")
    keeper.send_signal(signal.SIGSTOP)
    assert job.wait(30).state == "succeeded"
    assert not any(map(alive, (first, keeper)))
    cluster.wait_for_node("n1")
