"""This module has what the keeper knows of Apptainer, whose tasks are otherwise like any."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.protocol import Spawn

# These follow the program in the command of such a task. Its last input is the image.
OPTIONS = ["--silent", "exec", "--contain", "--cleanenv", "--no-eval", "--no-privs"]
_PASSED_IN = "APPTAINERENV_"
_STARTERS = (b"starter", b"starter-suid")
_FUSE_SERVERS = (b"squashfuse", b"squashfuse_ll", b"fuse-overlayfs", b"fuse2fs", b"gocryptfs")


def passed_in(env: Mapping[str, str]) -> dict[str, str]:
    """So the task's variables are on no command line, and none of them can steer Apptainer."""
    return {_PASSED_IN + name: value for name, value in env.items() if name != "HOME"}


def setting_home(env: Mapping[str, str]) -> list[str]:
    """What must precede the command, since Apptainer refuses to pass this variable in."""
    return ["/usr/bin/env", f"HOME={env['HOME']}"] if "HOME" in env else []


def beside(task: Spawn, guest: Spawn, cwd: str, *, clear_env: bool) -> Spawn:
    """If the task is in a container, its guest gets one with the same image and folders."""
    image = task.inputs[-1] if task.inputs else None
    if task.command[1 : len(OPTIONS) + 1] != OPTIONS or image not in task.command:
        return guest
    words = task.command[: task.command.index(image) + 1]
    if cwd and "--pwd" in words:
        place = words.index("--pwd") + 1
        words[place] = os.path.join(words[place], cwd)
    own = {name: value for name, value in guest.own_env.items() if name != "PWD"}
    env = {k: v for k, v in task.env.items() if not (clear_env and k.startswith(_PASSED_IN))}
    command = [*words, *setting_home(own), *guest.command]
    return replace(guest, command=command, cwd=task.cwd, env=env, own_env=passed_in(own))


def without_apptainer(pids: Sequence[int]) -> list[int]:
    """A signal that is meant for a task must miss Apptainer's own processes.

    Its starter would pass the signal on, so that the command got it twice. Its FUSE servers would
    exit, and take the image away during the grace.
    """
    own = set()
    for pid in filter(_is_starter, pids):
        if children := procfs.children(pid):
            own |= {pid, *(child for child in children if _name(child) in _FUSE_SERVERS)}
    return [pid for pid in pids if pid not in own]


def _name(pid: int) -> bytes:
    return procfs.read(f"/proc/{pid}/comm").strip()


def _is_starter(pid: int) -> bool:
    if (name := _name(pid)) not in _STARTERS:
        return False
    try:
        return "/apptainer/bin/" in os.readlink(f"/proc/{pid}/exe")
    except OSError:
        # Only root may look into a setuid program.
        return name == b"starter-suid"
