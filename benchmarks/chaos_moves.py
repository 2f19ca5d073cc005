"""The chaos run's tasks that move, and the faults that are aimed at their moves."""

import contextlib
import random
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.network import Host
from benchmarks.witness import Witness
from slacktide.errors import Unreachable
from tests.harness import LiveCluster, eventually

# Each is seen from outside: by a process, or by a file in the store.
STEPS = ("dump", "upload", "hand-over", "download", "restore")
_WAYS: Sequence[dict[str, Any]] = (
    {"checkpoint": "process"},
    {"checkpoint": "process", "at_most_once": True},
    {"checkpoint": "self"},
)
NAME = "movable"
_TASKS_PER_JOB, _TASK_SECONDS = 3, 5
_ROOMY, _FULL = "size=8g", "size=256m"
# A word in the command of each.
_OF_CRIU, _COPIER = "--leave-stopped", "slacktide_nodeagent.store.folder_process"


class Moves:
    def __init__(self, cluster: LiveCluster, hosts: Mapping[str, Host]) -> None:
        self._cluster, self._hosts = cluster, hosts
        self._store = cluster.home / "state" / "store"

    @contextlib.contextmanager
    def store_on_its_own_disk(self) -> Iterator[None]:
        for folder in (self._cluster.home, self._store.parent, self._store):
            folder.mkdir(0o700)
        mount = ["mount", "-t", "tmpfs", "-o", f"{_ROOMY},mode=700", "store", str(self._store)]
        subprocess.run(mount, check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self._store], check=True)

    @staticmethod
    def job(witness: Witness, number: int) -> dict[str, Any] | None:
        """What to submit beside the job of this number, if anything."""
        if number % 5 >= len(_WAYS):
            return None
        command = witness.command(_TASK_SECONDS)
        array = f"1-{_TASKS_PER_JOB}"
        return {"command": command, "array": array, "name": NAME, "priority": 5} | _WAYS[number % 5]

    def keep_draining(self, over: threading.Event, dice: random.Random) -> None:
        """A drain with no deadline moves the tasks that can move, and leaves the others."""
        client = self._cluster.client
        while not over.wait(0.2):
            node = dice.choice(list(self._hosts))
            with contextlib.suppress(Unreachable):
                jobs = (client.job(j.id) for j in client.jobs(state=["running"]) if j.name == NAME)
                tasks = [task for job in jobs for task in job.tasks() if task.state == "running"]
                if not tasks:
                    continue
                client.drain(node := dice.choice(tasks).node or node)
            over.wait(dice.uniform(0.2, 1))
            while True:
                with contextlib.suppress(Unreachable):
                    client.undrain(node)
                    break

    def await_step(
        self, step: str, hosts: Sequence[str], seconds: float, over: threading.Event
    ) -> str:
        """Returns the step if a move comes to it in time, on one of these hosts."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not over.wait(0.02):
            if step and any(self._is_at(step, host) for host in hosts):
                return step
        return ""

    def criu(self, host: str) -> list[psutil.Process]:
        return self._processes(host, _OF_CRIU)

    def fill_store(self, seconds: float) -> None:
        """The server keeps 1 GiB of its disk free, so this leaves no room."""
        subprocess.run(["mount", "-o", f"remount,{_FULL}", self._store], check=False)
        time.sleep(seconds)
        subprocess.run(["mount", "-o", f"remount,{_ROOMY}", self._store], check=True)

    def damage_images(self, dice: random.Random) -> None:
        for path in self._stored():
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                if size := file.seek(0, 2):
                    file.seek(place := dice.randrange(size))
                    byte = file.read(1)[0]
                    file.seek(place)
                    file.write(bytes([byte ^ 1]))

    def images_left(self) -> list[object]:
        """Those that stay in the store or on a node, once every job has ended."""

        def left() -> list[object]:
            return [*self._stored(), *(path for host in self._hosts for path in self._images(host))]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not left(), 15)
        return left()

    def _is_at(self, step: str, host: str) -> bool:
        if step == "hand-over":
            return bool(self._stored()) and not any(map(self._images, self._hosts))
        if not (images := self._images(host)):
            return False
        # The copier starts along with the dump, and waits for it.
        if step == "upload" and not any(any(i.glob("image/manifest.json")) for i in images):
            return False
        # A dump lies one folder deeper than a download.
        if any((image / "image").exists() == (step in ("dump", "upload")) for image in images):
            return bool(self._processes(host, _OF_CRIU if step in ("dump", "restore") else _COPIER))
        return False

    def _stored(self) -> list[Path]:
        return list(self._store.glob("slacktide-*/checkpoint-*"))

    def _images(self, host: str) -> list[Path]:
        return list((self._cluster.folder / host).glob("agent-state/images/*"))

    def _processes(self, host: str, word: str) -> list[psutil.Process]:
        found = []
        for process in self._hosts[host].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in process.cmdline():
                    found.append(process)
        return found
