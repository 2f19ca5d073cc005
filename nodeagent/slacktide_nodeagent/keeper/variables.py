"""Replaces the variables that name a path which the task's account cannot use on this node."""

import contextlib
import os
from collections.abc import Mapping, Sequence

# A folder to write in, which is made if it is missing; a folder of the account's own; a program.
WRITABLE, OWNED, EXECUTABLE = "writable", "owned", "executable"


def with_usable_paths(env: dict[str, str], needs: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Call this with the account's rights. It blocks for as long as a file system does."""
    for name, (need, fallback) in needs.items():
        if name in env and not _is_usable(env[name], need):
            env = {key: value for key, value in env.items() if key != name}
            if fallback:
                env[name] = fallback
    return env


def _is_usable(path: str, need: str) -> bool:
    if need == EXECUTABLE:
        return os.access(path, os.X_OK, effective_ids=True)
    if need == WRITABLE:
        with contextlib.suppress(OSError):
            os.mkdir(path, 0o700)
        return os.access(f"{path}/.", os.W_OK | os.X_OK, effective_ids=True)
    try:
        return os.stat(f"{path}/.").st_uid == os.geteuid()
    except OSError:
        return False
