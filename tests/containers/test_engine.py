"""An engine that must pull, and one that goes away."""

import contextlib
import gzip
import hashlib
import http.server
import json
import os
import socket
import threading

import pytest

from tests.harness import eventually

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@pytest.fixture
def empty_image(docker_engine):
    """The name of an image with no files, in a registry on loopback."""
    tar = bytes(1024)
    platform = {"os": "linux", "architecture": docker_engine.version()["Arch"]}
    config = json.dumps({**platform, "rootfs": {"type": "layers", "diff_ids": [digest(tar)]}})
    parts = {
        "container.image.v1+json": config.encode(),
        "image.rootfs.diff.tar.gzip": gzip.compress(tar),
    }
    first, layer = (
        {"mediaType": f"application/vnd.docker.{kind}", "size": len(blob), "digest": digest(blob)}
        for kind, blob in parts.items()
    )
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": first, "layers": [layer]}
    blobs = {digest(blob): blob for blob in parts.values()}

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = blobs.get(self.path.rpartition("/")[2], json.dumps(manifest).encode())
            self.send_response(200)
            self.send_header("Content-Type", MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", digest(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def handle(self):
            # The engine tries TLS first.
            if self.connection.recv(1, socket.MSG_PEEK).isalpha():
                super().handle()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name = f"127.0.0.1:{server.server_port}/empty"
        yield name
        server.shutdown()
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
