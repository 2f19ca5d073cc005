"""Reads what a task inherits from its submitter's process beside the environment."""

import os
import re
import resource
from pathlib import Path

from slacktide._formats.limits import LIMITS
from slacktide._host.account import account_name

# In a job's environment, this says that it was inherited, and from which account on which host.
ORIGIN = "SLACKTIDE_ORIGIN"


def origin() -> dict[str, str]:
    return {ORIGIN: f"{account_name()}@{os.uname().nodename}"}


def soft_limits() -> dict[str, int]:
    return {
        name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0] for name in LIMITS
    }


def umask() -> int:
    """`os.umask` can only read it by changing it, which another thread would notice."""
    found = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    assert found
    return int(found[1], 8)
