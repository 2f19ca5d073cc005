"""These are the orders that a helper takes, and the refusal that it may answer with."""

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any

HELPER_COMMAND = [sys.executable, "-P", "-X", "utf8", "-m", __package__]


class CannotMove(Exception):
    """A save or restore did not happen. The message gives the cause in plain words."""


class CriuInterrupted(CannotMove):
    """CRIU was killed while it held the task, which may be damaged and must start over."""


@dataclass(frozen=True, kw_only=True)
class CriuOrder:
    """Every order names the task's account, and says how long it may take."""

    uid: int
    gid: int
    groups: list[int]
    timeout_seconds: float


@dataclass(frozen=True, kw_only=True)
class DumpOrder(CriuOrder):
    """This order saves a task in a new folder, and leaves it stopped by SIGSTOP."""

    image: str
    # The task's command, by the pid that the keeper sees.
    pid: int
    # The keeper's children that belong to the task.
    roots: list[int]
    # The folder of the task's cgroup in the hierarchy that freezes, if it has one.
    cgroup: str = ""
    # The inodes of the pipes that the keeper reads: standard output, and then standard error.
    pipes: list[int] = field(default_factory=list)
    # The folders that move with the task, by a name such as "scratch", as the task sees them.
    folders: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RestoreOrder(CriuOrder):
    """This order brings a task back from an image, and leaves it stopped by SIGSTOP."""

    image: str
    # The files through which the task enters its cgroup. The helper stays outside.
    entrances: list[str] = field(default_factory=list)
    # Where this node keeps each of the task's folders.
    folders: dict[str, str] = field(default_factory=dict)


def order_line(uid: int | None, gid: int | None, groups: list[int], **fields: Any) -> bytes:
    """With no uid, the account is the caller's own."""
    if uid is None:
        uid, gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    return json.dumps({"uid": uid, "gid": gid, "groups": groups, **fields}).encode() + b"\n"
