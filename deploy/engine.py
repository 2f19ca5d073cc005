"""Docker and Compose through their own commands, so that the user's context applies."""

import functools
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from slacktide.errors import Refused

_HERE = Path(__file__).parent


def project() -> str:
    return os.environ.get("COMPOSE_PROJECT_NAME") or "slacktide"


def docker(*arguments: str) -> str:
    return _run(["docker", *arguments], show=False)


def compose(*arguments: str, show: bool = False) -> str:
    where = ["--file", str(_HERE / "compose.yaml"), "--project-name", project()]
    return _run([*_compose_program(), *where, *arguments], show=show)


def build(image: str, *, show: bool) -> None:
    command = ["docker", "build", "--file", str(_HERE / "Dockerfile"), "--tag", image]
    for name in ("BASE", "WHEELHOUSE"):
        if value := os.environ.get(f"SLACKTIDE_{name}"):
            command += ["--build-arg", f"{name}={value}"]
    _run([*command, str(_HERE.parent)], show=show)


def cpus() -> int:
    # Unlike `info`, this fails in every release when no engine answers.
    docker("version")
    return int(docker("info", "--format", "{{.NCPU}}"))


def crashing() -> set[str]:
    """The services that have exited, and wait to be started again."""
    ours = f"--filter=label=com.docker.compose.project={project()}"
    service = '--format={{.Label "com.docker.compose.service"}}'
    return set(docker("ps", ours, "--filter=status=restarting", service).split())


def running_agents() -> list[dict[str, Any]]:
    """What `docker inspect` says of each, the acquirer's too."""
    found = []
    for container in docker("ps", "--quiet", "--filter", f"network={project()}_default").split():
        try:
            found += json.loads(docker("inspect", container))
        except Refused:
            continue  # It has just been removed.
    return [each for each in found if (each["Config"]["Cmd"] or [])[:1] == ["agent"]]


@functools.cache
def _compose_program() -> list[str]:
    for program in (["docker", "compose"], ["docker-compose"]):
        try:
            _run([*program, "version"], show=False)
        except Refused:
            continue
        return program
    raise Refused("neither `docker compose` nor `docker-compose` works: install Docker Compose")


def _run(command: list[str], *, show: bool) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2 if show else subprocess.PIPE,
            stderr=None if show else subprocess.PIPE,
            text=True,
        )
    except FileNotFoundError:
        raise Refused(f"{command[0]} is not on the PATH: install Docker") from None
    if done.returncode:
        raise Refused(f"{command[0]} failed: {(done.stderr or 'see above').strip()}")
    return done.stdout or ""
