"""Reads what a task inherits from its submitter's process beside the environment."""

import os
import resource

from slacktide._formats.limits import LIMITS
from slacktide._host.account import account_name

# In a job's environment, this says that it was inherited, and from which account on which host.
ORIGIN = "SLACKTIDE_ORIGIN"
_RESOURCES = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in LIMITS}


def origin() -> dict[str, str]:
    return {ORIGIN: f"{account_name()}@{os.uname().nodename}"}


def soft_limits() -> dict[str, int]:
    return {name: resource.getrlimit(number)[0] for name, number in _RESOURCES.items()}


def umask() -> int:
    """`os.umask` can only read it by changing it, which another thread would notice."""
    with open("/proc/self/status", "rb", buffering=0) as status:
        # It is the second line.
        return int(status.read(256).partition(b"\nUmask:")[2].partition(b"\n")[0], 8)
