"""`run -i`, and `run -t` and `exec -t` as typed into through a real terminal."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios

import pytest

from tests.harness import SLACKTIDE, eventually

SHELL = ("env", "PS1=ready> ", "bash", "--norc", "--noprofile")
# It makes its standard input its controlling terminal, as a login does.
LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Keyboard:
    """A terminal with a command of ours in it."""

    def __init__(self, cluster, *arguments):
        self._ours, self.device = os.openpty()
        termios.tcsetwinsize(self._ours, (30, 100))
        self.settings = termios.tcgetattr(self.device)
        self._unread = b""
        self.command = subprocess.Popen(
            [sys.executable, "-c", LOGIN, *SLACKTIDE, *map(str, arguments)],
            env=cluster.env | {"TERM": "dumb"},
            cwd=cluster.folder,
            stdin=self.device,
        )

    def type(self, keys, then=""):
        os.write(self._ours, keys.encode())
        self.sees(then)

    def sees(self, text):
        def has_come():
            while select.select([self._ours], [], [], 0)[0]:
                self._unread += os.read(self._ours, 65536)
            return text.encode() in self._unread

        try:
            eventually(has_come)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self._unread!r}") from None
        self._unread = self._unread.partition(text.encode())[2] if text else self._unread

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def close(self):
        self.command.kill()
        self.command.wait()
        os.close(self._ours)
        os.close(self.device)


def keyboard(cluster, *arguments):
    return contextlib.closing(Keyboard(cluster, *arguments))


def piped(cluster, data, *arguments):
    command = [*SLACKTIDE, *map(str, arguments)]
    options = {"env": cluster.env, "cwd": cluster.folder, "capture_output": True, "timeout": 120}
    return subprocess.run(command, input=data, **options)


def newest_job(cluster):
    return cluster.client.job(max(job.id for job in cluster.client.jobs()))


def test_a_shell_in_a_task_has_a_real_terminal(shared_cluster):
    with keyboard(shared_cluster, "run", "-t", "--", *SHELL) as keys:
        keys.sees("ready> ")
        keys.type("stty size; echo $TERM $((6 * 7))\r", "30 100\r\ndumb 42\r\n")
        keys.resize(44, 133)
        keys.type("until [ \"$(stty size)\" = '44 133' ]; do :; done; echo $((1 + 1))x\r", "2x")
        keys.type("sh -c 'echo $((1 + 2))x; exec sleep 600'\r", "3x")
        keys.type("\x1a", "Stopped")
        keys.type("bg; jobs\r", "Running")
        keys.type("sh -c 'echo $((2 + 2))x; exec sleep 600'\r", "4x")
        keys.type("\x03", "ready> ")
        keys.type("echo code $?; kill %1\r", "code 130")
        keys.type("exit 5\r")
        assert keys.command.wait(60) == 5
        assert termios.tcgetattr(keys.device) == keys.settings


def test_exec_opens_a_shell_that_can_be_left_even_if_it_does_not_answer(shared_cluster):
    job = shared_cluster.submit(["sleep", "600"])
    eventually(lambda: "running" in job.status().counts)
    with keyboard(shared_cluster, "exec", job.id, "-t", "--", *SHELL) as keys:
        keys.sees("ready> ")
        keys.type("echo job $SLACKTIDE_JOB; trap '' INT; sleep 600\r", f"job {job.id}")
        keys.type("\x1d\x1d\x1d")
        assert keys.command.wait(60) == 128 + signal.SIGHUP
        assert termios.tcgetattr(keys.device) == keys.settings
    assert job.status().state == "running"
    job.cancel()


def test_a_brief_command_shows_all_its_output_on_a_terminal(shared_cluster):
    done = shared_cluster.cli("run", "-t", "--nodes", 2, "--", "seq", 3000)
    assert done.stdout.split() == [str(number) for number in range(1, 3001)]


def test_a_terminal_says_why_its_command_did_not_start(shared_cluster):
    done = shared_cluster.cli("run", "-t", "--", "no-such-program", status=127)
    assert done.stderr.count("command not found: no-such-program") == 1


def test_run_passes_on_its_input_when_asked(shared_cluster):
    data = os.urandom(3 * 2**20)
    done = piped(shared_cluster, data, "run", "-i", "--", "sh", "-c", "cat; echo end >&2; exit 4")
    assert (done.returncode, done.stderr) == (4, b"end\n")
    assert done.stdout == data


def test_a_command_that_leaves_its_input_unread_ends_all_the_same(shared_cluster):
    done = piped(shared_cluster, b"line\n" * 2**21, "run", "-i", "--", "head", "-1")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"line\n", b"")


@pytest.mark.parametrize(("data", "is_hinted"), [(b"lost\n", True), (b"", False)])
def test_input_that_is_not_passed_on_gets_a_hint(shared_cluster, data, is_hinted):
    done = piped(shared_cluster, data, "run", "--", "cat")
    assert (done.returncode, done.stdout, b"-i" in done.stderr) == (0, b"", is_hinted)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--array", "1-2"], "cannot be an array"),
        (["--retries", 1], "never starts over"),
        (["--checkpoint", "process"], "cannot move"),
        (["--stdout", "out.txt"], "no output files"),
    ],
)
def test_options_that_do_not_suit_a_terminal_are_refused(shared_cluster, flags, words):
    assert words in shared_cluster.cli("run", "-t", *flags, "--", "true", status=2).stderr


def test_a_shell_gives_way_last_says_when_it_is_frozen_and_never_starts_over(cluster):
    cluster.start(n1=2)
    elder = cluster.submit(["sleep", "600"])
    eventually(lambda: "running" in elder.status().counts)
    with keyboard(cluster, "run", "-t", "--", *SHELL) as keys:
        keys.sees("ready> ")
        shell = newest_job(cluster)
        cluster.set_cores("n1", 1)
        eventually(lambda: "suspended" in elder.status().counts)
        keys.type("echo $((3 + 4))x\r", "7x")
        cluster.set_cores("n1", 0)
        keys.sees(f"job {shell.id} is suspended")
        keys.type("echo $((4 + 4))x\r")
        cluster.set_cores("n1", 2)
        keys.sees("8x")
        cluster.start_agent("n2", 2)
        cluster.agents["n1"].send_signal(signal.SIGQUIT)
        assert keys.command.wait(60) != 0
    [task] = shell.tasks()
    assert (task.state, task.attempts) == ("lost", 1)
