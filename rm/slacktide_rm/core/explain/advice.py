"""This module lists the reasons that `why` can give, and words remedies for whoever asks."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from slacktide.spec import TaskState
from slacktide_jobmanager.records import JobRecord, Reason
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.routing import Submitter


class Wait(enum.StrEnum):
    """These are the reasons that `why` gives, besides those in `Reason` that a task records."""

    HELD = "held"
    NO_NODES = "no_nodes"
    NO_SUCH_LABEL = "no_such_label"
    NO_SUCH_NODE = "no_such_node"
    TOO_LARGE = "too_large"
    NODES_SHRUNK = "nodes_shrunk"
    NODES_AWAY = "nodes_away"
    NODE_ENDS = "node_ends"
    MAX_ACTIVE_JOBS = "max_active_jobs"
    QUEUE_MAX = "queue_max"
    USER_MAX = "user_max"
    NODE_DOUBTED = "node_doubted"
    NO_ROOM = "no_room"
    RESERVATION = "reservation"
    LOCALITY = "locality"
    BETTER_NODE = "better_node"
    ARRAY_LIMIT = "array_limit"
    RESTORED = "restored"
    BEGIN_TIME = "begin_time"
    SINGLETON = "singleton"
    NODE_SILENT = "node_silent"
    QUEUED = "queued"
    STARTING = "starting"
    STOPPING = "stopping"
    GRANTED = "granted"
    SAVING = "saving"
    RESTORING = "restoring"
    CANNOT_RESTORE = "cannot_restore"


class Verdict(NamedTuple):
    """A verdict says what holds a task back, and what would let it go on."""

    # A task that nothing holds back has its state here.
    reason: Wait | Reason | TaskState
    summary: str
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class Asker:
    """This is the person who asks `why`. What they may not do becomes a request to another."""

    rights: Submitter
    # A viewer may change nothing, not even a job that bears their name.
    is_viewer: bool = False

    @classmethod
    def owner_of(cls, job: JobRecord) -> "Asker":
        return cls(Submitter(job.user, max_priority=job.granted_priority))

    def owns(self, job: JobRecord) -> bool:
        return self.rights.admin or (self.rights.name == job.user and not self.is_viewer)

    def controls(self, job: JobRecord, queue: Queue) -> bool:
        return self.owns(job) or (self.rights.may_administer(queue) and not self.is_viewer)

    def as_admin(self, action: str) -> str:
        return action if self.rights.admin else f"ask an admin to {action}"

    def as_owner(self, job: JobRecord, action: str) -> str:
        return action if self.owns(job) else f"ask {job.user} to {action}"

    def release(self, job: JobRecord, queue: Queue) -> str:
        action = run(f"release {job.id}")
        return action if self.controls(job, queue) else self.as_owner(job, action)

    def prioritise(self, job: JobRecord, queue: Queue, priority: int) -> str:
        action = run(f"priority {job.id} {priority}")
        if self.controls(job, queue) and priority <= self.rights.highest_priority(queue):
            return action
        if priority <= queue.settings.max_priority:
            return self.as_owner(job, action)
        return self.as_admin(action)

    def raise_setting(self, key: str, queue: Queue) -> str:
        return self.as_admin(f"raise {key} under [queue.{queue.name}] and {run('reload')}")


def run(arguments: str) -> str:
    return f"run `slacktide {arguments}`"


def size_argument(size_bytes: int) -> str:
    """Rounded down, so that it never asks for more than there is."""
    for shift, unit in ((30, "G"), (20, "M")):
        if size_bytes >> shift and not size_bytes % 2**shift:
            return f"{size_bytes >> shift}{unit}"
    return f"{size_bytes >> 20}M" if size_bytes >> 20 else f"{size_bytes}B"


def advice_in(refusal: str) -> tuple[str, str]:
    """Splits a node's refusal into its cause and its advice, which follows the last semicolon."""
    cause, found, advice = refusal.rpartition("; ")
    return (cause, advice) if found else (refusal, "ask the node's operator to mend that")
