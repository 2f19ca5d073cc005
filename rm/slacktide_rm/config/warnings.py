"""This module finds what a valid configuration does that its author can hardly want."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from slacktide._formats.toml import read_toml
from slacktide._formats.units import format_size
from slacktide_rm.config.server import ServerConfig, from_table
from slacktide_scheduler.model.queues import Queue, QueueTree
from slacktide_scheduler.model.routing import filter_queues, find_leaf
from slacktide_scheduler.model.work import NORMAL_PRIORITY
from slacktide_scheduler.settings import AccessList, Fraction, Policy, QueueMapping


def load_and_warn(path: Path | None, warn: Callable[[str], object]) -> ServerConfig:
    """As `load` does, for a server that is about to use the file."""
    if path is None:
        return ServerConfig()
    config = from_table(table := read_toml(path), path)
    for warning in find_warnings(config.policy, is_empty=not table):
        warn(f"{path}: {warning}")
    return config


def find_warnings(policy: Policy, *, is_empty: bool) -> tuple[str, ...]:
    """An ordinary job has the default priority and one core, and names no queue."""
    if is_empty:
        return ("the file is empty or holds only comments, so every setting has its default",)
    tree = QueueTree(policy.queues)
    faults = {leaf: next(_faults(leaf, policy), None) for leaf in tree.leaves}
    found = [
        f"{jobs} go to {queues[0].name}, but {faults[queues[0]]}, or {remedy}"
        for jobs, queues, remedy in _routes(tree, policy)
        if queues and all(faults[queue] for queue in queues)
    ]
    if not found and all(faults.values()):
        found.append(f"no queue can run an ordinary job; for one, {faults[tree.leaves[0]]}")
    return tuple(found)


def _routes(tree: QueueTree, policy: Policy) -> Iterator[tuple[str, list[Queue], str]]:
    """Some jobs, the queues that they may be sent to, and how to send them elsewhere."""
    targets = {name: _targets(tree, name) for name in {each.queue for each in policy.mappings}}
    for number, mapping in enumerate(policy.mappings, 1):
        jobs = f"jobs{whose(mapping)}{'' if mapping.override else ' that name no queue'}"
        yield jobs, targets[mapping.queue], f"change mapping[{number}]"
        if not (mapping.user or mapping.group or "{" in mapping.queue):
            return
    jobs, remedy = "jobs that name no queue", "name another in scheduling.default_queue"
    if policy.default_queue or len(tree.leaves) == 1:
        yield jobs, _targets(tree, policy.default_queue or tree.leaves[0].name), remedy
    elif classes := filter_queues(tree, policy):
        yield f"short {jobs}", [classes[0]], remedy
        yield f"long {jobs}", [classes[1]], remedy


def whose(mapping: QueueMapping) -> str:
    """The words that follow "job" to say which ones a mapping matches."""
    user = f" of {mapping.user}" if mapping.user else ""
    return user + (f" from group {mapping.group}" if mapping.group else "")


def _targets(tree: QueueTree, template: str) -> list[Queue]:
    if "{" not in template:
        return [leaf] if (leaf := find_leaf(tree, template)) else []
    first, *_, last = re.split(r"\{\w+\}", template)
    return [
        leaf
        for leaf in tree.leaves
        for name in (leaf.name, leaf.name.rpartition(".")[2])
        if name.startswith(first) and name.endswith(last)
    ]


def _faults(leaf: Queue, policy: Policy) -> Iterator[str]:
    """Each reason why the queue runs no ordinary job, with its remedy."""
    memory = policy.memory_bytes_per_core
    task = f"a task of one core and {format_size(memory)}"
    millicores = memory_bytes = float("inf")
    # From the top, since that is where an inherited setting has to be changed.
    for queue in reversed(leaf.lineage[:-1]):
        own, key = queue.settings, f"queue.{queue.name}"
        if own.stopped:
            yield f"{queue.name} is stopped: remove {key}.stopped"
        if isinstance(own.max, Fraction):
            part = own.max.value
            millicores, memory_bytes = (n * part if part else 0 for n in (millicores, memory_bytes))
        else:
            if own.max.millicores is not None:
                millicores = min(millicores, own.max.millicores)
            if own.max.memory_bytes is not None:
                memory_bytes = min(memory_bytes, own.max.memory_bytes)
        if millicores + 1e-6 < 1000 or memory_bytes + 1 < memory:
            yield f"the max of {queue.name} has no room for {task}: raise {key}.max"
    own, key = leaf.settings, f"queue.{leaf.name}"
    if (own.max_task_millicores or 1000) < 1000:
        yield f"{leaf.name} refuses {task}: raise {key}.max_task_cores"
    if (own.max_task_memory_bytes or memory) < memory:
        yield f"{leaf.name} refuses {task}: raise {key}.max_task_memory"
    if own.max_priority < NORMAL_PRIORITY:
        yield f"{leaf.name} refuses the default priority: raise {key}.max_priority"
    if own.submitters == own.admins == AccessList():
        yield f"only the cluster's admins may submit to {leaf.name}: add to {key}.submitters"
