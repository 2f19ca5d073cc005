"""Short logs come with the listing of their tasks, and read just as the others do."""

import subprocess

import grpc
import pytest

from slacktide._client.log_reader import LogReader
from slacktide._host.home import load_credentials
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import IncompleteOutput
from tests.harness import SLACKTIDE

# None, a line, the whole of a tail and a byte more, several to a page, and too much for a page.
SIZES = [0, 2, 4096, 4097, 200_000, 200_000, 200_000, 200_000, 300_000, 2, 1_000_000, 7]
SIZED = f"""
set -- {" ".join(map(str, SIZES))}; shift $((SLACKTIDE_TASK - 1))
yes $SLACKTIDE_TASK | head -c $1; echo e$SLACKTIDE_TASK >&2
"""


def output(index, size):
    return (b"%d\n" % index * size)[:size]


def joined(chunks):
    return b"".join(chunk.stdout for chunk in chunks)


@pytest.fixture
def read_singly(monkeypatch):
    """The tasks for which ReadLog is called."""
    indices, fetch = set(), LogReader.fetch

    def noting(reader, *arguments, **options):
        indices.add(reader.request.index)
        return fetch(reader, *arguments, **options)

    monkeypatch.setattr(LogReader, "fetch", noting)
    return indices


def test_logs_of_every_size_come_whole_and_in_order(shared_cluster):
    command = [*SLACKTIDE, "run", "--array", f"1-{len(SIZES)}", "--shell", SIZED]
    run = subprocess.run(command, env=shared_cluster.env, capture_output=True, check=True)
    expected = b"".join(output(*each) for each in enumerate(SIZES, 1))
    errors = b"".join(b"e%d\n" % index for index in range(1, len(SIZES) + 1))
    assert run.stdout == expected
    assert [line for line in run.stderr.split() if line in errors.split()] == errors.split()
    job = shared_cluster.client.job(next(iter(shared_cluster.client.jobs())).id)
    for chunks in map(list, [job.logs(), job.logs(attempt=1), job._logs_as_written(None, None)]):
        assert joined(chunks) == expected
        assert b"".join(chunk.stderr for chunk in chunks) == errors


def test_many_lines_take_no_call_for_each_task(shared_cluster, read_singly):
    job = shared_cluster.submit(["printenv", "SLACKTIDE_TASK"], array="1-600:2")
    lines = [b"%d\n" % index for index in range(1, 600, 2)]
    as_written = [chunk.stdout for chunk in job._logs_as_written(None, None)]
    assert sorted(as_written, key=int) == lines
    read_singly.clear()
    for chunks in job.logs(), job.logs(follow=True), job._logs_as_written(None, None):
        assert [chunk.stdout for chunk in chunks] == lines
    assert not read_singly


def test_a_follower_gets_the_tasks_that_ended_while_it_waited_together(
    shared_cluster, tmp_path, read_singly
):
    script = "[ $SLACKTIDE_TASK = 1 ] && echo 0; until [ -e go ]; do sleep 0.05; done; echo end"
    job = shared_cluster.submit(["sh", "-c", script], array="1-20", cwd=tmp_path)
    chunks = job.logs(follow=True)
    assert next(chunks).stdout == b"0\n"
    (tmp_path / "go").touch()
    job.wait()
    assert [(chunk.index, chunk.stdout) for chunk in chunks] == [
        (index, b"end\n") for index in range(1, 21)
    ]
    assert read_singly == {1}


def test_an_earlier_attempt_is_not_taken_for_the_latest(shared_cluster):
    script = "echo $SLACKTIDE_ATTEMPT; [ $SLACKTIDE_ATTEMPT = $SLACKTIDE_TASK ]"
    job = shared_cluster.submit(["sh", "-c", script], array="1-2", retries=1)
    job.wait()
    assert joined(job.logs()) == b"1\n2\n"
    assert joined(job.logs(attempt=1)) == b"1\n1\n"
    assert [(chunk.index, chunk.attempt) for chunk in job.logs(attempt=2)] == [(2, 2)]


def test_a_short_log_of_which_a_part_is_gone_is_not_passed_off_as_whole(cluster):
    cluster.start("logs_total = 0", n1=1)
    job = cluster.submit(["seq", "5000"])
    job.wait()
    [log] = (cluster.folder / "n1/task-logs").glob("*.out")
    log.write_bytes(log.read_bytes()[:100])
    with pytest.raises(IncompleteOutput, match="can no longer be read"):
        list(job.logs())


def test_a_listing_brings_no_logs_to_another_user(shared_cluster):
    job = shared_cluster.submit(["echo", "secret"])
    job.wait()
    shared_cluster.login("ann")
    token = load_credentials(shared_cluster.folder / "ann/client.json").token
    with shared_cluster.channel(token) as channel:
        jobs = JobsStub(channel)
        assert not jobs.ListTasks(pb.ListTasksRequest(job=job.id)).tasks[0].HasField("whole_log")
        with pytest.raises(grpc.RpcError) as refused:
            jobs.ListTasks(pb.ListTasksRequest(job=job.id, whole_logs=True))
    assert refused.value.code() is grpc.StatusCode.PERMISSION_DENIED
