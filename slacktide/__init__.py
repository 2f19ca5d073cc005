"""Slacktide is a batch scheduler for cores that come and go."""

import importlib
from typing import TYPE_CHECKING

from slacktide._version import __version__

if TYPE_CHECKING:
    from slacktide._client.client import Client
    from slacktide._client.job import Job
    from slacktide._executor.executor import Executor
    from slacktide.errors import SlacktideError
    from slacktide.spec import JobSpec, JobState, Sheet, StageSpec, TaskState

__all__ = [
    "Client",
    "Executor",
    "Job",
    "JobSpec",
    "JobState",
    "Sheet",
    "SlacktideError",
    "StageSpec",
    "TaskState",
    "__version__",
]

# Loaded on first use, so that `slacktide --help` does not pay for gRPC.
_MODULES = {
    "Client": "_client.client",
    "Executor": "_executor.executor",
    "Job": "_client.job",
    "JobSpec": "spec",
    "JobState": "spec",
    "Sheet": "spec",
    "SlacktideError": "errors",
    "StageSpec": "spec",
    "TaskState": "spec",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'slacktide' has no attribute {name!r}")
        return getattr(importlib.import_module(f"slacktide.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
