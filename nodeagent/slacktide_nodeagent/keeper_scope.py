"""Finds out which cgroups a new keeper can have, and how to ask systemd for better ones.

In cgroup v2 only a cgroup with no process of its own can pass on controllers. A login session or a
terminal has other processes, and systemd needs a service's cgroup to start the next agent in. So
the keeper gets a delegated scope beside the agent's unit. Nothing here changes anything.
"""

import os
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from slacktide_nodeagent.keeper import cgroup_mounts, delegation, procfs
from slacktide_nodeagent.keeper.cgroup import V2_CONTROLLERS

_SYSTEMCTL_SECONDS = 30
# What each file holds when it sets no limit, as does one that is absent.
_UNLIMITED = {
    "cpu.max": "max",
    "cpu.idle": "0",
    "cpuset.cpus": "",
    "io.max": "",
    "memory.high": "max",
    "memory.max": "max",
}
_USUAL_WEIGHT = 100
# These restrictions of a unit show in no file.
_UNRESTRICTED = {"DevicePolicy": "auto", "DeviceAllow": "", "IPAddressDeny": ""}
_USE_THE_UNIT = "start the agent with the unit in deploy/systemd"


@dataclass(frozen=True)
class CgroupOutlook:
    """What the tasks of an agent would get, if it were started as this process was."""

    # cgroup-v2, cgroup-v1 or none.
    version: str
    # Those of cpu and memory that tasks would have.
    controllers: Sequence[str]
    # The step that would bring the others. It is empty if none is lacking.
    remedy: str = ""
    # What goes before the keeper's command.
    launcher: Sequence[str] = ()


class _NoScope(Exception):
    """The keeper must stay in the agent's cgroup. The message is the step that would mend that."""


def cgroup_outlook(root: str = "/") -> CgroupOutlook:
    """It may wait for an answer from systemd."""
    version, controllers = "none", list[str]()
    for found in delegation.candidates(root):
        if all(os.access(folder, os.W_OK) for folder in found.parent.folders):
            version, controllers = found.parent.version, list(found.parent.controllers)
            if not found.shortfall:
                return CgroupOutlook(version, controllers)
            break
    try:
        return _in_a_scope(root)
    except _NoScope as remedy:
        return CgroupOutlook(version, controllers, str(remedy))


def uncovered_limit(keeper_pid: int, root: str = "/") -> str:
    """A remark if the agent's unit has been given a limit since the keeper left it."""
    membership = os.fsdecode(procfs.read(os.path.join(root, f"proc/{keeper_pid}/cgroup")))
    group = membership.rpartition("0::")[2].strip()
    if delegation.SCOPE_PREFIX not in group:
        return ""
    lineage = cgroup_mounts.lineage(cgroup_mounts.UNIFIED, root)
    remedy = _limits_missed(lineage, lineage[-1] + group) if lineage else ""
    return remedy and f"the kernel does not hold tasks to the agent's limit: {remedy}"


