"""This module finds out what could run containers on this host. It starts and contacts nothing."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from slacktide_nodeagent.config import AgentSettings

_DOCKER_SOCKET = "/var/run/docker.sock"


@dataclass(frozen=True, slots=True)
class Runtimes:
    """These are the node's ways to run a container, and the images that it allows."""

    has_docker: bool
    # The program's path, or empty.
    apptainer: str
    # Whether Apptainer runs the images of registries too, and not only files.
    prefers_apptainer: bool
    allowed_images: tuple[str, ...]

    @property
    def labels(self) -> dict[str, str]:
        return {"apptainer": "true"} if self.apptainer and self.allowed_images else {}

    @property
    def problem(self) -> str:
        """Why no container can run here, and the step that would mend it. Empty if one can."""
        if not self.apptainer and (self.prefers_apptainer or not self.has_docker):
            docker = "" if self.prefers_apptainer else ", or let the agent's account use Docker"
            return f"there is no apptainer on the agent's PATH: install it{docker}"
        if not self.allowed_images:
            return 'no image is allowed: set allow_images = ["*"] under [agent]'
        return ""


def find_runtimes(
    settings: AgentSettings, env: Mapping[str, str], *, shares_home: bool
) -> Runtimes:
    has_docker = bool(env.get("DOCKER_HOST")) or os.access(_DOCKER_SOCKET, os.W_OK)
    found = shutil.which("apptainer", path=env.get("PATH"))
    by_default = "apptainer" if found and not has_docker else "docker"
    allowed = ("*",) if shares_home else ()
    return Runtimes(
        has_docker,
        os.path.abspath(found) if found else "",
        (settings.container_runtime or by_default) == "apptainer",
        allowed if settings.allow_images is None else settings.allow_images,
    )
