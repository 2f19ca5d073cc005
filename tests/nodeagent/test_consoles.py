"""A real keeper's consoles, with the test in the place of the agent and of the client."""

import contextlib
import os
import random
import signal
import socket

import psutil
import pytest

from slacktide_nodeagent.keeper import console_protocol as c
from slacktide_nodeagent.keeper import protocol as p
from tests.harness import eventually
from tests.nodeagent.driver import ISOLATIONS, driven
from tests.nodeagent.moving import ACCOUNT, Traveller, needs_criu, open_folder
from tests.nodeagent.probes import alive


@pytest.fixture
def keeper(request):
    with open_folder() as top, driven(top, getattr(request, "param", "none")) as driver:
        yield driver


class Line:
    def __init__(self, keeper, opening, data=b"", **first):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        with p.socket_address(keeper.state / c.SOCKET_NAME) as address:
            self.socket.connect(address)
        self._file = self.socket.makefile("rb")
        self.socket.sendall(c.head_of(opening))
        self.send(data, **first)
        self.first, self._early = self._next()

    def send(self, data=b"", **fields):
        self.socket.sendall(c.head_of(c.ToConsole(**fields), len(data)) + data)

    def _next(self):
        text_bytes, data_bytes = c.LENGTHS.unpack(self._file.read(c.LENGTHS.size))
        fields = c.known_fields(c.FromConsole, self._file.read(text_bytes))
        return c.FromConsole(**fields), self._file.read(data_bytes)

    def line(self):
        output, self._early = self._early, b""
        while not output.endswith(b"\n"):
            output += self._next()[1]
        return output

    def ending(self):
        told = self.first
        while told.exit_code is None:
            told, _ = self._next()
        return told.exit_code, told.detail

    def close(self):
        self._file.close()
        self.socket.close()


def enter(keeper, script, name="a", key="1", **first):
    start = {"command": ["sh", "-c", script], "has_input": True}
    while (line := Line(keeper, c.Opening(key, name, start), **first)).first.too_early:
        line.close()
    return line


def start_task(keeper, script="exec sleep 600", **options):
    keeper.spawn(script, **options)
    keeper.expect(p.Started)


def test_what_is_sent_again_after_a_break_counts_once(keeper):
    start_task(keeper)
    first = enter(keeper, "echo once >> starts; exec cat", data=b"one\n")
    assert first.line() == b"one\n"
    first.send(b"two\n", offset=4)
    assert first.line() == b"two\n"
    first.close()
    again = enter(keeper, "echo twice >> starts", data=b"two\nthree\n", offset=4, output_taken=4)
    received = again.line()
    assert (received if b"three" in received else received + again.line()) == b"two\nthree\n"
    again.send(offset=14, input_ends=True)
    assert again.ending() == (0, "")
    assert (keeper.folder / "starts").read_text() == "once\n"


def test_a_guest_whose_client_stays_away_is_hung_up_and_never_sees_its_input_end(keeper):
    start_task(keeper)
    script = "trap '' HUP; echo $$; cat; touch saw-the-end"
    gone, present = enter(keeper, script), enter(keeper, "echo $$; exec cat", "b")
    processes = [psutil.Process(int(line.line())) for line in (gone, present)]
    gone.close()

    def has_ended():
        keeper.send(p.CountAbsence(5, 10))
        return not alive(processes[0])

    eventually(has_ended)
    assert alive(processes[1])
    assert not (keeper.folder / "saw-the-end").exists()
    assert "given it up" in Line(keeper, c.Opening("1", "a")).first.failure


def test_a_clients_absence_does_not_count_while_the_task_is_frozen(keeper):
    start_task(keeper)
    line = enter(keeper, "echo $$; exec cat")
    line.line()
    line.close()
    keeper.send(p.Update("1", True, {}))
    for _ in range(3):
        keeper.send(p.CountAbsence(100, 10))
        keeper.connect()
    keeper.send(p.Update("1", False, {}))
    assert enter(keeper, "exit 9", input_ends=True).ending() == (0, "")


def test_an_interactive_task_whose_client_stays_away_does_not_succeed(keeper):
    start_task(keeper, "trap 'exit 0' HUP; cat; sleep 600", interactive="input")
    keeper.send(p.CountAbsence(10, 10))
    exited = keeper.expect(p.Exited)
    assert (exited.kind, exited.detail) == ("stopped", "its client went away")


