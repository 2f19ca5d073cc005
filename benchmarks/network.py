"""Hosts on one private network, whose links can be cut and whose power can be pulled.

It needs root, iproute2 and nftables. `enclose` comes first, so that nothing is made outside the
benchmark's own namespaces, no packet can leave them, and every process ends with the benchmark.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

HUB = "10.78.0.1"
_ENCLOSED = "BENCHMARK_IS_ENCLOSED"
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def why_impossible() -> str:
    if os.geteuid() != 0:
        return "needs root"
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"needs iproute2, nftables and util-linux: there is no {', '.join(missing)}"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return f"cannot make namespaces: {trial.stderr}" if trial.returncode else ""


def enclose() -> None:
    """Start this program again in namespaces of its own, where it is the hub of the network."""
    if not os.environ.pop(_ENCLOSED, None):
        if reason := why_impossible():
            sys.exit(f"This benchmark {reason}")
        # A shell as process 1 reaps orphans.
        init = ["bash", "-c", '"$@"; exit $?', "init"]
        os.execvpe(_UNSHARE[0], [*_UNSHARE, *init, *sys.orig_argv], {**os.environ, _ENCLOSED: "1"})
    _ip("link set lo up", "link add hub type bridge", f"address add {HUB}/24 dev hub")
    _ip("link set hub up")


class Host:
    """A network namespace. It shares the hub's files and sees its processes."""

    def __init__(self, number: int) -> None:
        self.address = f"10.78.0.{number + 10}"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout
        self._holder.stdout.readline()
        self._namespace = Path(f"/proc/{self._holder.pid}/ns/net")
        # Put this before a command to run it on the host. The command keeps the process id.
        self.launcher = ["nsenter", f"--net={self._namespace}"]
        _ip(
            f"link add to-{number} type veth peer name eth0 netns {self._holder.pid}",
            f"link set to-{number} master hub up",
        )
        _ip(
            "link set lo up",
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            launcher=self.launcher,
        )

    def cut(self, *, inward: bool = True, outward: bool = True, peer: str = "0.0.0.0/0") -> None:
        """Drop packets without a word, as a failed switch does."""
        rules = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} {peer} drop; }}"
            for wanted, hook, match in (
                (inward, "input", "iifname eth0 ip saddr"),
                (outward, "output", "oifname eth0 ip daddr"),
            )
            if wanted
        ]
        self._nft("\n".join(["table ip cut {", *rules, "}"]))

    def mend(self) -> None:
        self._nft("flush ruleset")

    def processes(self) -> list[psutil.Process]:
        """The live ones on this host."""
        here, found = self._namespace.readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == here:
                    found.append(process)
        return [process for process in found if process.pid != self._holder.pid]

    def pull_the_plug(self) -> None:
        """All stop before any dies, so that none sees another's end."""
        for strike in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    strike(process)

    def _nft(self, script: str) -> None:
        subprocess.run([*self.launcher, "nft", "-f", "-"], input=script, text=True, check=True)


def _ip(*lines: str, launcher: list[str] | None = None) -> None:
    script = "\n".join(lines) + "\n"
    subprocess.run([*(launcher or ()), "ip", "-batch", "-"], input=script, text=True, check=True)
