"""Fixtures for tests that need a Docker engine. Using one gives a test the mark `docker`."""

import fcntl
import os

import pytest

from deploy.engine import build


def check_tasks_find_no_secret(cluster):
    """A task reads its own folder, but neither credentials nor an invite in an environment."""
    script = (
        """id -un; echo '"token"' >own; grep -ls '"token"' own; """
        """grep -rls '"token"' /var/lib/slacktide*/ /var/tmp/ /var/tmp/*/*/agent-state/; """
        "grep -ls slacktide1_ /proc/*/environ; true"
    )
    done = cluster.cli("run", "--scratch", "--cores", "0.1", "--shell", script)
    assert done.stdout.split() == ["slacktide", "own"]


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
def agent_image(docker_engine, tmp_path_factory, testrun_uid):
    """The name of an image of this checkout, whose entry point is `slacktide`."""
    name = "slacktide:test"
    # The first of the parallel workers builds it for all.
    with open(tmp_path_factory.getbasetemp().parent / "image.lock", "a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.seek(0)
        if lock.read() != testrun_uid:
            build(name, show=True)
            lock.truncate(0)
            lock.write(testrun_uid)
    return name
