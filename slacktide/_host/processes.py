"""Starts, finds and stops the daemons of this machine, and never a stranger with the same pid."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from slacktide.errors import Refused

# What follows the interpreter in a daemon's command line.
LAUNCHER = ["-P", "-m", "slacktide"]

_POLL_SECONDS = 0.02
_STOP_SECONDS = 30
_KILL_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Process:
    """This names one process, and never a later one that gets its pid."""

    pid: int
    # Clock ticks since boot. psutil's start time would move whenever the wall clock is set.
    started: int
    boot_id: str

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """None once it has exited, whether or not it has been reaped."""
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if state in b"ZX" else cls(pid, int(fields[18]), boot_id)

    @property
    def alive(self) -> bool:
        return Process.find(self.pid) == self

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)


def start(arguments: Sequence[str], env: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    """A `slacktide` command that outlives this process and its terminal. `env` adds to ours."""
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, *LAUNCHER, *arguments],
            env={**os.environ, **env},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def command_lines() -> Iterator[tuple[int, list[str]]]:
    # Not process_iter, whose objects all threads share.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            yield pid, psutil.Process(pid).cmdline()


def among(pids: Iterable[int]) -> list[Process]:
    return list(filter(None, map(Process.find, pids)))


def keeper_folder(command_line: Sequence[str]) -> str | None:
    """None if it is no keeper's. One of 0.1.0, whose module has no prefix, outlives an upgrade."""
    is_keeper = len(command_line) > 1 and command_line[-2].endswith("nodeagent.keeper")
    return command_line[-1] if is_keeper else None


def stop_nodes(agents: Sequence[Process], work_dirs: Iterable[Path]) -> None:
    """With their tasks. A keeper outlives an agent that was killed, and is known by its folder."""
    # An agent that is still saving is killed alone, since only its keeper can end frozen tasks.
    stop(agents, signal.SIGQUIT, descendants=False)
    folders = {folder.resolve() for folder in work_dirs}
    keepers = among(
        pid
        for pid, words in command_lines()
        if (folder := keeper_folder(words)) and Path(os.path.realpath(folder)).parent in folders
    )
    stop(keepers, signal.SIGTERM)


def stop(processes: Sequence[Process], polite_signal: int, *, descendants: bool = True) -> None:
    """Ask, and then insist. Those that have to be killed take their `descendants` with them."""
    for process in processes:
        process.signal(polite_signal)
        process.signal(signal.SIGCONT)
    stubborn = survivors(processes, _STOP_SECONDS)
    doomed = list(stubborn)
    for process in stubborn if descendants else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += among(c.pid for c in psutil.Process(process.pid).children(recursive=True))
    for process in doomed:
        process.signal(signal.SIGKILL)
    if left := survivors(doomed, _KILL_SECONDS):
        raise Refused(f"process {left[0].pid} will not end, even when killed: try again later")


def survivors(processes: Iterable[Process], seconds: float) -> list[Process]:
    """Wait for processes to exit, and return those that have not in time."""
    deadline = time.monotonic() + seconds
    left = list(processes)
    while (left := [process for process in left if process.alive]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return left
