"""This module decides what becomes of a backup's jobs, since the cluster went on after it."""

from dataclasses import dataclass

from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import Cause, Reason
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import Changes
from slacktide_rm.core.records import Snapshot
from slacktide_scheduler.settings import Policy

_MAY_HAVE_RUN = Cause(
    Reason.NODE_LOST, "it runs at most once, and may have run after the backup that was restored"
)
_MAY_HAVE_GONE_ON = "its checkpoint may have been used after the backup that was restored"


@dataclass(frozen=True, slots=True)
class Restored:
    """This is what restoring a backup did to its jobs."""

    changes: Changes
    unfinished_jobs: int
    # Those that will not run again, unless someone retries them.
    at_most_once_tasks: int
    # By then every node has stopped or frozen what the old incarnation gave it.
    not_before: float


def after_restore(snapshot: Snapshot, policy: Policy, lease_seconds: float, now: float) -> Restored:
    """Any task that had not ended may be running, even on a node that the backup never knew."""
    longest = max([lease_seconds, *(node.lease_seconds for node in snapshot.nodes)])
    # With a margin, as for a silent node.
    not_before = now + longest * 1.1 + 1
    for stored in snapshot.jobs:
        stored.record.not_before = not_before
    cluster = Cluster(policy, now, lease_seconds=lease_seconds, snapshot=snapshot)
    at_most_once = 0
    for manager in list(cluster.jobs.managers.values()):
        manager.save()
        # Last stage first, so that each ends for this cause and not as a dependant.
        for stage in reversed(manager.stages):
            if stage.spec.at_most_once:
                at_most_once += len(stage.placed) + manager.end_unplaced(
                    stage, ALL_TASKS, TaskState.CANCELLED, _MAY_HAVE_RUN, now
                )
    for live in list(cluster.attempts.by_id.values()):
        # Even one that was waiting for its program's command may have got it.
        live.sent = True
    for live in list(cluster.attempts.by_id.values()):
        cluster.attempts.lose(live, "the cluster was restored from a backup", now)
    for manager in list(cluster.jobs.managers.values()):
        for stage in manager.stages:
            if stage.spec.checkpoint is Checkpoint.PROCESS:
                for index in list(stage.saved):
                    stage.requeued[index].move_failure = _MAY_HAVE_GONE_ON
                    manager.start_over(stage.requeued[index], _MAY_HAVE_GONE_ON, now)
    changes = cluster.step(now).changes
    return Restored(changes, len(cluster.jobs.managers), at_most_once, not_before)
