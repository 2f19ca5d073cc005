"""This module names the Unix account that the process runs as."""

import functools
import os
import pwd


def account_name() -> str:
    return _name_of(os.geteuid())


@functools.cache
def _name_of(uid: int) -> str:
    """Each submit needs it, and the answer may come from a directory server."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        # A container may run under a number that has no name.
        return str(uid)
