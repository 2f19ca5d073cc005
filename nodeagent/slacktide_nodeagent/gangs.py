"""This module prepares the variables and files of a member of a task that spans nodes."""

import os
import stat
from dataclasses import replace
from pathlib import Path

from slacktide._protocol.messages import Launch
from slacktide_nodeagent.launchers import launcher_variables

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def prepare_member(launch: Launch, folder: str, checkpoint: str) -> Launch:
    """Write its host file in `folder`, and return the launch with the gang's variables."""
    hostfile = Path(folder, "hostfile")
    slots = max(launch.template.millicores // 1000, 1)
    # This is the one form that both Open MPI and MPICH read.
    with hostfile.open("x") as file:
        os.fchmod(file.fileno(), 0o644)
        file.writelines(f"{name}\n" * slots for name, _ in launch.hosts)
    if launch.member and checkpoint:
        _make_read_only(checkpoint)
    return replace(launch, env={**gang_variables(launch, str(hostfile)), **launch.env})


def gang_variables(launch: Launch, hostfile: str) -> dict[str, str]:
    launchers = launcher_variables([address for _, address in launch.hosts], hostfile)
    return {
        # Those of --env stay.
        **{name: value for name, value in launchers.items() if name not in launch.stage.env},
        "SLACKTIDE_NODES": ",".join(name for name, _ in launch.hosts),
        "SLACKTIDE_ADDRESSES": ",".join(address for _, address in launch.hosts),
        "SLACKTIDE_NODE_RANK": str(launch.member),
        "SLACKTIDE_HOSTFILE": hostfile,
    }


def _make_read_only(folder: str) -> None:
    """Only the first member's folder is saved, so a write to a peer's copy must fail aloud."""
    for _, _, names, parent in os.fwalk(folder):
        for name in names:
            if stat.S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
                file = os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
                try:
                    _forbid_writing(file)
                finally:
                    os.close(file)
        _forbid_writing(parent)


def _forbid_writing(descriptor: int) -> None:
    os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) & ~_WRITABLE)
