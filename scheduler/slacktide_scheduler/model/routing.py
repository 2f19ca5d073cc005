"""This module picks the queue that a new job goes to."""

from typing import NamedTuple

from slacktide_scheduler.model.queues import Queue, QueueTree
from slacktide_scheduler.model.work import HIGHEST_PRIORITY
from slacktide_scheduler.settings import LONG_QUEUE, SHORT_QUEUE, Policy, QueueMapping


class Submitter(NamedTuple):
    name: str
    # The primary group first.
    groups: tuple[str, ...] = ()
    admin: bool = False
    # A priority that they may use whatever a queue allows.
    max_priority: int = 0

    @property
    def granted_priority(self) -> int:
        return HIGHEST_PRIORITY if self.admin else self.max_priority

    def may_administer(self, queue: Queue) -> bool:
        return self.admin or queue.settings.admins.admits(self.name, frozenset(self.groups))

    def may_submit(self, queue: Queue) -> bool:
        submitters = queue.settings.submitters
        return self.may_administer(queue) or submitters.admits(self.name, frozenset(self.groups))

    def highest_priority(self, queue: Queue) -> int:
        return max(queue.settings.max_priority, self.granted_priority)


class QueueChoice(NamedTuple):
    """A route is the queue that a new job goes to."""

    queue: Queue
    # It was chosen by estimated work, so a better estimate may still move it.
    filtered: bool = False


def find_leaf(tree: QueueTree, name: str) -> Queue | None:
    """Find a leaf by its full path or, if only one has it, by the last part of that."""
    if name in tree.by_name and not tree.by_name[name].children:
        return tree.by_name[name]
    matches = [leaf for leaf in tree.leaves if leaf.name.rpartition(".")[2] == name]
    return matches[0] if len(matches) == 1 else None


def filter_queues(tree: QueueTree, policy: Policy) -> tuple[Queue, Queue] | None:
    """`short` and `long`, if jobs are sorted into them."""
    short, long = find_leaf(tree, SHORT_QUEUE), find_leaf(tree, LONG_QUEUE)
    return (short, long) if short and long and policy.default_queue is None else None


def route(
    tree: QueueTree, policy: Policy, submitter: Submitter, named: str | None, work: float
) -> QueueChoice | None:
    """None if the named queue does not exist, or if none is named and nothing decides."""
    for mapping in policy.mappings:
        if (named is None or mapping.override) and (queue := _mapped(tree, mapping, submitter)):
            return QueueChoice(queue)
    if name := named or policy.default_queue:
        queue = find_leaf(tree, name)
        return QueueChoice(queue) if queue else None
    if classes := filter_queues(tree, policy):
        short, long = classes
        return QueueChoice(short if work <= policy.short_job_core_seconds else long, filtered=True)
    return QueueChoice(tree.leaves[0]) if len(tree.leaves) == 1 else None


def _mapped(tree: QueueTree, mapping: QueueMapping, submitter: Submitter) -> Queue | None:
    if mapping.user not in (None, submitter.name) or mapping.group not in (None, *submitter.groups):
        return None
    # A dot in a name would otherwise step into another part of the tree.
    user = submitter.name.replace(".", "_dot_")
    group = submitter.groups[0].replace(".", "_dot_") if submitter.groups else ""
    return find_leaf(tree, mapping.queue.replace("{user}", user).replace("{group}", group))
