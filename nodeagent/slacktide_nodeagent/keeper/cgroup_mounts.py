"""Where this process's own cgroups are, under cgroups v1, v2 or both."""

import os
import re
from collections.abc import Iterator

from slacktide_nodeagent.keeper import procfs

# The v2 tree has no controller's name in /proc/self/cgroup.
UNIFIED = ""


def lineage(controller: str, root: str = "/") -> list[str]:
    """The folders from our own cgroup up to the highest that can be seen."""
    for line in _lines(root, "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        # Two dots lead out of our cgroup namespace, and so out of every mount.
        if controller not in controllers.split(",") or ".." in group.split("/"):
            continue
        for shown, mount_point in _mounts(controller, root):
            if f"{group}/".startswith(os.path.join(shown, "")):
                names = list(filter(None, group.removeprefix(shown).split("/")))
                return [os.path.join(mount_point, *names[:n]) for n in range(len(names), -1, -1)]
    return []


def _mounts(controller: str, root: str) -> Iterator[tuple[str, str]]:
    """Which cgroup each mount shows, and where. In a container that is not the tree's root."""
    for line in _lines(root, "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if (kind, controller) == ("cgroup2", UNIFIED) or (
            kind == "cgroup" and controller in options.split(",")
        ):
            shown, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield shown, os.path.join(root, mount_point.lstrip("/"))


def _lines(root: str, path: str) -> list[str]:
    """Only a line feed ends one. Any user can mount something whose name has a carriage return."""
    return list(filter(None, os.fsdecode(procfs.read(os.path.join(root, path))).split("\n")))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
