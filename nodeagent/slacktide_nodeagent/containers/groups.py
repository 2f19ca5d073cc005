"""This module keeps an image from choosing its task's groups.

The engine looks a group up by name in the image before it reads it as a number, so the line
`1000:x:6:` in /etc/group would put a member of group 1000 into group 6.
"""

import io
import tarfile

import docker
from docker.errors import DockerException, NotFound
from docker.models.containers import Container

from slacktide_nodeagent.containers.plan import ContainerPlan

_MAX_BYTES = 2**20


def vetted_image(engine: docker.DockerClient, plan: ContainerPlan) -> str:
    """The image by its id, since a tag can move."""
    if not plan.groups:
        return plan.image
    # It never starts, and has no mount that a link in the image could lay over the file.
    probe = engine.containers.create(plan.image, ["none"], name=plan.name, labels=plan.labels)
    content = _group_file(probe)
    probe.remove(v=True)
    ours = set(map(str, plan.groups))
    for line in content.decode(errors="replace").split("\n"):
        name, *fields = line.strip().split(":")
        if name in ours and fields[1:2] != [name]:
            raise DockerException(f"the image's /etc/group gives group {name} another number")
    return str(probe.attrs["Image"])


def _group_file(probe: Container) -> bytes:
    try:
        pieces, found = probe.get_archive("/etc/group")
        if found and found["linkTarget"]:
            pieces, _ = probe.get_archive(found["linkTarget"])
    except NotFound:
        return b""
    packed = b""
    for piece in pieces:
        if len(packed := packed + piece) > _MAX_BYTES:
            raise DockerException("the image's /etc/group is above the limit of 1 MiB")
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        member = archive.next()
        if not (member and member.isfile() and (file := archive.extractfile(member))):
            raise DockerException("the image's /etc/group is not a file")
        return file.read()
