"""`slacktide top`, on a real pseudo-terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import termios

import pytest
from rich.cells import cell_len

from tests.harness import SLACKTIDE, LiveCluster, eventually

NAME = "[red]日本語[/red] " + "x" * 60


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("top"))
    try:
        cluster.start(n1=2)
        for name in (NAME, *(f"waiting-{number}" for number in range(30))):
            cluster.submit(["sleep", "600"], name=name, cores=2)
        eventually(lambda: list(cluster.client.jobs(state="running")))
        yield cluster
    finally:
        cluster.close()


class Terminal:
    def __init__(self, cluster):
        self.keys, self.device = pty.openpty()
        self.resize(24, 80)
        self.mode, self.output = termios.tcgetattr(self.device), b""
        self.top = subprocess.Popen(
            ["setsid", "--ctty", *SLACKTIDE, "top"],
            env={**cluster.env, "TERM": "xterm", "PYTHONUTF8": "1"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
        )

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.device, (rows, columns))

    def screen(self):
        """The lines of the last whole frame."""
        while select.select([self.keys], [], [], 0)[0]:
            self.output += os.read(self.keys, 65536)
        frames = re.findall(r"\x1b\[H(.*?)\x1b\[J", self.output.decode(errors="replace"), re.S)
        return re.sub(r"\x1b\[[0-9;]*[mK]|\r", "", frames[-1]).split("\n") if frames else []

    def shows(self, text):
        return any(text in line for line in self.screen())

    def check_is_restored(self, code):
        assert self.top.wait(60) == code
        self.screen()
        assert self.output.endswith(b"\x1b[?25h\x1b[?1049l")
        assert termios.tcgetattr(self.device) == self.mode


@pytest.fixture
def terminal(busy):
    opened = Terminal(busy)
    eventually(lambda: opened.shows("31 jobs in all"))
    yield opened
    opened.top.kill()
    opened.top.wait()
    os.close(opened.keys)
    os.close(opened.device)


def test_it_fits_a_window_that_changes_and_keeps_names_as_text(terminal):
    assert terminal.shows("[red]日本語[/red]")
    assert len(terminal.screen()) == 24
    for rows, columns in [(12, 40), (3, 10), (40, 120)]:
        terminal.resize(rows, columns)
        eventually(lambda rows=rows: len(terminal.screen()) == rows)
        assert max(map(cell_len, terminal.screen())) < columns
    os.write(terminal.keys, b"\x03")
    terminal.check_is_restored(0)


def test_a_kill_restores_the_terminal(terminal):
    terminal.top.terminate()
    terminal.check_is_restored(128 + signal.SIGTERM)


def test_it_rides_out_a_restart_and_quits_while_the_server_is_frozen(busy, terminal):
    busy.server.kill()
    busy.server.wait()
    eventually(lambda: terminal.shows("no answer from the server"))
    busy.start_server()
    eventually(lambda: terminal.shows("1 ready") and not terminal.shows("no answer"))
    busy.server.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: terminal.shows("no answer from the server"))
        os.write(terminal.keys, b"q")
        terminal.check_is_restored(0)
    finally:
        busy.server.send_signal(signal.SIGCONT)


def test_a_pipe_gets_one_plain_frame(busy):
    frame = busy.cli("top").stdout
    assert "\x1b" not in frame
    assert "1 running, 30 pending" in frame
    assert re.search(r"^n1 +\w+ +2/2 ", frame, re.M)
    assert frame.count("waiting-") == 30
