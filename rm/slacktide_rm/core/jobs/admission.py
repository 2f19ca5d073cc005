"""This module decides which queue a job goes to, and whether its user may put it there."""

from collections.abc import Iterable
from dataclasses import replace

from slacktide._formats.job_rules import (
    EVERY_NEEDS_SELF,
    check_priority,
    checkpoint_conflict,
    suggestion,
)
from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide.spec import Checkpoint, StageSpec
from slacktide_jobmanager.manager import shape_of
from slacktide_rm.core.phrases import amount, some_of
from slacktide_scheduler.model import routing
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.model.routing import QueueChoice, Submitter
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Policy


def choose_queue(
    scheduler: Scheduler, submitter: Submitter, named: str | None, work: float
) -> QueueChoice:
    route = routing.route(scheduler.queues, scheduler.policy, submitter, named, work)
    if route is None:
        leaves = [leaf.name for leaf in scheduler.queues.leaves]
        choices = f"the queues are {some_of(leaves, 12)}"
        if named is None:
            raise InvalidInput(f"this cluster has no default queue, so give --queue: {choices}")
        hint = suggestion(named, leaves) or f"; {choices}"
        raise InvalidInput(f"there is no queue {named[:110]!r} that takes jobs{hint}")
    check_may_submit(route.queue, submitter)
    return route


def check_may_submit(queue: Queue, submitter: Submitter) -> None:
    if not submitter.may_submit(queue):
        raise AccessDenied(
            f"{submitter.name} may not submit to queue {queue.name}: "
            "choose another with --queue, or ask an admin"
        )


def may_move_to_long(scheduler: Scheduler, submitter: Submitter) -> bool:
    classes = routing.filter_queues(scheduler.queues, scheduler.policy)
    return classes is not None and submitter.may_submit(classes[1])


def check_has_room(queue: Queue) -> None:
    if queue.settings.stopped:
        raise Refused(
            f"queue {queue.name} is stopped and takes no new jobs: submit to another with --queue"
        )
    for ancestor in queue.lineage:
        limit = ancestor.settings.max_jobs
        if limit is not None and len(ancestor.jobs) >= limit:
            raise Refused(
                f"queue {ancestor.name} is at its max_jobs of {limit:,}: "
                "submit again when some have ended, or use an array"
            )


def check_may_use_priority(queue: Queue, submitter: Submitter, priority: int) -> None:
    check_priority(priority)
    highest = submitter.highest_priority(queue)
    if priority > highest:
        raise AccessDenied(
            f"the highest priority that {submitter.name} may use in queue {queue.name} is "
            f"{highest}, not {priority}: lower --priority, or ask an admin"
        )


def with_queue_terms(queue: Queue, spec: StageSpec, *, managed: bool) -> StageSpec:
    """The stage as it is stored and sent to nodes, which know nothing of queues."""
    settings, checkpoint, grace = queue.settings, spec.checkpoint, spec.grace_seconds
    # A program's workers hold connections to it, and it replaces them itself.
    if checkpoint is None and settings.checkpoint != Checkpoint.NONE and not managed:
        wanted = Checkpoint(settings.checkpoint)
        checkpoint = None if checkpoint_conflict(spec, wanted) else wanted
    elif checkpoint is Checkpoint.NONE:
        checkpoint = None
    if spec.checkpoint_every_seconds is not None and checkpoint is not Checkpoint.SELF:
        raise InvalidInput(EVERY_NEEDS_SELF)
    if grace is not None:
        grace = min(grace, settings.max_grace_seconds)
    if (checkpoint, grace) == (spec.checkpoint, spec.grace_seconds):
        return spec
    return replace(spec, checkpoint=checkpoint, grace_seconds=grace)


def check_task_sizes(queue: Queue, specs: Iterable[StageSpec], policy: Policy) -> None:
    limits = {
        CORES: queue.settings.max_task_millicores,
        MEMORY: queue.settings.max_task_memory_bytes,
    }
    for spec in specs:
        for resource, on_each_node in shape_of(spec, policy).amounts:
            limit, wanted = limits.get(resource), on_each_node * spec.nodes
            if limit is not None and wanted > limit:
                raise Refused(
                    f"a task in queue {queue.name} may have at most {amount(resource, limit)}, "
                    f"not {amount(resource, wanted)}"
                )
