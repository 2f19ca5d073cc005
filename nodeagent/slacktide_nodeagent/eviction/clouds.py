"""This module asks each cloud's metadata service for a notice. Every call blocks."""

import contextlib
import http.client
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 2.0
_MAX_ANSWER_BYTES = 2**20
# A Freeze is only a pause of some seconds.
_AZURE_EVICTIONS = ("Preempt", "Terminate", "Reboot", "Redeploy")
_AWS_ACTIONS = ("terminate", "stop", "hibernate")
# A machine that is still here this long after its time has been spared, or has come back.
_AWS_STALE_SECONDS = 300.0
_GOOGLE_NOTICE_SECONDS = 30.0


class CloudSilent(Exception):
    """The service said neither that there is a notice nor that there is none."""


@dataclass(frozen=True, slots=True)
class Notice:
    reason: str
    seconds_left: float


@dataclass(frozen=True, slots=True)
class _Answer:
    text: str
    # By the service's clock, which ours may be far from.
    at: datetime


class _Service:
    """This is a metadata service. `http.client` heeds no proxy variable or redirect."""

    def __init__(self, base_url: str) -> None:
        self._url = urlsplit(base_url)

    def find(self, path: str, headers: Mapping[str, str], method: str = "GET") -> _Answer | None:
        connection = http.client.HTTPConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, self._url.path.rstrip("/") + path, headers=headers)
            response = connection.getresponse()
            if response.status == HTTPStatus.NOT_FOUND:
                return None
            if response.status != HTTPStatus.OK:
                raise CloudSilent(f"{path} gave HTTP status {response.status}")
            date = response.getheader("Date")
            at = parsedate_to_datetime(date) if date else datetime.now(UTC)
            return _Answer(response.read(_MAX_ANSWER_BYTES).decode().strip(), at)

    def get(self, path: str, headers: Mapping[str, str], method: str = "GET") -> _Answer:
        if answer := self.find(path, headers, method):
            return answer
        raise CloudSilent(f"{path} was not found: is this the right cloud?")


def _azure(service: _Service) -> Notice | None:
    headers = {"Metadata": "true"}
    answer = service.get("/metadata/scheduledevents?api-version=2020-07-01", headers)
    events = [e for e in json.loads(answer.text)["Events"] if e["EventType"] in _AZURE_EVICTIONS]
    if not events:
        return None
    # A machine also hears the events of the others in its set.
    name_path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
    name = service.get(name_path, headers).text.casefold()
    notices = []
    for event in events:
        if name in map(str.casefold, event["Resources"]):
            due = parsedate_to_datetime(event["NotBefore"]) if event["NotBefore"] else answer.at
            reason = f"eviction notice from Azure: {event['EventType'].lower()}"
            notices.append(Notice(reason, (due - answer.at).total_seconds()))
    return min(notices, key=lambda notice: notice.seconds_left, default=None)


def _aws(service: _Service) -> Notice | None:
    token = service.get("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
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
    notice = Notice("eviction notice from Google: preempt", _GOOGLE_NOTICE_SECONDS)
    return {"TRUE": notice, "FALSE": None}[answer.text]


_CLOUDS = {"azure": _azure, "aws": _aws, "google": _google}
POLL_SECONDS = {"azure": 1.0, "aws": 5.0, "google": 1.0}


def ask(cloud: str, base_url: str) -> Notice | None:
    try:
        return _CLOUDS[cloud](_Service(base_url))
    except OSError as error:
        raise CloudSilent(error.strerror or str(error)) from None
    except (http.client.HTTPException, ValueError, LookupError, TypeError, RecursionError):
        raise CloudSilent(f"the answer is not in the form that {cloud} uses") from None
