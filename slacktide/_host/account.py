"""This module names the Unix account that the process runs as."""

import os
import pwd


def account_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        # A container may run under a number that has no name.
        return str(os.geteuid())
