"""The three clouds' metadata services, as far as eviction notices go, on loopback."""

import contextlib
import http.server
import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

# The mock's clock stands still, years from ours.
NOW = datetime(2020, 5, 1, 12, tzinfo=UTC)
VM = "pool_7"
AZURE_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
AZURE_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
AWS_ACTION = "/latest/meta-data/spot/instance-action"
GOOGLE_PREEMPTED = "/computeMetadata/v1/instance/preempted"
_TOKEN = "session-token"


def azure_event(kind, seconds, resources=(VM,)):
    due = "" if seconds is None else format_datetime(NOW + timedelta(seconds=seconds), True)
    status = "Started" if seconds is None else "Scheduled"
    event = {"EventType": kind, "Resources": resources, "EventStatus": status, "NotBefore": due}
    return {"EventId": f"id-of-{kind}", **event}


class Metadata(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.approved, self.takes_approvals = [], True
        # A status, headers and a body, to give in place of every answer.
        self.override = None
        self.withdraw()

    def withdraw(self):
        self.events, self.action, self.preempted = [], None, False

    def announce(self, seconds):
        self.events = [azure_event("Preempt", seconds)]
        self.action = {"action": "stop", "time": f"{NOW + timedelta(seconds=seconds):%FT%TZ}"}
        self.preempted = True

    def answer(self, method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            return (200, _TOKEN) if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        events = json.dumps({"DocumentIncarnation": 1, "Events": self.events})
        header, value, body = {
            AZURE_EVENTS: ("Metadata", "true", events),
            AZURE_NAME: ("Metadata", "true", VM),
            AWS_ACTION: (
                "X-aws-ec2-metadata-token",
                _TOKEN,
                self.action and json.dumps(self.action),
            ),
            GOOGLE_PREEMPTED: ("Metadata-Flavor", "Google", str(self.preempted).upper()),
        }.get(path, ("", None, None))
        if headers[header] != value:
            return 401, ""
        return (200, body) if body else (404, "")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        status, body = self.server.answer(self.command, self.path, self.headers)
        status, headers, body = self.server.override or (status, {}, body)
        self.send_response_only(status)
        for name, value in {"Date": format_datetime(NOW, True), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_PUT = do_GET

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["StartRequests"]
        is_right = (self.path, self.headers["Metadata"]) == (AZURE_EVENTS, "true")
        if is_taken := is_right and self.server.takes_approvals:
            self.server.approved += [each["EventId"] for each in asked]
        self.send_response_only(200 if is_taken else 400)
        self.end_headers()


@contextlib.contextmanager
def serving():
    with Metadata() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
