"""Commands that are started inside a running task."""

import hashlib
import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from slacktide._client.task_process import TaskAddress, TaskProcess, TerminalSize
from slacktide.errors import AccessDenied, Refused
from tests.harness import SLACKTIDE, eventually


def running(cluster, command=("sleep", "600"), **options):
    job = cluster.submit(list(command), **{"cores": 0.01, **options})
    eventually(lambda: set(job.status().counts) == {"running"})
    return job


@pytest.fixture(scope="module")
def job(shared_cluster):
    return running(shared_cluster, env={"COLOUR": "teal"})


class Guest(TaskProcess):
    def __init__(self, job, script, **options):
        self.out, self.err, self.notices = bytearray(), bytearray(), []
        options = {"stdout": self.out.extend, "stderr": self.err.extend, **options}
        address, command = TaskAddress(job.id), ["sh", "-c", script]
        super().__init__(
            job._connection, address, command, on_notice=self.notices.append, **options
        )

    def first_number(self):
        eventually(lambda: b"\n" in self.out)
        return int(self.out.split()[0])


def test_a_command_has_the_tasks_folder_and_variables_and_gives_its_own_exit_code(
    shared_cluster, job
):
    script = "echo $PWD $COLOUR $SLACKTIDE_JOB; cat; echo oops >&2; exit 7"
    done = shared_cluster.cli("exec", job.id, "--", "sh", "-c", script, status=7, cwd="/")
    assert (done.stdout, done.stderr) == (f"{shared_cluster.folder} teal {job.id}\n", "oops\n")
    assert job.status().state == "running"


def test_a_command_has_the_tasks_cgroups_account_and_limits(shared_cluster):
    facts = "cat /proc/self/cgroup; id; umask; ulimit -n; ulimit -s"
    job = running(
        shared_cluster, ["sh", "-c", f"({facts}) > facts.new; mv facts.new facts; sleep 600"]
    )
    eventually((shared_cluster.folder / "facts").exists)
    seen = shared_cluster.cli("exec", job.id, "--", "sh", "-c", facts).stdout
    assert seen == (shared_cluster.folder / "facts").read_text()


def test_a_command_that_does_not_exist_ends_as_in_a_shell(shared_cluster, job):
    done = shared_cluster.cli("exec", job.id, "--", "no-such-program", status=127)
    assert "command not found: no-such-program" in done.stderr


def test_input_and_output_of_any_bytes_pass_whole(job):
    data = random.Random(1).randbytes(12 * 2**20)
    guest = Guest(job, "cat", stdin=data)
    assert guest.wait(120) == (0, "")
    assert guest.out == data


def test_a_reader_that_stops_holds_the_command_back(job):
    go_on, errors = threading.Event(), bytearray()
    script = "echo $$ >&2; read go; exec yes"
    typed, typing = os.pipe()
    with Guest(job, script, stdin=typed, stdout=lambda _: go_on.wait(), stderr=errors.extend):
        yes = psutil.Process(int(eventually(lambda: errors)))
        os.write(typing, b"go\n")
        eventually(lambda: yes.io_counters().write_chars > 2**16 and yes.status() == "sleeping")
        job.exec(["true"])
        assert yes.io_counters().write_chars < 2**20
        go_on.set()
        eventually(lambda: yes.io_counters().write_chars > 2**24)
    os.close(typed)
    os.close(typing)


