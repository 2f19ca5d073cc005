"""Agents as processes on this machine. A node exists for as long as its folder does."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from acquirer.config import NodeTable, ProcessTable
from acquirer.events import Listing
from acquirer.providers import JOIN_VARIABLE, ProviderError, agent_flags, last_words
from slacktide._processes import Process, survivors
from slacktide._units import format_cores

_LOG = "agent.log"
_LOG_TAIL_BYTES = 8_192
_STOP_SECONDS = 20


class ProcessProvider:
    def __init__(self, table: ProcessTable, node: NodeTable, folder: Path, config: Path) -> None:
        self._table = table
        self._node = node
        self._folder = folder.resolve()
        self._config = config
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def create(self, name: str, invite: str) -> None:
        folder, node = self._folder / name, self._node
        folder.mkdir(parents=True)
        (folder / "cores").write_text(f"{format_cores(node.cores or 0)}\n")
        flags = [f"--config={self._config}", f"--cores-file={folder / 'cores'}"]
        flags += [f"--memory={node.memory}B"] if node.memory else []
        flags += [*self._table.agent_args, *agent_flags(name, node), f"--work-dir={folder}"]
        with (folder / _LOG).open("ab") as log:
            self._children[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "slacktide", "agent", *flags],
                env={**os.environ, JOIN_VARIABLE: invite},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def delete(self, name: str) -> None:
        folder = self._folder / name
        # The keeper outlives an agent that was killed, and takes its tasks with it when asked.
        for last_word, polite in (
            (f"--work-dir={folder}", signal.SIGQUIT),
            (str(folder / "agent-state"), signal.SIGTERM),
        ):
            _stop(_ours().get(last_word, []), polite)
        if child := self._children.pop(name, None):
            child.kill()
            child.wait()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)

    def list(self) -> Listing:
        names = frozenset(folder.name for folder in self._folder.glob("*"))
        running = _ours()
        stopped = {}
        for name in names:
            child = self._children.get(name)
            folder = self._folder / name
            if child.poll() is not None if child else f"--work-dir={folder}" not in running:
                stopped[name] = last_words(_tail(folder / _LOG))
        return Listing(names, stopped)


def _ours() -> dict[str, list[psutil.Process]]:
    """Agents and keepers by their last argument. A stored pid could come to mean a stranger."""
    found: dict[str, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            words = (process := psutil.Process(pid)).cmdline()
            is_agent = words[1:5] == ["-P", "-m", "slacktide", "agent"]
            if is_agent or words[-2:-1] == ["nodeagent.keeper"]:
                found.setdefault(words[-1], []).append(process)
    return found


def _stop(processes: list[psutil.Process], polite: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            known = Process.find(process.pid)
            process.send_signal(polite)
            process.resume()
            if known and survivors([known], _STOP_SECONDS):
                for doomed in (*process.children(recursive=True), process):
                    doomed.kill()
                if survivors([known], _STOP_SECONDS):
                    raise ProviderError(f"process {process.pid} will not end, even when killed")


def _tail(log: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return file.read()
    return b""
