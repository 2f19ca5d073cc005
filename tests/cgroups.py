"""Cgroups as tests see them, and the removal of those that killed keepers leave."""

import contextlib
import os
import subprocess
import time
import uuid
from pathlib import Path

import psutil
import pytest

from slacktide_nodeagent.keeper import cgroup_mounts, cgroup_pool, delegation, lockfile, procfs


def clear(folder):
    """Kill the tasks of the keepers below `folder`. SIGKILL alone leaves those that v1 froze."""
    for parent, _, names in os.walk(folder):
        if "keeper.lock" in names and (record := lockfile.read(f"{parent}/keeper.lock")):
            cgroup_pool.destroy(record[1])


def remove_abandoned():
    for found in delegation.candidates():
        cgroup_pool.remove_abandoned(found.parent.folders)


def recorded(state):
    """Those of a keeper's cgroups that exist."""
    return list(filter(os.path.exists, lockfile.read(f"{state}/keeper.lock")[1]))


def folder_of(process, controller):
    """Its cgroup in that v1 hierarchy, or in v2 for the empty name."""
    lineage = cgroup_mounts.lineage(controller)
    if lineage:
        own, its = (_group(pid, controller) for pid in (os.getpid(), process.pid))
        return its and Path(os.path.normpath(f"{lineage[0]}/{os.path.relpath(its, own)}"))
    return None


def is_frozen(process):
    """By SIGSTOP, or by a cgroup of either version."""
    return (
        process.status() == psutil.STATUS_STOPPED
        or b"FROZEN" in procfs.read(f"{folder_of(process, 'freezer')}/freezer.state")
        or b"frozen 1" in procfs.read(f"{folder_of(process, '')}/cgroup.events")
    )


def require(version):
    """Skip unless this process may make cgroups of that version."""
    for found in delegation.candidates():
        trial = found.parent.child(f"test-{uuid.uuid4().hex}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as made:
            made.callback(trial.remove)
            if trial.version == version:
                trial.create()
                return found
    pytest.skip(f"needs the right to make cgroups in {version}")


@contextlib.contextmanager
def node_of_its_own():
    """A cgroup to run a whole agent in. Yields it, and what goes before the agent's command."""
    if best() == "none" or (found := require(best())).shortfall:
        pytest.skip("needs the right to make cgroups with the cpu and memory controllers")
    node = found.parent.child(f"test-{uuid.uuid4().hex}")
    leaf = node.child(delegation.LEAF)
    try:
        node.create()
        node.make_room_for_children()
        leaf.create()
        enter = "".join(f"echo 0 > {entrance} && " for entrance in leaf.entrances())
        yield node, ["sh", "-c", f'{enter}exec "$@"', "-"]
    finally:
        while not node.remove():
            node.kill()
            time.sleep(0.02)


def best():
    """The isolation that an agent started here has by default."""
    for found in delegation.candidates():
        if all(os.access(folder, os.W_OK) for folder in found.parent.folders):
            return found.parent.version
    return "none"


def launcher(version):
    """What goes before a command so that `version` is the one that it uses."""
    if version in ("none", best()):
        return []
    require(version)
    kind = "cgroup" if version == "cgroup-v2" else "cgroup2"
    # CRIU cannot save a task with a file that was opened in another mount namespace.
    script = f'umount -a -n -t {kind} && exec "$@" </dev/null'
    hide = ["unshare", "--mount", "sh", "-c", script, "-"]
    if subprocess.run([*hide, "true"], check=False, capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to hide the other version of cgroups")
    return hide


def _group(pid, controller):
    for line in procfs.read(f"/proc/{pid}/cgroup").decode().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            return group
    return None
