"""Which Unix account a submitter's tasks run as."""

import os
import pwd
import time
from dataclasses import dataclass

from slacktide.errors import InvalidInput, Refused

# A lookup may go to a directory server.
_REMEMBER_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Account:
    uid: int
    gid: int
    groups: list[int]


class Accounts:
    def __init__(self, *, run_as: str | None, allow_root: bool) -> None:
        self._run_as = run_as
        self._allow_root = allow_root
        self._known: dict[str, Account | None] = {}
        self._known_until = 0.0
        if run_as is not None:
            account = _look_up(run_as)
            if account is None:
                raise InvalidInput(f"run_as names {run_as!r}, which is not an account here")
            if os.geteuid() not in (0, account.uid):
                raise InvalidInput(
                    f"only root can run tasks as {run_as}: remove run_as, or be root"
                )

    def of(self, user: str) -> Account | None:
        """None means the agent's own. Raises Refused if the user may not run tasks here."""
        if os.geteuid() != 0:
            return None
        account = self._find(self._run_as or user)
        if account is None:
            raise Refused(
                f"the node has no Unix account {self._run_as or user!r}: create it, or set "
                'run_as = "ACCOUNT" under [agent] in the node\'s configuration'
            )
        if account.uid != 0:
            return account
        if self._allow_root or self._run_as:
            return None
        raise Refused(
            "the node does not run tasks as root: submit as another user, or set allow_root = true "
            'or run_as = "ACCOUNT" under [agent] in the node\'s configuration'
        )

    def _find(self, name: str) -> Account | None:
        if (now := time.monotonic()) > self._known_until:
            self._known, self._known_until = {}, now + _REMEMBER_SECONDS
        if self._known.get(name) is None:
            self._known[name] = _look_up(name)
        return self._known[name]


def _look_up(name: str) -> Account | None:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid))
