"""A helper is a process of the agent's that touches a user's files with that user's rights."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

_FOR_THE_INTERPRETER = ("PYTHON", "LD_LIBRARY_PATH")


def helper_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-X", "utf8", "-m", f"slacktide_nodeagent.{module}"]


def helper_environment() -> dict[str, str]:
    """All that a helper gets of the agent's: what Python may need."""
    return {key: value for key, value in os.environ.items() if key.startswith(_FOR_THE_INTERPRETER)}


def start_helper(module: str, channel: socket.socket, umask: int = -1) -> subprocess.Popen[bytes]:
    """`channel` becomes its standard input and output, and is closed here."""
    with channel:
        # With no `user`, this is a vfork, which is safe beside gRPC's threads.
        return subprocess.Popen(
            helper_command(module),
            stdin=channel.fileno(),
            stdout=channel.fileno(),
            stderr=subprocess.DEVNULL,
            env=helper_environment(),
            start_new_session=True,
            umask=umask,
        )


def become(account: Mapping[str, Any] | None) -> None:
    """A helper calls this with the fields of an `Account`. With None, it keeps the agent's."""
    if account:
        os.setgroups(account["groups"])
        os.setgid(account["gid"])
        os.setuid(account["uid"])
