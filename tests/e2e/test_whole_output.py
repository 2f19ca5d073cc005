"""Output is whole, or the exit code says that it is not."""

import hashlib
import os
import random
import shutil
import signal
import subprocess

import pytest

import slacktide.errors
from tests.harness import SLACKTIDE, eventually

SMALL_LOGS = '[agent]\nlog_limit = "1M"\nlogs_total = "2M"\n'
# The first attempt prints its lines and waits to be requeued. The second goes on to the end.
TWO_ATTEMPTS = """
{lines}
[ $SLACKTIDE_ATTEMPT = 2 ] || {{ touch halfway; exec sleep 600; }}
echo end
"""


def numbers(last):
    return b"".join(b"%d\n" % n for n in range(1, last + 1))


def start(cluster, *arguments, stdout=subprocess.PIPE):
    command = [*SLACKTIDE, *map(str, arguments)]
    return subprocess.Popen(
        command, env=cluster.env, cwd=cluster.folder, stdout=stdout, stderr=subprocess.PIPE
    )


def requeue(cluster):
    cluster.cli("drain", "n1", "--deadline", "0s", "--wait")
    cluster.cli("undrain", "n1")


def log_bytes(cluster):
    """Its files come and go meanwhile."""
    said = subprocess.run(["du", "-sb", cluster.folder / "n1/task-logs"], capture_output=True)
    return int(said.stdout.split()[0])


def test_run_passes_on_every_byte_of_both_streams_far_past_the_limit_of_a_log(cluster):
    data = random.Random(1).randbytes(40 * 2**20)
    (cluster.folder / "data").write_bytes(data)
    cluster.start(SMALL_LOGS, n1=1)
    with start(cluster, "run", "--shell", "cat data; head -c 3000000 data >&2") as run:
        out, err = run.communicate()
    assert run.returncode == 0
    assert hashlib.sha256(out).digest() == hashlib.sha256(data).digest()
    assert err == data[:3000000]


def test_a_slow_reader_holds_the_task_back_in_bounded_disk_and_through_restarts(cluster):
    cluster.start(SMALL_LOGS, n1=1)
    with start(cluster, "run", "--shell", "seq 5000000; touch done") as run:
        first = run.stdout.read(10)
        eventually(lambda: log_bytes(cluster) > 8 * 2**20)
        cluster.agents["n1"].terminate()
        cluster.agents["n1"].wait()
        cluster.server.kill()
        cluster.server.wait()
        cluster.start_server()
        cluster.start_agent("n1", 1)
        assert not (cluster.folder / "done").exists()
        assert log_bytes(cluster) < 12 * 2**20
        assert first + run.stdout.read() == numbers(5000000)
    assert run.returncode == 0


def test_logs_that_run_has_yet_to_read_are_not_dropped_and_do_not_pile_up(cluster):
    cluster.start(SMALL_LOGS, n1=1)
    with start(cluster, "run", "--array", "1-12", "--", "seq", "200000") as run:
        first = run.stdout.read(10)
        job = cluster.client.job(1)
        eventually(lambda: job.status().counts.get("succeeded", 0) >= 1)
        eventually(lambda: any(task.run_seconds > 1 for task in job.tasks(state="running")))
        assert log_bytes(cluster) < 6 * 2**20
        assert first + run.stdout.read() == numbers(200000) * 12
    assert run.returncode == 0


def test_a_task_that_waits_for_the_reader_cannot_block_the_one_being_read(cluster):
    cluster.start(SMALL_LOGS, n1=2)
    script = """
    if [ $SLACKTIDE_TASK = 1 ]; then until [ -e done ]; do sleep 0.05; done; echo one
    else seq 2000000; touch done; fi
    """
    with start(cluster, "run", "--array", "1-2", "--shell", script) as run:
        assert run.stdout.read() == b"one\n" + numbers(2000000)
    assert run.returncode == 0


def test_python_gets_every_byte_of_a_streamed_job(cluster):
    cluster.start(SMALL_LOGS, n1=1)
    job = cluster.submit(["seq", "2000000"], streamed=True)
    assert b"".join(chunk.stdout for chunk in job.logs(follow=True)) == numbers(2000000)


