"""Asks the HTTP listener what the page would ask."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from slacktide._host.home import load_credentials
from slacktide.api.v1.dashboard_pb2 import CreateLinkRequest
from slacktide.api.v1.dashboard_pb2_grpc import DashboardStub


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def token_of(cluster, user="home"):
    return load_credentials(cluster.folder / user / "client.json").token


def new_link(cluster, user="home"):
    with cluster.channel(token_of(cluster, user)) as channel:
        return DashboardStub(channel).CreateLink(CreateLinkRequest(), timeout=60).url


class Visitor:
    def __init__(self, link):
        self.url = urlsplit(link)
        self.code = self.url.fragment.removeprefix("code=")
        self.session = None

    def sign_in(self):
        self.session = self.request("/page/session", self.code, "POST").json["session"]
        return self

    def view(self, view, **query):
        return self.request(f"/page/{view}?{urlencode(query)}", self.session)

    def request(self, path, secret=None, method="GET", headers=()):
        headers = dict(headers) | ({"Authorization": f"Bearer {secret}"} if secret else {})
        with contextlib.closing(http.client.HTTPConnection(self.url.netloc, timeout=60)) as server:
            server.request(method, path, headers=headers)
            reply = server.getresponse()
            return Reply(reply.status, reply.headers, reply.read().decode())
