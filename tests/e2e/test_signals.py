"""`slacktide signal`, and who may signal and requeue a job."""

import signal

import pytest

from slacktide.errors import AccessDenied, InvalidInput, NotFound
from tests.harness import LiveCluster, eventually

LISTENS = """
listen() {
    trap ": >heard-$SLACKTIDE_TASK-$1" USR1
    : >listens-$SLACKTIDE_TASK-$1
    until [ -e gate ]; do sleep 0.05 & wait $!; done
}
listen child & listen parent; wait
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("signals"))
    try:
        yield cluster.start('[queue.lab]\nadmins = ["quinn"]', n1=2)
    finally:
        cluster.close()


def names(folder, kind):
    return sorted(path.name.partition("-")[2] for path in folder.glob(f"{kind}-*"))


def test_a_signal_reaches_every_process_of_the_picked_tasks_and_no_other(lab, tmp_path):
    job = lab.submit(["bash", "-c", LISTENS], array="1-3", cwd=tmp_path)
    eventually(lambda: len(names(tmp_path, "listens")) == 4)
    eventually(lambda: job.status().counts.get("running") == 2)
    assert "sent USR1 to 1 task" in lab.cli("signal", job.id, "sigusr1", "--task", 2).stderr
    eventually(lambda: names(tmp_path, "heard") == ["2-child", "2-parent"])
    assert "no such task running" in lab.cli("signal", job.id, 10, "--task", 3, status=1).stderr
    assert "is not a signal" in lab.cli("signal", job.id, "USR9", status=2).stderr
    with pytest.raises((InvalidInput, NotFound), match="stage"):
        job.signal("USR1", stage="other")
    assert job.signal(signal.SIGUSR1) == 2
    eventually(lambda: len(names(tmp_path, "heard")) == 4)
    (tmp_path / "gate").touch()
    assert job.wait().state == "succeeded"
    assert (job.signal("USR1"), len(names(tmp_path, "heard"))) == (0, 4)
    assert "has no task running" in lab.cli("signal", job.id, "USR1", status=1).stderr


def test_only_the_owner_and_admins_may_signal_or_requeue_and_that_is_logged(lab):
    job = lab.submit(["sleep", "600"])
    eventually(lambda: "running" in job.status().counts)
    with lab.login("bo") as bo, lab.login("quinn") as quinn:
        with pytest.raises(AccessDenied):
            bo.job(job.id).signal("CONT")
        with pytest.raises(AccessDenied):
            bo.job(job.id)._requeue(None, by_itself=True)
        assert quinn.job(job.id).signal("CONT") == 1
        assert quinn.job(job.id)._requeue(None, by_itself=False) == 1
    eventually(lambda: [(task.state, task.attempts) for task in job.tasks()] == [("running", 2)])
    job.cancel()
    assert f'by=quinn action="signal CONT" job={job.id}' in lab.log("server")
    assert f"by=quinn action=requeue job={job.id}" in lab.log("server")


def test_restored_processes_keep_the_output_file_that_they_began_with(lab, tmp_path):
    if obstacle := lab.client.nodes()[0].checkpoint_obstacle:
        pytest.skip(obstacle)
    script = "echo before; touch runs; until [ -e gate ]; do sleep 0.05; done; echo after"
    pattern = f"{tmp_path}/o-{{attempt}}"
    job = lab.submit(["sh", "-c", script], checkpoint="process", stdout=pattern, cwd=tmp_path)
    eventually((tmp_path / "runs").exists)
    for moves in (1, 2):
        job._requeue(None, by_itself=False)
        eventually(lambda moves=moves: job.status().moves == moves)
    (tmp_path / "gate").touch()
    assert job.wait().state == "succeeded"
    assert next(job.tasks()).stdout_file == str(tmp_path / "o-1")
    assert (tmp_path / "o-1").read_text() == "before\nafter\n"
    assert "after" in lab.cli("logs", job.id).stderr


def test_a_leaving_node_is_given_nothing_while_its_task_saves_itself(cluster):
    cluster.start(n1=2)
    script = "trap : TERM; touch runs; until [ -e gate ]; do sleep 0.05; done"
    cluster.submit(["sh", "-c", script], checkpoint="self", grace="5m")
    eventually((cluster.folder / "runs").exists)
    cluster.agents["n1"].send_signal(signal.SIGQUIT)
    cluster.wait_for_node("n1", "draining")
    later = cluster.submit(["true"])
    (cluster.folder / "gate").touch()
    cluster.wait_for_node("n1", "lost")
    assert next(later.tasks()).attempts == 0
