"""This module decides which images a container may have, and which folders it may see."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from slacktide._formats.images import is_image_file
from slacktide.errors import Refused
from slacktide_nodeagent.containers.plan import SCRATCH

_ASK = "ask the node's operator to"


@dataclass(frozen=True, slots=True)
class SharedInput:
    # The operator's folder, which is mounted whole.
    folder: str
    # The input's path below it, with links resolved.
    path: str


def check_image(image: str, allowed: Sequence[str]) -> None:
    if not allowed:
        raise Refused(
            f"the node runs no containers; submit without --image, or {_ASK} set "
            'allow_images = ["*"] under [agent]'
        )
    if not any(_covers(pattern.removeprefix("docker://"), image) for pattern in allowed):
        raise Refused(
            f"the node does not allow the image {image}; {_ASK} add it to allow_images under "
            "[agent]"
        )


def shared_input(source: str, folders: Sequence[str]) -> SharedInput:
    """The whole folder is mounted, and never the path that a submitter named.

    The engine mounts as root, and would follow a link that was put there after any check. Within
    the container, links and permissions are resolved by the kernel, for the task's account.
    """
    real = PurePosixPath(os.path.realpath(source))
    # The likely ones come first, since any other may be on a file system that hangs.
    for folder in sorted(folders, key=lambda each: not PurePosixPath(source).is_relative_to(each)):
        if real.is_relative_to(real_folder := os.path.realpath(folder)):
            return SharedInput(folder, str(folder / real.relative_to(real_folder)))
    raise Refused(
        f"the input {source} is in no folder that containers may see; submit with --cache to have "
        f"the file copied, or {_ASK} add its folder to allow_mounts under [agent]"
    )


def path_inside(path: str) -> str:
    """Where a container sees a shared path: as the node does, unless that is in its own folder."""
    return f"/inputs{path}" if PurePosixPath(path).is_relative_to(SCRATCH) else path


def _covers(pattern: str, image: str) -> bool:
    if pattern.endswith("*"):
        return image.startswith(pattern[:-1])
    if is_image_file(pattern):
        return image == pattern
    # In python:5000/evil, what looks like a tag is a registry's port.
    versions = (f"{pattern}:", f"{pattern}@")
    return image == pattern or (image.startswith(versions) and "/" not in image[len(pattern) :])
