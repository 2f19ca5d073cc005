import subprocess

import pytest

from slacktide._client import logs as _logs
from slacktide.api.v1 import jobs_pb2
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from tests.harness import SLACKTIDE

NOWHERE = {"require": {"planet": "mars"}}


def test_following_an_array_shows_whole_lines_of_each_task_while_others_run(
    shared_cluster, tmp_path
):
    script = """
    case $SLACKTIDE_TASK in
    10) printf 'ten\\nhalf'; until [ -e go ]; do sleep 0.05; done; echo ' done';;
    20) until [ -e seen ]; do sleep 0.05; done; echo twenty;;
    30) printf thirty;;
    esac
    """
    job = shared_cluster.submit(["sh", "-c", script], array="10-30:10%2", cwd=tmp_path)
    command = [*SLACKTIDE, "logs", str(job.id), "-f", "--task", "1-25"]
    with subprocess.Popen(command, env=shared_cluster.env, stdout=subprocess.PIPE) as logs:
        try:
            assert logs.stdout.readline() == b"ten\n"
            (tmp_path / "seen").touch()
            assert logs.stdout.readline() == b"twenty\n"
        finally:
            (tmp_path / "seen").touch()
            (tmp_path / "go").touch()
        assert logs.stdout.read() == b"half done\n"
    assert logs.returncode == 0
    job.wait()
    assert shared_cluster.cli("logs", job.id, "-f").stdout == "ten\nhalf done\ntwenty\nthirty"


def test_following_reaches_later_stages_and_more_tasks_than_it_follows_at_once(
    shared_cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(_logs, "_MAX_FOLLOWED", 2)
    (tmp_path / "job.toml").write_text(
        "[stage.map]\narray = '1-12'\ncommand = 'echo $SLACKTIDE_TASK; sleep 0.1'\n"
        "[stage.reduce]\nafter = ['map']\ncommand = 'echo 13'\n"
    )
    job = shared_cluster.submit(tmp_path / "job.toml")
    output = b"".join(chunk.stdout for chunk in job._logs_as_written(None, None))
    assert sorted(map(int, output.split())) == list(range(1, 14))


def test_the_logs_of_a_huge_job_do_not_list_the_tasks_that_never_ran(shared_cluster, monkeypatch):
    job = shared_cluster.submit(["true"], array="1-1000000", **NOWHERE)
    monkeypatch.setattr(_logs, "_has_nothing", lambda task: pytest.fail("a task was listed"))
    assert list(job.logs()) == []
    job.cancel()
    assert list(job._logs_as_written(None, None)) == []


def test_a_reader_hears_at_once_that_a_task_was_cancelled_before_it_ran(shared_cluster):
    job = shared_cluster.submit(["true"], **NOWHERE)
    with shared_cluster.channel() as channel:
        stub = JobsStub(channel)
        request = jobs_pb2.ReadLogRequest(job=job.id, index=1, wait_seconds=30)
        # The deadline is shorter than the wait, so only news of the cancel can answer in time.
        reading = stub.ReadLog.future(request, timeout=25)
        stub.GetJob(jobs_pb2.GetJobRequest(job=job.id))
        job.cancel()
        assert reading.result().complete


@pytest.mark.parametrize("command", [["why"], ["logs", "-f"]])
def test_a_task_that_does_not_exist_is_named(shared_cluster, command):
    job = shared_cluster.submit(["true"], array="1-2", **NOWHERE)
    assert "has no task 9" in shared_cluster.cli(*command, job.id, "--task", 9, status=2).stderr
    job.cancel()


def test_a_directory_that_no_node_has_fails_the_task_and_suggests_scratch(shared_cluster):
    assert "--scratch" in shared_cluster.cli("run", "--cwd", "/gone", "--", "true", status=1).stderr