def test_run_writes_all_to_a_pipe_that_was_made_non_blocking(shared_cluster):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with start(shared_cluster, "run", "--", "seq", "300000", stdout=writing) as run:
        os.close(writing)
        with open(reading, "rb") as pipe:
            assert pipe.read() == numbers(300000)
    assert run.returncode == 0


@pytest.mark.parametrize("last", [2, 400000])
def test_a_pipe_gets_the_output_once_if_a_requeued_task_repeats_it(cluster, last):
    cluster.start(n1=1)
    with start(cluster, "run", "--shell", TWO_ATTEMPTS.format(lines=f"seq {last}")) as run:
        first = run.stdout.read(len(numbers(last)))
        requeue(cluster)
        assert first + run.stdout.read() == numbers(last) + b"end\n"
    assert run.returncode == 0


def test_a_pipe_that_got_two_different_attempts_makes_run_fail(cluster):
    cluster.start(n1=1)
    script = TWO_ATTEMPTS.format(lines="echo try $SLACKTIDE_ATTEMPT")
    with start(cluster, "run", "--shell", script) as run:
        assert run.stdout.readline() == b"try 1\n"
        requeue(cluster)
        assert run.stdout.read() == b"try 2\nend\n"
        assert b"a mix of attempts" in run.stderr.read()
    assert run.returncode == 1
    assert cluster.cli("logs", 1).stdout == "try 2\nend\n"
    assert cluster.cli("logs", 1, "--attempt", 1).stdout == "try 1\n"


def test_a_file_ends_up_with_the_last_attempt_alone(cluster):
    cluster.start(n1=1)
    script, path = TWO_ATTEMPTS.format(lines="echo try $SLACKTIDE_ATTEMPT"), cluster.folder / "out"
    with open(path, "wb", buffering=0) as file:
        file.write(b"before\n")
        with start(cluster, "run", "--shell", script, stdout=file) as run:
            eventually(lambda: b"try 1" in path.read_bytes())
            requeue(cluster)
            run.communicate()
    assert (run.returncode, path.read_bytes()) == (0, b"before\ntry 2\nend\n")


def test_a_cut_log_holds_only_the_tasks_bytes_and_says_that_it_is_cut(cluster):
    cluster.start(SMALL_LOGS, n1=1)
    job = cluster.submit(["seq", "500000"])
    job.wait()
    done, whole = cluster.cli("logs", job.id, status=1), numbers(500000).decode()
    head, end = done.stdout[: 2**19], done.stdout[2**19 :]
    assert whole.startswith(head)
    assert whole.endswith(end)
    assert len(end) > 2**18
    assert "is not whole" in done.stderr
    [task] = cluster.json("status", job.id)["tasks"]
    assert task["log_missing_bytes"] == len(whole) - len(done.stdout)
    assert "-missing" in cluster.cli("status", job.id).stdout
    with pytest.raises(slacktide.errors.IncompleteOutput):
        list(job.logs())


@pytest.mark.parametrize("how", ["dropped", "deleted", "left"])
def test_a_log_that_is_gone_gives_its_tail_and_exit_code_1(cluster, how):
    cluster.start(f"logs_total = 0\n{SMALL_LOGS}", n1=1)
    job = cluster.submit(["seq", "100000"])
    job.wait()
    assert cluster.cli("logs", job.id).stdout.encode() == numbers(100000)
    assert cluster.json("status", job.id)["tasks"][0]["log_missing_bytes"] == 0
    if how == "dropped":
        cluster.submit(["seq", "150000"], array="1-3").wait()
    elif how == "deleted":
        shutil.rmtree(cluster.folder / "n1/task-logs")
        assert cluster.cli("run", "--", "seq", "100000").stdout.encode() == numbers(100000)
    else:
        cluster.agents["n1"].send_signal(signal.SIGQUIT)
        cluster.wait_for_node("n1", "lost")
    assert cluster.cli("logs", job.id, status=1).stdout.encode() == numbers(100000)[-4096:]
    [task] = cluster.json("status", job.id)["tasks"]
    assert task["log_missing_bytes"] == len(numbers(100000)) - 4096


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
def test_a_full_disk_fails_run_by_name_and_closes_the_node_until_there_is_room(cluster):
    (work := cluster.folder / "n1").mkdir()
    mount = f'mount -t tmpfs -o size=20M tmpfs {work} && exec "$@"'
    cluster.launchers["n1"] = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    cluster.start(n1=1)
    script = f"cat /dev/zero >{work}/filler 2>/dev/null; seq 100000"
    done = cluster.cli("run", "--shell", script, status=1)
    assert "is not whole" in done.stderr
    cluster.wait_for_node("n1", "drained")
    assert "its disk is full" in cluster.cli("nodes").stdout
    job = cluster.submit(["true"])
    assert [each.state for each in job.why().explanations] == ["pending"]
    os.unlink(f"/proc/{cluster.agents['n1'].pid}/root{work}/filler")
    assert job.wait().state == "succeeded"


