"""This module turns a task's order into one that runs it under Apptainer, as its own account."""

import contextlib
import os
import stat
from collections.abc import Mapping
from dataclasses import replace

from slacktide_nodeagent.containers.plan import CHECKPOINT_INSIDE, SCRATCH
from slacktide_nodeagent.gpus.assignments import GpuShare
from slacktide_nodeagent.gpus.vendors import AMD, NVIDIA
from slacktide_nodeagent.keeper.apptainer import OPTIONS, passed_in, setting_home
from slacktide_nodeagent.keeper.protocol import Spawn

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_GPU_FLAGS = {NVIDIA: ["--nv"], AMD: ["--rocm"], "": []}


def enclosed(
    spawn: Spawn,
    *,
    program: str,
    image_file: str,
    read_only: Mapping[str, str],
    checkpoint: str,
    tmp: str,
    gpus: GpuShare,
) -> Spawn:
    """`spawn.env` is what the command is to see. `read_only` is as in a `ContainerPlan`."""
    mounts = [_bind(path, inside) + ",ro" for inside, path in read_only.items()]
    if checkpoint:
        mounts.append(_bind(checkpoint, CHECKPOINT_INSIDE))
    command = [
        *(program, *OPTIONS),
        # Without a folder of its own, /tmp would be 64 MiB of memory.
        *("--workdir", tmp, "--home", f"{spawn.cwd}:{SCRATCH}", "--pwd", SCRATCH),
        *(f"--mount={mount}" for mount in mounts),
        *_GPU_FLAGS[gpus.vendor],
        *([] if _can_mount_images(program, spawn.uid) else ["--unsquash"]),
        image_file,
        *setting_home(spawn.env),
        *spawn.command,
    ]
    env = passed_in(spawn.env)
    if gpus.vendor == NVIDIA:
        # Where Apptainer is set to use NVIDIA's toolkit, that passes on only these devices.
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(gpus.ids)
    env |= {"PATH": search_path(program), "APPTAINER_TMPDIR": tmp, "APPTAINER_CONFIGDIR": tmp}
    return replace(
        spawn, command=command, env=env, path_variables={}, inputs=[*spawn.inputs, image_file]
    )


def search_path(program: str) -> str:
    """An install from conda has its helper programs beside it."""
    return f"{os.path.dirname(program)}:{_SYSTEM_PATH}"


def _bind(source: str, target: str) -> str:
    # Apptainer reads this as a line of CSV.
    fields = ("type=bind", f"source={source}", f"destination={target}")
    return ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


def _can_mount_images(program: str, uid: int | None) -> bool:
    """If not, the image is unpacked for each task."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(program)))
    is_root = uid is None and os.geteuid() == 0
    if is_root or os.path.exists(f"{prefix}/libexec/apptainer/bin/starter-suid"):
        return True
    with contextlib.suppress(OSError):
        return bool(os.stat("/dev/fuse").st_mode & stat.S_IWOTH)
    return False
