"""Defines what Slacktide raises. Each message is a sentence or two meant for a person."""

from collections.abc import Iterable

__all__ = [
    "AccessDenied",
    "IncompleteOutput",
    "InvalidInput",
    "NotFound",
    "PartlySubmitted",
    "Refused",
    "SlacktideError",
    "Unreachable",
]


class SlacktideError(Exception):
    """This is the base of every error that Slacktide raises."""


class InvalidInput(SlacktideError, ValueError):
    """An option, a job or a file is wrong. Nothing was changed."""


class NotFound(SlacktideError):
    """No job, task, node or queue goes by that id or name."""


class Refused(SlacktideError):
    """The request is well formed, but the cluster's state or a limit rules it out."""


class AccessDenied(SlacktideError):
    """The token is missing or wrong, or its role does not allow this."""


class Unreachable(SlacktideError):
    """No server answered."""


class IncompleteOutput(SlacktideError):
    """What `Job.logs` has yielded is not the whole output of one attempt of each task."""


class PartlySubmitted(SlacktideError):
    """`submit_many` was stopped, by the error in `__cause__`, after it had made `job_ids`.

    The same call with this `request_id` returns those again, and makes only the rest.
    """

    def __init__(self, message: str, job_ids: Iterable[int] = (), request_id: str = "") -> None:
        super().__init__(message)
        self.job_ids = list(job_ids)
        self.request_id = request_id