@pytest.mark.parametrize("way", ["exec {}", "exec {} -t", "run -t"])
def test_a_closed_pipe_ends_the_command(shared_cluster, job, way):
    command = f"{' '.join(SLACKTIDE)} {way.format(job.id)} -- yes"
    line = f"{command} | head -c 1; echo ${{PIPESTATUS[0]}}"
    done = subprocess.run(
        ["bash", "-c", line],
        env=shared_cluster.env,
        capture_output=True,
        stdin=subprocess.DEVNULL,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == (b"y141\n", b"")


def test_signals_reach_the_command_and_not_the_task(job):
    guest = Guest(job, "trap 'exit 9' USR1; echo $$; while :; do sleep 0.05; done")
    guest.first_number()
    guest.send_signal(signal.SIGUSR1)
    assert guest.wait(60).code == 9
    assert job.status().state == "running"


def test_a_client_that_hangs_up_ends_its_command(job):
    with Guest(job, "echo $$; exec sleep 600") as guest:
        pid = guest.first_number()
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_terminal_has_the_size_that_was_asked_for(job):
    guest = Guest(job, "stty size", terminal=TerminalSize(31, 97))
    assert guest.wait(60).code == 0
    assert guest.out == b"31 97\r\n"


def test_many_commands_run_at_once_from_one_client(job):
    guests = [Guest(job, f"cat; echo {n}", stdin=b"number ") for n in range(40)]
    assert [guest.wait(120).code for guest in guests] == [0] * 40
    assert [guest.out for guest in guests] == [b"number %d\n" % n for n in range(40)]


def test_a_command_ends_with_its_task(shared_cluster):
    job = running(shared_cluster)
    guest = Guest(job, "echo $$; exec sleep 600")
    pid = guest.first_number()
    job.cancel()
    assert guest.wait(60) == (128 + signal.SIGTERM, "its task has ended")
    assert not psutil.pid_exists(pid)
    job.wait(60)
    assert (
        "has already ended" in shared_cluster.cli("exec", job.id, "--", "true", status=255).stderr
    )


def test_a_task_must_be_chosen_among_several(shared_cluster):
    job = running(shared_cluster, array="1-2")
    refusal = shared_cluster.cli("exec", job.id, "--", "true", status=255).stderr
    assert "--task 1 or --task 2" in refusal
    assert (
        shared_cluster.cli("exec", job.id, "--task", 2, "--", "printenv", "SLACKTIDE_TASK").stdout
        == "2\n"
    )
    assert (
        "no task 3"
        in shared_cluster.cli("exec", job.id, "--task", 3, "--", "true", status=255).stderr
    )
    assert (
        "on 'n9'"
        in shared_cluster.cli("exec", job.id, "--node", "n9", "--", "true", status=255).stderr
    )
    job.cancel()


def test_only_the_owner_and_admins_may_enter_and_an_admin_is_logged(shared_cluster, job):
    with shared_cluster.login("mallory") as other:
        with pytest.raises(AccessDenied, match="belongs to"):
            other.job(job.id).exec(["true"])
        theirs = other.submit(["sleep", "600"], cores=999)
    shared_cluster.cli("exec", theirs.id, "--", "true", status=255)
    assert any(
        "exec" in line and "mallory" in line for line in shared_cluster.log("server").splitlines()
    )


def test_a_task_enters_its_own_job_and_no_other_with_no_login(shared_cluster, job):
    program = f"""
import os
from slacktide._client.task_process import *
from slacktide import Job, SlacktideError
own = int(os.environ["SLACKTIDE_JOB"])
connection = connect_for_job(own)
print(Job(connection, own).exec(["printenv", "SLACKTIDE_TASK"]).stdout)
for attempt in (lambda: Job(connection, {job.id}).exec(["true"]), Job(connection, own).status):
    try:
        attempt()
    except SlacktideError as error:
        print(type(error).__name__)
"""
    inner = shared_cluster.submit(
        [sys.executable, "-c", program], array="4-5", cores=0.01, env={"SLACKTIDE_HOME": "/nowhere"}
    )
    assert inner.wait(120).state == "succeeded"
    assert (
        shared_cluster.cli("logs", inner.id, "--task", 5).stdout
        == "b'5\\n'\nAccessDenied\nAccessDenied\n"
    )


def test_a_process_outside_a_task_gets_no_token_from_the_agent(shared_cluster, job):
    path = job.exec(["printenv", "SLACKTIDE_AGENT_SOCKET"]).stdout.decode().strip()
    assert os.path.exists(path)
    env = {"SLACKTIDE_AGENT_SOCKET": path, "SLACKTIDE_JOB": str(job.id)}
    done = shared_cluster.cli(
        "exec", job.id, "--", "true", status=255, env=env, home=shared_cluster.folder / "none"
    )
    assert "no cluster is set up" in done.stderr


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_a_command_is_frozen_and_counted_with_its_task(cluster, isolation):
    cluster.start()
    cluster.start_agent("n1", 1, "--isolation", isolation)
    job = running(cluster, cores=1, memory="100M")
    typed, typing = os.pipe()
    guest = Guest(job, "echo $$; exec cat", stdin=typed)
    pid = guest.first_number()
    cluster.set_cores("n1", 0)
    eventually(lambda: guest.notices)
    assert "suspended" in guest.notices[0]
    eventually(lambda: is_frozen(pid))
    os.write(typing, b"later")
    late = Guest(job, "echo started")
    eventually(lambda: late.notices)
    assert (late.out, guest.out) == (b"", b"%d\n" % pid)
    cluster.set_cores("n1", 1)
    os.close(typing)
    assert (guest.wait(60).code, late.wait(60).code) == (0, 0)
    assert (late.out, guest.out) == (b"started\n", b"%d\nlater" % pid)
    os.close(typed)
    job.exec([sys.executable, "-c", "import time; kept = b'x' * 2**28; time.sleep(600)"])
    job.wait(60)
    assert next(job.tasks()).reason == "out_of_memory"


def is_frozen(pid):
    with open(f"/proc/{pid}/wchan") as waits_in:
        place = waits_in.read()
    stopped = psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
    return stopped or "freez" in place


def test_streams_go_on_whole_after_the_server_and_the_agent_are_killed(cluster):
    cluster.start(n1=1)
    job = running(cluster)
    source, feed = os.pipe()
    sent, finish = hashlib.sha256(), threading.Event()

    def write():
        chance = random.Random(2)
        with open(feed, "wb") as pipe:
            while not finish.is_set():
                sent.update(data := chance.randbytes(chance.randrange(100_000)))
                pipe.write(data)

    received, sizes = hashlib.sha256(), []
    guest = Guest(
        job,
        "cat; exit 3",
        stdin=source,
        stdout=lambda d: (received.update(d), sizes.append(len(d))),
    )
    threading.Thread(target=write, daemon=True).start()

    def flows():
        goal = sum(sizes) + 12 * 2**20
        eventually(lambda: sum(sizes) > goal)

    flows()
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()
    flows()
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    cluster.start_agent("n1", 1)
    flows()
    finish.set()
    assert guest.wait(120) == (3, "")
    assert received.digest() == sent.digest()
    os.close(source)

    lost = Guest(job, "echo $PPID; sleep 600")
    os.kill(lost.first_number(), signal.SIGKILL)
    with pytest.raises(Refused, match="was lost"):
        lost.wait(120)


def test_a_command_runs_on_the_chosen_node_of_a_task_that_has_several(shared_cluster):
    job = running(shared_cluster, nodes=2)
    for node in ("n1", "n2"):
        assert job.exec(["printenv", "SLACKTIDE_NODE"], node=node).stdout == f"{node}\n".encode()
    assert job.exec(["printenv", "SLACKTIDE_NODE_RANK"]).stdout == b"0\n"
    job.cancel()


def test_python_gets_a_commands_result_or_ends_it_when_its_time_is_up(job):
    done = job.exec(["sh", "-c", "rev; echo no >&2; exit 2"], input=b"abc\n")
    assert (done.returncode, done.stdout, done.stderr) == (2, b"cba\n", b"no\n")
    with pytest.raises(TimeoutError):
        job.exec(["sleep", "600"], timeout=0.1)
