"""An engine that must pull, and one that goes away."""

import contextlib
import os
import socket
import threading

import pytest

from tests.containers.registry import registry
from tests.harness import eventually


@pytest.fixture
def empty_image(docker_engine):
    """The name of an image with no files, in a registry on loopback."""
    with registry(bytes(1024), docker_engine.version()["Arch"]) as address:
        yield (name := f"{address}/empty")
    if docker_engine.images.list(name):
        docker_engine.images.remove(name)


class Relay:
    """A socket that leads to the engine's, and can be cut."""

    def __init__(self, path):
        self._engine = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._ends = []
        self._cutting = threading.Lock()
        self.open = True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        with self._cutting:
            self.open = False
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            with self._cutting:
                if not self.open:
                    near.close()
                    continue
                far = socket.socket(socket.AF_UNIX)
                far.connect(self._engine)
                self._ends += [near, far]
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def test_a_node_pulls_an_image_that_it_lacks(own, empty_image):
    own.cluster.start(n1=1)
    task = own.ended(own.cluster.client.submit(["true"], image=empty_image))
    assert f"cannot run true in {empty_image}" in task["detail"]
    assert own.engine.images.list(empty_image)


def test_a_container_is_removed_when_its_engine_is_back(own, tmp_path_factory):
    relay = Relay(path := tmp_path_factory.mktemp("relay") / "s")
    own.cluster.env["DOCKER_HOST"] = f"unix://{path}"
    own.cluster.start(n1=1)
    job = own.start()
    relay.cut()
    assert "cannot reach a Docker engine" in own.ended(job)["detail"]
    assert own.states() == ["running"]
    relay.open = True
    eventually(lambda: not own.containers())
