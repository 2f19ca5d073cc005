"""What Slacktide raises. Each message is a sentence or two meant for a person."""

__all__ = ["AccessDenied", "InvalidInput", "NotFound", "Refused", "SlacktideError", "Unreachable"]


class SlacktideError(Exception):
    """The base of every error below."""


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
