"""These checks decide what the caller of an RPC may do to a job."""

import asyncio
import functools
import grp
import os
import pwd
import time

import structlog

from slacktide.api.v1.files_pb2 import HeldAttempt
from slacktide.errors import AccessDenied
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.runtime import Runtime
from slacktide_scheduler.model.queues import QueueTree
from slacktide_scheduler.model.routing import Submitter

_GROUPS_FRESH_SECONDS = 60

log = structlog.get_logger()


def owns(caller: Identity, job: JobRecord) -> bool:
    return caller.role is Role.ADMIN or (caller.role is Role.USER and caller.name == job.user)


def check_owns(caller: Identity, job: JobRecord, action: str) -> None:
    """An `action` on another user's job is logged."""
    if not owns(caller, job):
        raise _not_theirs(job)
    _log_if_foreign(caller.name, job.id, job.user, action)


def check_may_read(caller: Identity, job: JobRecord, action: str) -> None:
    """Logged whatever the request says. Reading takes many calls, so once a minute is enough."""
    if not owns(caller, job):
        raise _not_theirs(job)
    _log_once(caller.name, job.id, job.user, action, int(time.monotonic() / 60))


def check_controls(submitter: Submitter, job: JobRecord, queues: QueueTree, action: str) -> None:
    """A queue's admins may stop, signal and reorder its jobs, though not read them."""
    queue = queues.by_name.get(job.queue, queues.root)
    if submitter.name != job.user and not submitter.may_administer(queue):
        raise _not_theirs(job)
    _log_if_foreign(submitter.name, job.id, job.user, action)


def held_attempt(node: Identity, held: HeldAttempt, runtime: Runtime) -> LiveAttempt:
    live = runtime.cluster.attempts.by_id.get(held.attempt)
    if live and held.incarnation == runtime.incarnation:
        # The name may have been given to another machine than the one that has the attempts.
        holder = runtime.cluster.members.by_name[live.attempt.node].record
        if not node.name or (node.name, node.node_id) == (holder.name, holder.node_id):
            return live
    raise AccessDenied(f"this node does not hold attempt {held.attempt}")


def _not_theirs(job: JobRecord) -> AccessDenied:
    return AccessDenied(f"job {job.id} belongs to {job.user}")


def _log_if_foreign(by: str, job: int, owner: str, action: str) -> None:
    if by != owner:
        log.info("another user's job", by=by, action=action, job=job, owner=owner)


@functools.lru_cache(maxsize=4096)
def _log_once(by: str, job: int, owner: str, action: str, _period: int) -> None:
    _log_if_foreign(by, job, owner, action)


async def as_submitter(caller: Identity) -> Submitter:
    """Groups are those of the Unix account of that name on the server's host, if there is one."""
    lookup = _lookup(caller.name, int(time.monotonic() / _GROUPS_FRESH_SECONDS))
    groups = lookup.result() if lookup.done() else await asyncio.shield(lookup)
    return Submitter(caller.name, groups, caller.role is Role.ADMIN, caller.max_priority)


@functools.lru_cache(maxsize=1024)
def _lookup(user: str, _period: int) -> "asyncio.Future[tuple[str, ...]]":
    # In a thread, since a directory server may be slow to answer.
    return asyncio.get_running_loop().run_in_executor(None, _unix_groups, user)


def _unix_groups(user: str) -> tuple[str, ...]:
    try:
        primary = pwd.getpwnam(user).pw_gid
    except KeyError:
        return ()
    return tuple(map(_group_name, dict.fromkeys([primary, *os.getgrouplist(user, primary)])))


def _group_name(group: int) -> str:
    try:
        return grp.getgrgid(group).gr_name
    except KeyError:
        return str(group)
