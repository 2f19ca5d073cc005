"""Commands and tasks whose standard streams are closed, or named by a path."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_the_tasks_of_an_array_may_each_name_their_own_stream(shared_cluster, path):
    job = shared_cluster.client.submit(shell="echo $SLACKTIDE_TASK", array="1-2", stdout=path)
    assert job.wait().state == "succeeded"
    assert b"".join(chunk.stdout for chunk in job.logs()) == b"1\n2\n"
    assert [task.stdout_file for task in job.tasks()] == [None, None]


@pytest.mark.parametrize(
    ("closed", "stdout", "stderr"),
    [(">&-", "", "err\n"), ("2>&-", "out\n", ""), ("<&- >&- 2>&-", "", "")],
)
def test_run_drops_what_would_go_to_a_closed_stream(shared_cluster, closed, stdout, stderr):
    run = [sys.executable, "-m", "slacktide", "run", "--shell", "echo out; echo err >&2; exit 7"]
    done = subprocess.run(
        ["sh", "-c", f'exec "$@" {closed}', "sh", *run],
        env={**os.environ, "SLACKTIDE_HOME": str(shared_cluster.home)},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert (done.returncode, done.stdout) == (7, stdout)
    assert done.stderr.endswith(stderr)
    assert "Traceback" not in done.stderr
