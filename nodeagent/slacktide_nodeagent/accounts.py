"""This module decides which Unix account a submitter's tasks run as."""

import functools
import os
import pwd
import time
from collections.abc import Callable
from dataclasses import dataclass

from slacktide.errors import InvalidInput, Refused

# A lookup may go to a directory server.
_REMEMBER_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Account:
    uid: int
    gid: int
    groups: list[int]
    name: str = ""
    home: str = "/"


class Accounts:
    def __init__(
        self, *, run_as: str | None, allow_root: bool, logged_in_as: Callable[[], str]
    ) -> None:
        """`logged_in_as` gives the name that the cluster knows the agent's own account by."""
        self._run_as = run_as
        self._allow_root = allow_root
        self._logged_in_as = logged_in_as
        self._known: dict[str, Account | None] = {}
        self._known_until = 0.0
        if run_as not in (None, own_account().name):
            account = _look_up(str(run_as))
            if account is None:
                raise InvalidInput(f"run_as names {run_as!r}, which is not an account here")
            if os.geteuid() not in (0, account.uid):
                raise InvalidInput(
                    f"only root can run tasks as {run_as}: remove run_as, or be root"
                )

    def of(self, user: str) -> Account | None:
        """None means the agent's own. Raises Refused if the user may not run tasks here."""
        if os.geteuid() != 0:
            self._check_may_be_us(user)
            return None
        account = self._find(self._run_as or user)
        if account is None:
            raise Refused(
                f"the node has no Unix account {self._run_as or user!r}; ask the node's operator "
                'to create it, or to set run_as = "ACCOUNT" under [agent]'
            )
        if account.uid != 0:
            return account
        if self._allow_root or self._run_as:
            return None
        raise Refused(
            "the node does not run tasks as root; submit as another user, or ask the node's "
            'operator to set allow_root = true or run_as = "ACCOUNT" under [agent]'
        )

    def _check_may_be_us(self, user: str) -> None:
        own = own_account().name
        if not (self._run_as or user == own or user == self._logged_in_as()):
            raise Refused(
                f"the node would run {user}'s task with the rights of the account {own}; ask the "
                f'node\'s operator to run the agent as root, or to set run_as = "{own}" under '
                "[agent], which lets every user read and change what that account can"
            )

    def _find(self, name: str) -> Account | None:
        if (now := time.monotonic()) > self._known_until:
            self._known, self._known_until = {}, now + _REMEMBER_SECONDS
        if self._known.get(name) is None:
            self._known[name] = _look_up(name)
        return self._known[name]


@functools.cache
def own_account() -> Account:
    uid = os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:
        # A container may run under a number that has no name.
        name, home = str(uid), os.environ.get("HOME", "/")
    return Account(uid, os.getegid(), os.getgroups(), name, home)


def _look_up(name: str) -> Account | None:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    groups = os.getgrouplist(name, entry.pw_gid)
    return Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_name, entry.pw_dir)
