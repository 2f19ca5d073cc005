"""Jobs are found and cancelled by name, user, queue and node, held at once, or only tried."""

import subprocess
from collections import Counter

import pytest

from slacktide._cli import storage
from slacktide._rpc.connection import Connection
from slacktide._slurm import scancel, scontrol
from slacktide.errors import AccessDenied, InvalidInput, NotFound, Refused
from tests.harness import LiveCluster, eventually

CONFIG = """
[scheduling]
default_queue = "lab.day"
[queue.lab.day]
[queue.lab.night]
max_task_cores = 2
[queue.guests]
"""
SLEEP = ["sleep", "600"]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    live = LiveCluster(tmp_path_factory.mktemp("finding"))
    try:
        live.start(CONFIG, n1=1, n2=1)
        with live.login("ana") as live.ana:
            live.slurm = live.cli("slurm-path").stdout.strip()
            yield live
    finally:
        live.close()


@pytest.fixture
def lab(started):
    yield started
    started.client.cancel(state=["pending", "running"], all_users=True)
    eventually(lambda: not unended(started))


def unended(cluster):
    return {job.id for job in cluster.client.jobs(state=["pending", "running"])}


def slurm(cluster, command, *arguments, status=0):
    done = subprocess.run(
        [f"{cluster.slurm}/{command}", *map(str, arguments)],
        env=cluster.env,
        cwd=cluster.folder,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    return done


def test_jobs_are_listed_by_their_whole_name_and_their_queue(lab):
    day = lab.submit(SLEEP, name="fold", hold=True)
    night = lab.submit(SLEEP, name="fold", queue="night", hold=True)
    guest = lab.submit(SLEEP, name="folding", queue="guests", hold=True)

    def listed(**filters):
        return [job.id for job in lab.client.jobs(state="pending", **filters)]

    assert listed(name="fold") == listed(queue="lab") == [night.id, day.id]
    assert listed(name="fold", queue="night") == [night.id]
    assert [job["id"] for job in lab.json("jobs", "--name", "folding")] == [guest.id]
    assert slurm(lab, "squeue", "-h", "-o", "%i", "-n", "folding").stdout.split() == [str(guest.id)]
    with pytest.raises(NotFound, match="no queue 'nigth'"):
        listed(queue="nigth")


def test_a_selection_cancels_only_ones_own_jobs_unless_it_says_whose(lab):
    mine = lab.submit(SLEEP, name="sweep", hold=True)
    alike = lab.submit(SLEEP, name="sweep2", hold=True)
    hers = lab.ana.submit(SLEEP, name="sweep", hold=True)
    assert f"job {mine.id}: cancelled 1 task" in lab.cli("cancel", "--name", "sweep").stderr
    assert unended(lab) == {alike.id, hers.id}
    with pytest.raises(AccessDenied, match="1 of the 2 jobs were left"):
        lab.ana.cancel(state="pending", all_users=True)
    assert unended(lab) == {alike.id}
    again = lab.ana.submit(SLEEP, hold=True)
    assert lab.client.cancel(user="ana") == {again.id: 1}


def test_an_empty_or_doubtful_selection_cancels_nothing(lab):
    job = lab.submit(SLEEP, name="kept", hold=True)
    for filters in ({}, {"all_users": True}, {"name": "", "state": "pending"}, {"state": "failed"}):
        with pytest.raises(InvalidInput):
            lab.client.cancel(**filters)
    with pytest.raises(NotFound):
        lab.client.cancel(name="kept", node="n3")
    with pytest.raises(NotFound):
        lab.client.cancel([job, lab.client.job(10**9)])
    assert lab.client.cancel([]) == lab.client.cancel(name="k*") == {}
    lab.cli("cancel", job.id, "--name", "other", status=2)
    lab.cli("cancel", "--name", "other", "--name", "kept", status=2)
    slurm(lab, "scancel", "--me", "-w", "", status=1)
    assert unended(lab) == {job.id}


def test_a_cancel_by_node_spares_the_tasks_that_are_elsewhere(lab):
    job = lab.submit(SLEEP, array="1-2")
    eventually(lambda: job.status().counts == {"running": 2})
    assert [found.id for found in lab.client.jobs(node="n1")] == [job.id]
    assert lab.client.cancel(state="pending") == {}
    assert lab.client.cancel(node="n1") == {job.id: 1}
    eventually(lambda: job.status().counts == {"running": 1, "cancelled": 1})
    assert [task.node for task in job.tasks(state="running")] == ["n2"]
    slurm(lab, "scancel", "-w", "n1")
    assert job.status().counts == {"running": 1, "cancelled": 1}
    slurm(lab, "scancel", "-w", "n[1-2]")
    assert job.wait().state == "cancelled"


def test_many_jobs_are_cancelled_in_few_calls(lab, monkeypatch):
    jobs = lab.client.submit_many([SLEEP] * 300, hold=True, no_env=True)
    connection, calls = lab.client._connection, []
    call = connection.call
    monkeypatch.setattr(connection, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
    assert lab.client.cancel(state="pending") == {job.id: 1 for job in jobs}
    # Each call is a commit. A starved server takes fewer jobs in each.
    assert len(calls) < 100


@pytest.fixture
def requests(lab, monkeypatch):
    """The names of the requests that commands in this process send."""
    sent, call = Counter(), Connection.call

    def counted(connection, stub, method, request, **options):
        sent[type(request).__name__] += 1
        return call(connection, stub, method, request, **options)

    monkeypatch.setenv("SLACKTIDE_HOME", str(lab.home))
    monkeypatch.setattr(Connection, "call", counted)
    return sent


def test_a_signal_to_many_jobs_takes_a_call_only_for_each_that_runs(lab, requests):
    waiting = lab.client.submit_many([SLEEP] * 30, hold=True, no_env=True)
    job = lab.submit(SLEEP)
    eventually(lambda: job.status().counts == {"running": 1})
    requests.clear()
    scancel.main(["-s", "USR1", "-n", "no such name"])
    assert "SignalRequest" not in requests
    requests.clear()
    scancel.main(["-s", "USR1", *(str(each.id) for each in (*waiting, job))])
    assert requests == {"ListJobsRequest": 1, "SignalRequest": 1}
    assert job.wait().state == "failed"


def test_many_jobs_are_looked_up_together_before_they_are_updated_or_deleted(lab, requests):
    jobs = lab.client.submit_many([SLEEP] * 30, hold=True, no_env=True, time_limit="1m")
    ids = [str(job.id) for job in jobs]
    scontrol.main(["update", f"JobId={','.join(ids)}", "TimeLimit+=1"])
    ends = lab.client.wait_all(map(lab.client.job, lab.client.cancel(jobs)))
    assert {end.stages[0].time_limit_seconds for end in ends} == {120}
    storage.delete.main(ids, standalone_mode=False)
    assert (requests["UpdateRequest"], requests["DeleteJobRequest"]) == (30, 30)
    assert "GetJobRequest" not in requests


def test_a_job_file_can_hold_its_job_until_it_is_released(lab):
    (file := lab.folder / "held.toml").write_text('command = "true"\nhold = true\n')
    job = lab.submit(file)
    assert lab.submit(["true"]).wait().state == "succeeded"
    assert job.status().held
    assert job.status().started_at is None
    job.release()
    assert job.wait().state == "succeeded"


def test_a_dry_run_makes_the_servers_checks_and_leaves_nothing(lab):
    (lab.folder / "data").write_text("x")
    before = lab.submit(SLEEP, hold=True)
    done = lab.cli("submit", "--dry-run", "--file", "data", "--array", "1-3", "--", "true")
    assert (done.stdout, done.stderr) == ("", "dry run: queue lab.day would take 3 tasks\n")
    [warning] = lab.client.dry_run(SLEEP, cores=64).warnings
    assert "cannot start yet" in warning
    assert "cancel" not in warning
    with pytest.raises((Refused, InvalidInput), match="at most 2 cores"):
        lab.client.dry_run(SLEEP, cores=3, queue="night")
    with pytest.raises(NotFound):
        lab.client.dry_run(SLEEP, after=10**9)
    with pytest.raises(InvalidInput, match="file"):
        lab.client.dry_run(SLEEP, file=lab.folder / "absent")
    tried = slurm(lab, "sbatch", "--test-only", "-p", "night", "-c3", "--wrap", "true", status=1)
    assert "at most 2 cores" in tried.stderr
    tried = slurm(lab, "sbatch", "--test-only", "--wrap", "true")
    assert tried.stderr.startswith("sbatch: test only: queue lab.day would take the job")
    assert lab.journal_says("SELECT count(*) FROM bundles") == 0
    assert lab.submit(["true"]).id == before.id + 1


def test_a_script_that_asks_for_mail_runs_where_there_is_no_notifier(lab):
    done = slurm(lab, "sbatch", "-W", "--mail-type=ALL", "--mail-user=<you>", "--wrap", "true")
    assert "no message will be sent: this cluster has no notifier" in done.stderr
    assert lab.journal_says("SELECT count(*) FROM outbox") == 0