@pytest.mark.parametrize("keeper", ISOLATIONS, indirect=True)
def test_a_daemon_that_a_guest_leaves_lives_and_is_counted_until_the_task_ends(keeper):
    start_task(keeper)
    busy = "while :; do :; done"
    line = enter(keeper, f"setsid sh -c '{busy}' </dev/null >/dev/null 2>&1 & echo $!")
    daemon = psutil.Process(int(line.line()))
    assert line.ending() == (0, "")
    line.send(hang_up=True)
    eventually(lambda: sum(daemon.cpu_times()[:2]) > 0.2)
    keeper.send(p.Stop("1", "stopped", signal=signal.SIGKILL))
    assert keeper.expect(p.Exited).cpu_seconds > 0.15
    assert not alive(daemon)


def test_a_process_is_known_as_a_tasks_only_if_it_is_part_of_it(keeper):
    start_task(keeper)
    pid, uid = int(enter(keeper, "echo $$; exec cat").line()), os.geteuid()
    asked = ((pid, uid), (pid, uid + 1), (os.getpid(), uid))
    answers = [Line(keeper, c.Opening(pid=pid, uid=uid)).first.detail for pid, uid in asked]
    assert answers == ["1", "", ""]


def test_guests_beyond_the_nodes_limit_are_refused_until_one_has_gone(tmp_path):
    with driven(tmp_path, launcher=["prlimit", "--nofile=80"]) as keeper:
        start_task(keeper)
        lines = [enter(keeper, "exec cat", name) for name in "abcde"]
        assert [bool(line.first.failure) for line in lines] == [False] * 4 + [True]
        assert "limit" in lines[-1].first.failure
        lines[0].send(hang_up=True)
        eventually(lambda: not enter(keeper, "true", "f").first.failure)


@needs_criu
@pytest.mark.parametrize("keeper", ISOLATIONS[:2], indirect=True)
def test_a_guest_does_not_keep_its_task_from_moving_and_can_enter_it_afterwards(keeper):
    task = Traveller(keeper).wait_for(b"1\n")
    line = enter(keeper, "id -u; touch visited; exec cat", key=task.key)
    assert int(line.line()) == ACCOUNT["uid"]
    eventually((task.scratch / "visited").exists)
    task.move()
    assert line.ending() == (128 + signal.SIGKILL, "its task is being moved to another node")
    assert enter(keeper, f"ls {task.scratch}", key=task.key).line() == b"visited\n"


@pytest.mark.parametrize("keeper", ISOLATIONS[:2], indirect=True)
def test_the_keeper_outlives_whatever_its_clients_send_and_whenever(keeper):
    chance, lines = random.Random(3), []
    pick = chance.choice
    commands = [["cat"], ["yes"], ["true"], ["missing"], [""], ["a\0b"], ["sh", "-c", "cat <&0 &"]]

    def frame():
        told = c.ToConsole(
            offset=pick([0, 0, 3, 2**63]),
            input_ends=chance.random() < 0.2,
            output_taken=pick([0, 1, 2**63]),
            unread=pick([[], [], [0], [1, 2], [9]]),
            signals=pick([[], [], [0, 999], [signal.SIGTERM], [signal.SIGSTOP]]),
            rows=pick([0, 24, 2**32 - 1]),
            hang_up=chance.random() < 0.15,
        )
        return c.head_of(told, 3) + b"abc"

    for key in "123":
        keeper.spawn("exec sleep 600", key, interactive=pick(["", "input", "terminal"]))
        keeper.expect(p.Started, key)
        for _ in range(60):
            start = {
                "command": pick(commands),
                "env": pick([{}, {"A=": "\0"}]),
                "cwd": pick(["", "", "/missing", "\0"]),
                "has_input": chance.random() < 0.5,
                "has_terminal": chance.random() < 0.3,
            }
            lines.append(line := socket.socket(socket.AF_UNIX))
            with p.socket_address(keeper.state / c.SOCKET_NAME) as address:
                line.connect(address)
            name = str(chance.randrange(25))
            line.sendall(c.head_of(c.Opening(key, name, start)) + frame())
            line.recv(1)
            with contextlib.suppress(OSError):
                pick(lines).sendall(frame())
            if chance.random() < 0.3:
                pick(lines).close()
            keeper.send(p.Update(key, chance.random() < 0.1, {}), p.CountAbsence(1, 20))
        keeper.send(p.Stop(key, "stopped"))
        assert keeper.expect(p.Exited, key).kind == "stopped"
    # A starter that was killed along with a start has no title, until it is reaped.
    eventually(lambda: not keeper.task_processes())
    for line in lines:
        line.close()