def _in_a_scope(root: str) -> CgroupOutlook:
    lineage = cgroup_mounts.lineage(cgroup_mounts.UNIFIED, root)
    program = shutil.which("systemd-run")
    if not (lineage and program and os.path.isdir(os.path.join(root, "run/systemd/system"))):
        raise _NoScope(
            f"start the agent in a cgroup named {delegation.LEAF}, whose parent it may write "
            "and has the cpu and memory controllers enabled"
        )
    top, *below = reversed(lineage)
    if below and os.path.basename(below[-1]) == delegation.LEAF:
        below.pop()
    # A deeper cgroup is managed by something else, such as an outer scheduler, which must keep us.
    if not (below and below[-1].endswith((".scope", ".service")) and all(map(_is_unit, below))):
        raise _NoScope(_USE_THE_UNIT)
    unit, manager = below[-1], _manager(top, below)
    slices = list(takewhile(_is_slice, (each for each in below if each.startswith(f"{manager}/"))))
    parent = slices[-1] if slices else manager
    if remedy := _limits_missed(lineage, parent):
        raise _NoScope(remedy)

    flags = [] if manager == top else ["--user"]
    properties = ["Delegate=yes", "TasksMax=infinity"]
    of_a_user = any(os.path.basename(each).startswith("user@") for each in below[:-1])
    if of_a_user == bool(flags):
        properties += _ties(os.path.basename(unit), flags)
    flags += [f"--slice={os.path.basename(parent)}"] if slices else []
    flags += [f"--unit={delegation.SCOPE_PREFIX}{secrets.token_hex(4)}.scope"]
    flags += [f"--property={each}" for each in properties]
    options = "--scope", "--quiet", "--collect", "--no-ask-password"
    launcher = [program, *options, "--description=Slacktide keeper and tasks", *flags, "--"]

    offered = _read(manager, "cgroup.controllers").split()
    controllers = [name for name in V2_CONTROLLERS if name in offered]
    if not (lacking := " ".join(name for name in V2_CONTROLLERS if name not in offered)):
        remedy = ""
    elif set(lacking.split()) <= set(_read(top, "cgroup.controllers").split()):
        remedy = f"have root add Delegate={lacking} to user@.service, and log in again"
    else:
        remedy = f"boot with {lacking} enabled in cgroup v2"
    return CgroupOutlook("cgroup-v2", controllers, remedy, launcher)


def _manager(top: str, below: Sequence[str]) -> str:
    """The cgroup of the systemd that this account may ask for a scope."""
    if (uid := os.geteuid()) == 0:
        return top
    own_slice = f"{top}/user.slice/user-{uid}.slice"
    manager = f"{own_slice}/user@{uid}.service"
    if not (own_slice in below and os.path.isdir(manager) and os.environ.get("XDG_RUNTIME_DIR")):
        raise _NoScope(f"{_USE_THE_UNIT}, or from a login of this account's own")
    return manager


def _limits_missed(lineage: Sequence[str], destination: str) -> str:
    """The step that would bring `destination` under every limit of these cgroups, if it is not."""
    for folder in lineage:
        if f"{destination}/".startswith(f"{folder}/"):
            continue
        limits = [
            file
            for file, unlimited in _UNLIMITED.items()
            if _read(folder, file).partition(" ")[0] not in ("", unlimited)
        ]
        if int(_read(folder, "cpu.weight") or _USUAL_WEIGHT) < _USUAL_WEIGHT:
            limits.append("cpu.weight")
        if limits:
            return _move_to_a_slice(limits, os.path.basename(folder))
    return ""


def _ties(unit: str, flags: Sequence[str]) -> list[str]:
    """The properties that make the scope end when the keeper would have ended in that unit."""
    asked = ",".join(["KillMode", *_UNRESTRICTED])
    try:
        answer = subprocess.run(
            ["systemctl", *flags, "show", f"--property={asked}", "--", unit],
            capture_output=True,
            text=True,
            check=True,
            timeout=_SYSTEMCTL_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        raise _NoScope(f"see why `{' '.join(['systemctl', *flags])} show {unit}` fails") from None
    shown = dict(line.split("=", 1) for line in answer.stdout.splitlines())
    if limits := [key for key, free in _UNRESTRICTED.items() if shown.get(key, free) != free]:
        raise _NoScope(_move_to_a_slice(limits, unit))
    # At a shutdown the agent stops first, so that it can still save its tasks.
    order = f"Before={unit}"
    return [order] if shown.get("KillMode") in ("process", "none") else [order, f"PartOf={unit}"]


def _move_to_a_slice(limits: Sequence[str], unit: str) -> str:
    return f"set {' and '.join(limits)} on a slice around the agent, and not on {unit}"


def _is_slice(folder: str) -> bool:
    return folder.endswith(".slice")


def _is_unit(folder: str) -> bool:
    return folder.endswith((".slice", ".scope", ".service"))


def _read(folder: str, file: str) -> str:
    return procfs.read(f"{folder}/{file}").decode().strip()
