"""A real keeper, with the test in the agent's place."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil

from slacktide_nodeagent.keeper import protocol as p
from tests import cgroups
from tests.harness import eventually

ISOLATIONS = ("none", "cgroup-v1", "cgroup-v2")


class Driver:
    def __init__(self, folder, isolation="none"):
        self.isolation, self.launcher = isolation, cgroups.launcher(isolation)
        self.folder = folder
        # Far longer than a socket's path may be.
        self.state = folder / ("deep" * 40)
        self.state.mkdir()
        self.socket = None

    def start(self):
        command = [
            *self.launcher,
            sys.executable,
            "-P",
            "-m",
            "slacktide_nodeagent.keeper",
            self.state,
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        greeting = self.connect()
        self.send(p.Isolate(self.isolation != "none"))
        assert self.expect(p.Isolation).name == self.isolation
        self.renew()
        return greeting

    def connect(self):
        def connected():
            self.disconnect()
            self.socket = socket.socket(socket.AF_UNIX)
            with p.socket_address(self.state / p.SOCKET_NAME) as address:
                return self.socket.connect_ex(address) == 0

        eventually(connected)
        self.socket.settimeout(60)
        self.decoder, self.events = p.Decoder(), []
        return self.expect(p.Greeting)

    def own(self, title):
        """The keeper's children that have this title. A stand-in has that of its starter."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * (child.cmdline()[:1] == [f"slacktide-{title}"])
        return found

    def task_processes(self):
        below = psutil.Process(self.process.pid).children(recursive=True)
        return list(set(below) - {*self.own("guard"), *self.own("starter")})

    def kill_with_its_guard(self):
        [guard] = eventually(lambda: self.own("guard"))
        self.process.send_signal(signal.SIGSTOP)
        guard.kill()
        self.process.kill()
        self.process.wait()

    def disconnect(self):
        if self.socket:
            self.socket.close()

    def send(self, *commands):
        """As one batch, so the keeper does nothing else between them."""
        self.socket.sendall(p.encode(*commands))

    def renew(self, seconds=600, reconciled=True):
        self.send(p.Renew(p.lease_clock() + seconds, reconciled, {}))

    def order(self, command, key="1", **options):
        options = {
            "env": dict(os.environ),
            "cwd": str(self.folder),
            "log": str(self.folder / key),
            "log_limit_bytes": 2**20,
            "grace_seconds": 0.2,
            **options,
        }
        command = ["sh", "-c", command] if isinstance(command, str) else command
        return p.Spawn(key=key, command=command, **options)

    def spawn(self, command, key="1", **options):
        self.send(self.order(command, key, **options))

    def expect(self, kind, key=None):
        while True:
            for event in self.events:
                if isinstance(event, kind) and key in (None, getattr(event, "key", None)):
                    self.events.remove(event)
                    return event
            data = self.socket.recv(2**20)
            assert data, "the keeper hung up"
            self.events += self.decoder.feed(data)

    def run(self, command, key="1", **options):
        self.spawn(command, key, **options)
        return self.expect(p.Exited, key)


@contextlib.contextmanager
def driven(folder, isolation="none", launcher=()):
    driver = Driver(folder, isolation)
    driver.launcher = [*launcher, *driver.launcher]
    try:
        driver.greeting = driver.start()
        yield driver
    finally:
        driver.process.terminate()
        driver.process.wait()
        driver.disconnect()
        cgroups.clear(folder)
