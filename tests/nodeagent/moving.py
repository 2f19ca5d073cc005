"""Real keepers that pass a task of an ordinary account between them, with the real CRIU."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from slacktide_nodeagent.keeper import protocol as p
from tests import cgroups
from tests.harness import eventually

# Nothing else on the machine uses these.
ACCOUNT = {"uid": 61234, "gid": 61234, "groups": [61235]}
COUNT = "for ((i = 0; ; i++)); do echo $i; read -t 0.01 <> <(:); done"
needs_criu = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("criu"), reason="needs root and CRIU: see .ci/run"
)


@contextlib.contextmanager
def open_folder():
    """Other accounts cannot enter pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_the_user(*command):
    ids = {"user": ACCOUNT["uid"], "group": ACCOUNT["gid"], "extra_groups": ACCOUNT["groups"]}
    return subprocess.run(command, cwd="/", check=False, capture_output=True, text=True, **ids)


class Traveller:
    """A task. Each of its attempts has a new scratch folder, and the last one's is removed."""

    def __init__(self, keeper, script=COUNT, first=None, **options):
        self.keeper, self.options = keeper, ACCOUNT | options
        self.number = self.dumps = 0
        self.logs = []
        self._next_attempt(first)
        self.scratch.mkdir(0o700)
        os.chown(self.scratch, ACCOUNT["uid"], ACCOUNT["gid"])
        self._spawn(["bash", "-c", script], cwd=str(self.scratch), env={"PATH": "/usr/bin:/bin"})
        keeper.expect(p.Started, self.key)

    def output(self):
        return b"".join(log.read_bytes() for log in self.logs if log.exists())

    def wait_for(self, text):
        eventually(lambda: text in self.output())
        return self

    def processes(self):
        found = []
        for process in self.keeper.task_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (process.uids().effective == ACCOUNT["uid"])
        return found

    def stands_still(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            live = [each for each in self.processes() if each.status() != psutil.STATUS_ZOMBIE]
            return live and all(map(cgroups.is_frozen, live))
        return False

    def counts_on(self):
        size = len(self.output())
        eventually(lambda: len(self.output()) > size + 8)
        numbers = self.output().split()
        return numbers == [b"%d" % number for number in range(len(numbers))]

    def order_dump(self, **fields):
        self.dumps += 1
        self.image = self.keeper.state / f"image-{self.dumps}"
        self.keeper.send(p.Dump(self.key, str(self.image), **fields))

    def dump(self, **fields):
        self.order_dump(**fields)
        return self.keeper.expect(p.Dumped, self.key)

    def stop(self):
        self.keeper.send(p.Stop(self.key, "stopped", receipt={"blob": "b"}))
        return self.keeper.expect(p.Exited, self.key)

    def save(self):
        dumped = self.dump()
        assert not dumped.failure, dumped.failure
        assert self.stop().receipt == {"blob": "b"}
        return dumped

    def restore(self, keeper=None, **options):
        old, self.keeper = self.scratch, keeper or self.keeper
        self._next_attempt()
        subprocess.run(["cp", "-a", old, self.scratch], check=True)
        shutil.rmtree(old.parent)
        self._spawn(["never-run"], image=str(self.image), **options)

    def move(self, keeper=None, **options):
        self.save()
        self.restore(keeper, **options)
        news = self.keeper.expect(p.Started | p.Exited, self.key)
        assert isinstance(news, p.Started), news
        shutil.rmtree(self.image)

    def _next_attempt(self, folder=None):
        self.number += 1
        self.key = str(self.number)
        self.scratch = (folder or self.keeper.folder) / f"node-{self.key}" / f"scratch-{self.key}"
        self.scratch.parent.mkdir(0o711)
        self.logs.append(self.keeper.folder / f"{self.key}.out")

    def _spawn(self, command, **options):
        folders = {"scratch": str(self.scratch)}
        self.keeper.spawn(command, self.key, folders=folders, **self.options | options)
