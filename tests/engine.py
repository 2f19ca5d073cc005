"""Fixtures for tests that need a Docker engine. Using one gives a test the mark `docker`."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "docker_engine" in item.fixturenames:
            item.add_marker(pytest.mark.docker)
            # The first test may have to pull and build images.
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def docker_engine():
    import docker

    try:
        engine = docker.from_env()
    except docker.errors.DockerException as error:
        pytest.skip(f"needs a Docker engine, and none answers: {error}")
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def base_image(docker_engine):
    """The name of an image that has bash and python3."""
    name = os.environ.get("SLACKTIDE_BASE") or "python:3.12-slim"
    if not docker_engine.images.list(name):
        docker_engine.images.pull(name)
    return name


@pytest.fixture(scope="session")
def agent_image(base_image, tmp_path_factory):
    """The name of an image of this checkout, whose entry point is `slacktide`."""
    name = "slacktide:test"
    build = ["docker", "build", "--file", "deploy/Dockerfile", "--tag", name, "."]
    build += ["--build-arg", f"BASE={base_image}"]
    if wheelhouse := os.environ.get("SLACKTIDE_WHEELHOUSE"):
        build += ["--build-arg", f"WHEELHOUSE={wheelhouse}"]
    # Parallel workers take turns, so that all but the first find the layers in the cache.
    with open(tmp_path_factory.getbasetemp().parent / "image.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        built = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    return name
