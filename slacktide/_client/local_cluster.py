"""Runs a server and its agents on this machine, as background processes that share one home."""

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from slacktide._client.client import Client
from slacktide._formats.units import format_cores
from slacktide._host import processes
from slacktide._host.home import make_private_folder, write_private
from slacktide._host.processes import Process
from slacktide.errors import InvalidInput, Refused, SlacktideError
from slacktide.results import NodeState

SERVER = "server"

_START_SECONDS = 120
_POLL_SECONDS = 0.03
_MAX_OLD_LOG_BYTES = 10 * 2**20
_JOINED = (NodeState.READY, NodeState.DRAINING, NodeState.DRAINED, NodeState.QUARANTINED)


@dataclass(frozen=True, slots=True)
class Daemon:
    process: Process
    arguments: list[str]


def ignore_other_clusters() -> None:
    """Or this process and the agents that it starts would follow these variables elsewhere."""
    for variable in ("SLACKTIDE_SERVER", "SLACKTIDE_JOIN"):
        os.environ.pop(variable, None)


class LocalCluster:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "local"
        self._record = self.folder / "processes.json"
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._log_starts: dict[str, int] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes a second `up` or `down` wait its turn."""
        make_private_folder(self.home)
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def daemons(self) -> dict[str, Daemon]:
        """Those that were started and not stopped, dead or alive, by node name or SERVER."""
        try:
            return msgspec.json.decode(self._record.read_bytes(), type=dict[str, Daemon])
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError:
            raise Refused(
                f"{self._record} is damaged: stop the daemons by hand, and remove it"
            ) from None

    def cores_file(self, node: str) -> Path:
        return self.home / f"{node}.cores"

    def log_file(self, daemon: str) -> Path:
        return self.folder / f"{daemon}.log"

    def set_cores(self, node: str, millicores: int) -> None:
        write_private(self.cores_file(node), f"{format_cores(millicores)}\n".encode())

    def start(
        self,
        millicores: Mapping[str, int],
        config: Path | None = None,
        *,
        temporary: bool = False,
        isolation: str | None = None,
    ) -> None:
        """Start the server and these nodes. A `temporary` cluster ends when this process does."""
        flags = ["--config", str(config.absolute())] if config else []
        flags += ["--parent-pid", str(os.getpid())] if temporary else []
        commands = {SERVER: ["server", *(["--listen", "127.0.0.1:0"] if temporary else []), *flags]}
        flags += ["--isolation", isolation] if isolation else []
        for node, amount in millicores.items():
            self.set_cores(node, amount)
            places = ["--cores-file", self.cores_file(node), "--work-dir", self.folder / node]
            commands[node] = ["agent", "--name", node, *map(str, places), *flags]
            # Only the first has the machine's GPUs, or each would give out the same ones.
            commands[node] += [] if node == next(iter(millicores)) else ["--resource=gpu=0"]
        try:
            self._launch(commands)
        except BaseException:
            self.stop()
            raise

    def revive(self) -> list[str]:
        """Start again the daemons that have died. Their tasks have gone on meanwhile."""
        daemons = self.daemons().items()
        dead = {name: daemon.arguments for name, daemon in daemons if not daemon.process.alive}
        self._launch(dead)
        return list(dead)

    def stop(self) -> None:
        """Stop the daemons, and whatever they started."""
        nodes = {name: daemon.process for name, daemon in self.daemons().items()}
        server = nodes.pop(SERVER, None)
        # Agents go first, so that the server hears that their tasks have stopped.
        processes.stop_nodes(list(nodes.values()), (self.folder / node for node in nodes))
        processes.stop([server] if server else [], signal.SIGTERM)
        while self._children:
            child = self._children.popitem()[1]
            child.kill()
            child.wait()
        self._record.unlink(missing_ok=True)

    def _launch(self, commands: Mapping[str, Sequence[str]]) -> None:
        if SERVER in commands:
            self._spawn(SERVER, commands[SERVER])
            self._wait_until(lambda: "serving" in self._new_log(SERVER), SERVER)
        nodes = [name for name in commands if name != SERVER]
        for node in nodes:
            self._spawn(node, commands[node])
        with Client(home=self.home) as client:
            for node in nodes:
                self._wait_until(partial(_has_joined, client, node), node)

    def _spawn(self, name: str, arguments: Sequence[str]) -> None:
        path = self.log_file(name)
        if path.exists() and path.stat().st_size > _MAX_OLD_LOG_BYTES:
            path.replace(f"{path}.1")
        path.touch()
        self._log_starts[name] = path.stat().st_size
        env = {"SLACKTIDE_HOME": str(self.home)}
        if name == SERVER and os.environ.get("SLACKTIDE_LOG_LEVEL", "").lower() != "debug":
            # Its log says when it is ready.
            env["SLACKTIDE_LOG_LEVEL"] = "info"
        self._children[name] = child = processes.start(arguments, env, path)
        if process := Process.find(child.pid):
            daemons = {**self.daemons(), name: Daemon(process, list(arguments))}
            write_private(self._record, msgspec.json.encode(daemons))

    def _wait_until(self, ready: Callable[[], bool], awaited: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise self._failure(name, child.returncode)
            if ready():
                return
            if time.monotonic() > deadline:
                raise Refused(f"{awaited} was not ready in time: see {self.log_file(awaited)}")
            time.sleep(_POLL_SECONDS)

    def _new_log(self, name: str) -> str:
        with self.log_file(name).open("rb") as log:
            log.seek(self._log_starts[name])
            return log.read().decode(errors="replace")

    def _failure(self, name: str, code: int) -> SlacktideError:
        lines = self._new_log(name).splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        cause = (errors or lines or [f"it exited with code {code}"])[-1]
        who = "the server" if name == SERVER else f"the agent of {name}"
        return (InvalidInput if code == 2 else Refused)(f"{who} did not start: {cause}")


def _has_joined(client: Client, name: str) -> bool:
    return any(node.name == name and node.state in _JOINED for node in client.nodes())
