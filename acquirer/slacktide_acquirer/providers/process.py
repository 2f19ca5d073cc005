"""This provider runs agents as local processes. A node exists for as long as its files do."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from slacktide._formats.units import format_cores
from slacktide._host import processes
from slacktide_acquirer.config import NodeSettings, ProcessTable
from slacktide_acquirer.events import Listing
from slacktide_acquirer.providers import JOIN_VARIABLE, agent_flags, last_words

_LOG = "agent.log"
_LOG_TAIL_BYTES = 8_192


class ProcessProvider:
    def __init__(self, table: ProcessTable, node: NodeSettings, folder: Path, config: Path) -> None:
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
        # Or each node would give out the same GPUs. A later flag overrides this.
        flags += ["--resource=gpu=0"]
        flags += [*self._table.agent_args, *agent_flags(name, node), f"--work-dir={folder}"]
        self._children[name] = processes.start(
            ["agent", *flags], {JOIN_VARIABLE: invite}, folder / _LOG
        )

    def delete(self, name: str) -> None:
        folder = self._folder / name
        processes.stop_nodes(processes.among(_agents().get(folder, [])), [folder])
        if child := self._children.pop(name, None):
            child.kill()
            child.wait()
        _remove(folder)

    def list(self) -> Listing:
        folders = set(self._folder.glob("*"))
        for remains in (deleted := set(filter(_holds_only_folders, folders))):
            _remove(remains)
        names = frozenset(folder.name for folder in folders - deleted)
        running = _agents()
        stopped = {}
        for name in names:
            child = self._children.get(name)
            folder = self._folder / name
            if child.poll() is not None if child else folder not in running:
                stopped[name] = last_words(_tail(folder / _LOG))
        return Listing(names, stopped)


def _remove(folder: Path) -> None:
    _remove_contents(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_contents(folder: Path) -> None:
    """A task that has moved to another node has mounts on the folders that it locks. Those stay."""
    for path in list(folder.glob("*")):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as opened:
            if path.is_symlink() or not path.is_dir():
                path.unlink()
                continue
            opened.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _remove_contents(path)
            else:
                shutil.rmtree(path)


def _holds_only_folders(folder: Path) -> bool:
    """It is what was left of a node. One that exists has its file of cores, or nothing yet."""
    return {path.is_dir() for path in folder.glob("*")} == {True}


def _agents() -> dict[Path, list[int]]:
    """Their pids, by the folder that is their last argument."""
    found: dict[Path, list[int]] = {}
    for pid, words in processes.command_lines():
        if words[1:5] == [*processes.LAUNCHER, "agent"]:
            found.setdefault(Path(words[-1].removeprefix("--work-dir=")), []).append(pid)
    return found


def _tail(log: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return file.read()
    return b""
