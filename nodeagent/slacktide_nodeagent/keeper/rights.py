"""This lends a process of root's the rights of a task's account, for a while."""

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol


class HasAccount(Protocol):
    """This is an order that names an account. With no uid, it means the keeper's own."""

    @property
    def uid(self) -> int | None: ...
    @property
    def gid(self) -> int | None: ...
    @property
    def groups(self) -> list[int]: ...


@contextlib.contextmanager
def rights_of(order: HasAccount) -> Iterator[None]:
    if order.uid is None:
        yield
        return
    assert order.gid is not None
    uid, gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        os.setgroups(order.groups)
        os.setegid(order.gid)
        os.seteuid(order.uid)
        yield
    finally:
        os.seteuid(uid)
        os.setegid(gid)
        os.setgroups(groups)
