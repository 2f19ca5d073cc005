"""This says what a saved task needs of a node, and whether this node has it."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove, CriuOrder
from slacktide_nodeagent.keeper.rights import rights_of

# A larger file is data on shared storage, where its time of change is the same for all nodes.
_MOST_HASHED_BYTES = 256 * 2**20
# A program picks its code by these when it starts. Other flags differ between equal machines.
_INSTRUCTIONS = re.compile(
    r"(sse|ssse|avx|amx|fma|bmi|sha|xsave|3dnow).*|pni|f16c|v?aes|v?pclmulqdq|gfni|abm|adx|popcnt"
    r"|movbe|movdir.*|rdrand|rdseed|rdpid|rdtscp|rtm|cx16|lahf_lm|xop|tbm|fsgsbase|clwb|clflushopt"
    r"|serialize|waitpkg|ospke"
)


@dataclass(frozen=True)
class NodeNeeds:
    """A node can be asked about these before any of the image is sent to it."""

    machine: str
    page_bytes: int
    cpu_features: list[str]
    # The fingerprint of each mapped file that does not move with the task.
    files: dict[str, str]

    @staticmethod
    def here(paths: Iterable[str]) -> "NodeNeeds":
        prints = {path: _fingerprint(path) for path in paths}
        return NodeNeeds(os.uname().machine, os.sysconf("SC_PAGESIZE"), _cpu_features(), prints)

    def require(self, order: CriuOrder) -> None:
        with rights_of(order):
            if shortfall := self._shortfall():
                raise CannotMove(shortfall)

    def _shortfall(self) -> str:
        ours = NodeNeeds.here(self.files)
        if (ours.machine, ours.page_bytes) != (self.machine, self.page_bytes):
            return f"it ran on {self.machine} with pages of {self.page_bytes} bytes"
        if lacking := sorted({*self.cpu_features} - {*ours.cpu_features}):
            return f"this node's CPU lacks {', '.join(lacking)}"
        for path, wanted in self.files.items():
            if (found := ours.files[path]) != wanted:
                return f"the file {path} is {'not the same' if found else 'missing'} on this node"
        return ""


def mapped_files(pids: Iterable[int]) -> set[str]:
    """A deleted file is left out, since CRIU puts it in the image."""
    lines = os.fsdecode(b"".join(Path(f"/proc/{pid}/maps").read_bytes() for pid in pids)).split(
        "\n"
    )
    names = {"".join(line.split(maxsplit=5)[5:]) for line in lines}
    return {name for name in names if name.startswith("/") and not name.endswith(" (deleted)")}


def _cpu_features() -> list[str]:
    found = re.search(r"^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    if not found:
        return []
    # Arm lists only what a program may use.
    return sorted(f for f in found[2].split() if found[1] != "flags" or _INSTRUCTIONS.fullmatch(f))


def _fingerprint(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            facts = os.fstat(file.fileno())
            if not stat.S_ISREG(facts.st_mode) or facts.st_size > _MOST_HASHED_BYTES:
                return f"{facts.st_mode:o} {facts.st_size} {int(facts.st_mtime)}"
            return f"{facts.st_mode:o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError:
        return ""
