"""A stand-in for an image registry, on loopback."""

import contextlib
import gzip
import hashlib
import http.server
import json
import socket
import threading

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@contextlib.contextmanager
def registry(tar, architecture):
    """Yields its address. Each name but `absent` is an image with the files of `tar`."""
    platform = {"os": "linux", "architecture": architecture}
    config = json.dumps({**platform, "rootfs": {"type": "layers", "diff_ids": [digest(tar)]}})
    parts = {
        "container.image.v1+json": config.encode(),
        "image.rootfs.diff.tar.gzip": gzip.compress(tar, 1),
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
            self.send_response(404 if "/absent/" in self.path else 200)
            self.send_header("Content-Type", MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", digest(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def handle(self):
            # Clients try TLS first.
            if self.connection.recv(1, socket.MSG_PEEK).isalpha():
                super().handle()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
