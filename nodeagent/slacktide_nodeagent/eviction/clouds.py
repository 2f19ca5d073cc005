"""This module asks each cloud's metadata service for a notice. Every call blocks."""

import contextlib
import http.client
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 2.0
_MAX_ANSWER_BYTES = 2**20
# A Freeze is only a pause of some seconds.
_AZURE_EVICTIONS = ("Preempt", "Terminate", "Reboot", "Redeploy")
_AZURE_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
_AZURE_HEADERS = {"Metadata": "true"}
_AWS_ACTIONS = ("terminate", "stop", "hibernate")
# A machine that is still here this long after its time has been spared, or has come back.
_AWS_STALE_SECONDS = 300.0
GOOGLE_SHUTDOWN_SECONDS = 30.0


class CloudSilent(Exception):
    """The service said neither that there is a notice nor that there is none."""


@dataclass(frozen=True, slots=True)
class Notice:
    reason: str
    seconds_left: float
    # For maintenance, which may be announced days ahead: a line that says what and when.
    plan: str = ""
    # Set if this machine may approve it, and so bring it forward.
    event_id: str = ""


@dataclass(frozen=True, slots=True)
class _Answer:
    text: str
    # By the service's clock, which ours may be far from.
    at: datetime


class _Service:
    """This is a metadata service. `http.client` heeds no proxy variable or redirect."""

    def __init__(self, base_url: str) -> None:
        self._url = urlsplit(base_url)

    def find(
        self, path: str, headers: Mapping[str, str], method: str = "GET", body: str | None = None
    ) -> _Answer | None:
        connection = http.client.HTTPConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, self._url.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            if response.status == HTTPStatus.NOT_FOUND:
                return None
            if response.status != HTTPStatus.OK:
                raise CloudSilent(f"{path} gave HTTP status {response.status}")
            date = response.getheader("Date")
            at = parsedate_to_datetime(date) if date else datetime.now(UTC)
            return _Answer(response.read(_MAX_ANSWER_BYTES).decode().strip(), at)

    def get(
        self, path: str, headers: Mapping[str, str], method: str = "GET", body: str | None = None
    ) -> _Answer:
        if answer := self.find(path, headers, method, body):
            return answer
        raise CloudSilent(f"{path} was not found: is this the right cloud?")


def _azure(service: _Service) -> Notice | None:
    answer = service.get(_AZURE_EVENTS, _AZURE_HEADERS)
    events = [e for e in json.loads(answer.text)["Events"] if e["EventType"] in _AZURE_EVICTIONS]
    if not events:
        return None
    # A machine also hears the events of the others in its set.
    name_path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
    name = service.get(name_path, _AZURE_HEADERS).text.casefold()
    notices = []
    for event in events:
        if name not in (machines := set(map(str.casefold, event["Resources"]))):
            continue
        kind, plan, event_id = event["EventType"].lower(), "", ""
        due = parsedate_to_datetime(event["NotBefore"]) if event["NotBefore"] else answer.at
        if kind != "preempt" and event["NotBefore"]:
            plan = f"Azure plans to {kind} it, not before {due:%Y-%m-%d %H:%M} UTC"
            # An approval starts the event on every machine that it names.
            event_id = str(event.get("EventId", "")) if machines == {name} else ""
        seconds = (due - answer.at).total_seconds()
        notices.append(Notice(f"eviction notice from Azure: {kind}", seconds, plan, event_id))
    return min(notices, key=lambda notice: notice.seconds_left, default=None)


def _aws(service: _Service) -> Notice | None:
    try:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        token = service.get("/latest/api/token", lifetime, "PUT")
    except TimeoutError:
        # By default this one answer is dropped after a single hop.
        raise CloudSilent(
            "no token came; for a container, raise the instance's HttpPutResponseHopLimit to 2"
        ) from None
    headers = {"X-aws-ec2-metadata-token": token.text}
    answer = service.find("/latest/meta-data/spot/instance-action", headers)
    if answer is None:
        return None
    notice = json.loads(answer.text)
    action = notice["action"] if notice["action"] in _AWS_ACTIONS else "interrupt"
    seconds = (datetime.fromisoformat(notice["time"]) - answer.at).total_seconds()
    if seconds < -_AWS_STALE_SECONDS:
        return None
    return Notice(f"eviction notice from AWS: {action}", seconds)


def _google(service: _Service) -> Notice | None:
    answer = service.get("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
    notice = Notice("eviction notice from Google: preempt", GOOGLE_SHUTDOWN_SECONDS)
    return {"TRUE": notice, "FALSE": None}[answer.text]


_CLOUDS = {"azure": _azure, "aws": _aws, "google": _google}
POLL_SECONDS = {"azure": 1.0, "aws": 5.0, "google": 1.0}


def ask(cloud: str, base_url: str) -> Notice | None:
    with _failing_as_silence(cloud):
        return _CLOUDS[cloud](_Service(base_url))


def approve(base_url: str, event_id: str) -> None:
    """Tell Azure that it need not wait any longer."""
    body = json.dumps({"StartRequests": [{"EventId": event_id}]})
    with _failing_as_silence("azure"):
        _Service(base_url).get(_AZURE_EVENTS, _AZURE_HEADERS, "POST", body)


@contextlib.contextmanager
def _failing_as_silence(cloud: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CloudSilent(error.strerror or str(error)) from None
    except (http.client.HTTPException, ValueError, LookupError, TypeError, RecursionError):
        raise CloudSilent(f"the answer is not in the form that {cloud} uses") from None
