import hashlib
import os
import signal
import subprocess
import threading

import pytest

from slacktide._client.task_process import TerminalSize
from tests.e2e.test_exec import Guest
from tests.harness import eventually

pytestmark = pytest.mark.docker


@pytest.fixture
def job(site):
    job = site.start(env={"COLOUR": "teal"})
    yield job
    job.cancel()
    job.wait(120)


def test_a_command_runs_inside_its_tasks_container(job):
    script = "echo $PWD $COLOUR; ls /.dockerenv; cat; echo oops >&2; exit 7"
    done = job.exec(["bash", "-c", script], input=b"fed")
    assert (done.stdout, done.stderr) == (b"/scratch teal\n/.dockerenv\nfed", b"oops\n")
    assert done.returncode == 7


def test_a_terminal_in_a_container_has_its_size_and_its_ctrl_c(job):
    typed, typing = os.pipe()
    script = 'until [ "$(stty size)" = "31 97" ]; do sleep 0.02; done; echo 1; exec sleep 600'
    guest = Guest(job, script, stdin=typed, terminal=TerminalSize(31, 97))
    eventually(lambda: b"1\r\n" in guest.out)
    os.write(typing, b"\x03")
    assert guest.wait(60).code == 128 + signal.SIGINT
    os.close(typed)
    os.close(typing)


def test_a_command_in_a_container_is_held_back_for_its_reader_and_ends_on_a_hang_up(site, job):
    go_on, digest = threading.Event(), hashlib.sha256()
    guest = Guest(job, "exec seq 5000000", stdout=lambda data: (go_on.wait(), digest.update(data)))
    [container] = site.containers()

    def states_of(name):
        listed = site.engine.api.top(container["Id"], ps_args="-eo pid,s,comm")["Processes"]
        return [state for _, state, program in listed if program == name]

    eventually(lambda: states_of("seq") == ["T"])
    go_on.set()
    assert guest.wait(120) == (0, "")
    assert digest.digest() == hashlib.sha256(subprocess.check_output(["seq", "5000000"])).digest()
    with Guest(job, "echo 1; exec tail -f /dev/null") as guest:
        eventually(lambda: states_of("tail"))
    eventually(lambda: not states_of("tail"))


def test_a_command_in_a_container_ends_with_its_task(site, job):
    guest = Guest(job, "echo 1; exec sleep 600")
    guest.first_number()
    site.go()
    assert guest.wait(120).code != 0
    assert site.ended(job)["exit_code"] == 3
