"""This module says why each key that nothing read has no counterpart."""

from collections.abc import Iterable

from slacktide_rm.config.queues import MAX_DEPTH, walk
from slacktide_rm.config.yarn.properties import PREFIX, Properties, Remark
from slacktide_rm.config.yarn.tree import ROOT
from slacktide_scheduler.settings import QueueSettings

_LEAF_ONLY = ("maximum-applications", "user-limit-factor", "minimum-user-limit-percent")
# By the start of what follows the queue's path, if there is one.
_REASONS = {
    ("maximum-am-resource-percent",): "job managers run in the server and take no resources",
    ("node-locality-delay", "rack-locality"): (
        "YARN counts missed offers; Slacktide waits for locality_wait, and only under short-first"
    ),
    ("accessible-node-labels", "default-node-label-expression"): (
        "queues are not tied to nodes; a job picks labels with --require"
    ),
    ("acl_application_max_priority", "default-application-priority", "workflow-priority"): (
        "priorities here run from 1 to 5; see max_priority"
    ),
    ("ordering-policy",): "one order serves the whole cluster; see order",
    ("auto-create-child-queue", "auto-queue-creation", "leaf-queue-template"): (
        "queues are not created on demand; add a table for each"
    ),
    ("mapping-rule-json",): "rules in JSON are not read; write them as [[mapping]] tables",
    ("user-settings", "user."): "there are no settings for one user, or limits on a user's jobs",
    ("intra-queue-preemption",): "preemptible covers preemption of every kind",
    ("maximum-allocation-",): "YARN ignores it beside maximum-allocation, or outside a queue",
    (
        "reservable",
        "reservation-",
        "acl_administer_reserv",
        "acl_list_reserv",
        "acl_submit_reserv",
    ): ("capacity cannot be booked ahead"),
    ("acl_submit_jobs", "acl_administer_jobs", "acl_administer_queues"): (
        "YARN ignores it too; it reads acl_submit_applications and acl_administer_queue"
    ),
    ("per-node-heartbeat", "schedule-asynchronously", "multi-node", "application.fail-fast"): (
        "it tunes the workings of YARN itself"
    ),
}


def leftovers(properties: Properties, tree: Iterable[QueueSettings]) -> list[Remark]:
    paths = {ROOT, *(f"{ROOT}.{queue.name}" for queue in walk(tree))}
    return [Remark(name, _reason(name, paths), lost=True) for name in properties.unread()]


def _reason(name: str, paths: set[str]) -> str:
    if not name.startswith(PREFIX):
        return f"only keys that start with {PREFIX} are read"
    parts = name.removeprefix(PREFIX).split(".", MAX_DEPTH + 1)
    depth = 0
    while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) in paths:
        depth += 1
    rest = ".".join(parts[depth:])
    if depth and rest in _LEAF_ONLY:
        return "YARN ignores it too on a queue that has children"
    if rest == "priority":
        return "queues have no priority; jobs do"
    for starts, reason in _REASONS.items():
        if rest.startswith(starts):
            return reason
    if depth and len(parts) > depth + 1:
        return f"there is no such queue: {'.'.join(parts[:depth])}.queues lacks {parts[depth]}"
    return "Slacktide has no such setting"