def test_the_file_of_a_requeued_task_holds_the_last_attempt_and_the_earlier_is_kept(cluster):
    cluster.start(n1=1)
    script, folder = TWO_ATTEMPTS.format(lines="echo try $SLACKTIDE_ATTEMPT"), cluster.folder
    job = cluster.submit(
        ["sh", "-c", f"echo $SLACKTIDE_ATTEMPT >&2; {script}"],
        stdout=folder / "out.log",
        stderr=folder / "err-{attempt}",
    )
    eventually((folder / "halfway").exists)
    requeue(cluster)
    job.wait()
    assert (folder / "out.log").read_text() == "try 2\nend\n"
    assert (folder / "out.log.attempt-1").read_text() == "try 1\n"
    assert [(folder / f"err-{n}").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    said = cluster.cli("logs", job.id, "--attempt", 1).stderr
    assert "out.log.attempt-1' on n1, which ends:\n    try 1\n" in said
    assert "err-1' on n1, which ends:\n    1\n" in said


def test_logs_and_a_failed_run_name_an_output_file_and_show_its_end(shared_cluster, tmp_path):
    script = "seq 1000 >&2; printf 'bad \\033[2Jnews' >&2; echo fine; exit 3"
    done = shared_cluster.cli("run", "--stderr", tmp_path / "err", "--shell", script, status=3)
    job = next(shared_cluster.client.jobs()).id
    for said in (done, shared_cluster.cli("logs", job), shared_cluster.cli("logs", job, "-f")):
        assert said.stdout == "fine\n"
        assert f"standard error goes to '{tmp_path}/err'" in said.stderr
        assert said.stderr.endswith("    1000\n    bad \\x1b[2Jnews\n")
    assert str(tmp_path / "err") in shared_cluster.cli("wait", job, status=1).stderr
    (tmp_path / "err").unlink()
    assert "cannot be read: No such file" in shared_cluster.cli("logs", job).stderr
    assert shared_cluster.cli("run", "--stdout", tmp_path / "out", "--", "echo", "hi").stderr == ""


def test_a_task_that_is_revived_after_its_turn_is_read_last_and_fails_run(cluster):
    cluster.start(n1=2)
    script = """
    if [ $SLACKTIDE_TASK = 1 ]; then [ $SLACKTIDE_ATTEMPT = 2 ] && echo one && touch revived
    else echo two; until [ -e revived ]; do sleep 0.05; done; fi
    """
    with start(cluster, "run", "--array", "1-2", "--shell", script) as run:
        assert run.stdout.readline() == b"two\n"
        cluster.cli("retry", 1)
        assert run.stdout.read() == b"one\n"
        assert b"ran again after its turn" in run.stderr.read()
    assert run.returncode == 1


def test_the_log_of_an_earlier_attempt_that_is_gone_gives_exit_code_1(cluster):
    cluster.start(n1=1)
    job = cluster.submit(["sh", "-c", "echo hello; false"], retries=1)
    job.wait()
    (cluster.folder / "n1/task-logs/1.out").unlink()
    assert "is not whole" in cluster.cli("logs", job.id, "--attempt", 1, status=1).stderr
