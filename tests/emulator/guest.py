"""What the checks use to work a guest: logins, systemd, and tasks that wait to be let go."""

import os
import re
import subprocess
import time
import uuid
from pathlib import Path

from slacktide.errors import SlacktideError
from tests.emulator.guide import shows, steps

CGROUPS = Path("/sys/fs/cgroup")
# Every account can write here, and no unit has a private one.
SHARED = Path("/srv/shared")
_PATIENCE_SECONDS = 400


def eventually(probe):
    """Wait until `probe` returns something true. A daemon may be away meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            if result := probe():
                return result
        except SlacktideError as error:
            result = error
        assert time.monotonic() < deadline, f"still {result!r}"
        time.sleep(0.5)


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def node(client, name="worker"):
    return next((each for each in client.nodes() if each.name == name), None)


def await_node(client, name="worker"):
    return eventually(lambda: (found := node(client, name)) and found.state == "ready" and found)


def reconnecting(script, unit="slacktide-agent"):
    """Run it, and wait until that agent has connected once more."""

    def connections():
        return sh(f"journalctl --unit {unit} --output cat").count("event=connected")

    before = connections()
    sh(script)
    eventually(lambda: connections() > before)


class Login:
    """A shell in a login session of its own, as over SSH."""

    def __init__(self, user):
        self._screen = SHARED / f"{user}-{uuid.uuid4().hex}.screen"
        with self._screen.open("ab") as screen:
            self._shell = subprocess.Popen(
                ["su", "--login", "--shell", "/bin/bash", user],
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
            )
        assert "/session-" in self.type("cat /proc/self/cgroup")

    @property
    def text(self):
        return self._screen.read_text()

    def type(self, line):
        before, end = len(self.text), uuid.uuid4().hex
        self._shell.stdin.write(f"{{ {line}\n}} </dev/null; echo {end}$?{end}\n".encode())
        self._shell.stdin.flush()
        eventually(lambda: self.text.count(end) == 2)
        shown, code, _ = self.text[before:].split(end)
        assert code == "0", f"{line}\n{shown}"
        return shown

    def log_out(self):
        self._shell.communicate()


class Reader:
    """Somebody who types the manual's commands, with this one guest as every host."""

    def __init__(self):
        self._logins = {}
        self._invite = ""

    def type(self, user, command):
        if user not in self._logins:
            self._logins[user] = Login(user)
            self._logins[user].type("cd /srv/clone" if user == "root" else "cd")
        login = self._logins[user]
        before = len(login.text)
        shown = login.type(command.replace("INVITE", self._invite))
        if command.endswith("&"):
            eventually(lambda: re.search("event=(serving|connected)", login.text[before:]))
        elif unit := re.fullmatch(r"systemctl enable --now (\S+)", command):
            log = f"journalctl --unit {unit[1]} --output cat"
            eventually(lambda: re.search("event=(serving|connected)", sh(log)))
        if invite := re.search(r"^slacktide1_\S+", shown, re.M):
            self._invite = invite[0]
        return shown

    def follow(self, heading):
        for user, _, command, expected in steps(heading):
            shown = self.type(user, command)
            assert all(shows(line, shown) for line in expected.splitlines()), f"{command}\n{shown}"


class HeldTask:
    """A running task of half the guest, which ends well once it is let go."""

    def __init__(self, client, first="", **options):
        self._mark = SHARED / uuid.uuid4().hex
        wait = f"{first}\necho $$ > {self._mark}; until [ -e {self._mark}.go ]; do sleep 1; done"
        options.setdefault("cores", os.cpu_count() / 2)
        self.job = client.submit(["sh", "-c", wait], cwd=SHARED, retries=0, **options)
        self.pid = int(eventually(lambda: self._mark.exists() and self._mark.read_text()))
        eventually(lambda: self.status.state == "running")

    @property
    def status(self):
        [task] = self.job.tasks()
        return task

    @property
    def is_frozen(self):
        return "frozen 1" in (cgroup_of(self.pid) / "cgroup.events").read_text()

    def finish(self, attempts=1):
        self._mark.with_suffix(".go").touch()
        self.job.wait(_PATIENCE_SECONDS)
        assert (self.status.state, self.status.attempts) == ("succeeded", attempts), self.status
