"""This module decides which queue a job goes to, and whether its user may put it there."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from slacktide._formats.job_rules import check_priority
from slacktide._formats.names import suggestion
from slacktide._formats.stage_rules import (
    EVERY_NEEDS_SELF,
    check_stage,
    checkpoint_conflict,
    stage_indices,
)
from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide.spec import Checkpoint, StageSpec
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.records import JobRecord
from slacktide_jobmanager.sizes import shape_of
from slacktide_rm.core.jobs import time_limits
from slacktide_rm.core.phrases import amount, some_of
from slacktide_scheduler.model import routing
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES, MEMORY, Shape
from slacktide_scheduler.model.routing import QueueChoice, Submitter
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Policy


def choose_queue(
    scheduler: Scheduler,
    submitter: Submitter,
    named: str | None,
    work: float,
    stages: Sequence[StageSpec] = (),
) -> QueueChoice:
    route = routing.route(scheduler.queues, scheduler.policy, submitter, named, work)
    if route is None:
        leaves = [leaf.name for leaf in scheduler.queues.leaves]
        choices = f"the queues are {some_of(leaves, 12)}"
        if named is None:
            raise InvalidInput(f"this cluster has no default queue, so give --queue: {choices}")
        hint = suggestion(named, leaves) or f"; {choices}"
        raise InvalidInput(f"there is no queue {named[:110]!r} that takes jobs{hint}")
    if route.filtered and time_limits.refusal_of(route.queue, stages):
        # However little its work, it asks for more time than `short` gives.
        classes = routing.filter_queues(scheduler.queues, scheduler.policy)
        if classes and submitter.may_submit(classes[1]):
            route = route._replace(queue=classes[1])
    check_may_submit(route.queue, submitter)
    return route


def estimated_work(context: ManagerContext, record: JobRecord, specs: Iterable[StageSpec]) -> float:
    """In core-seconds."""
    estimates, policy = context.estimates, context.scheduler.policy
    default = estimates.guess(record, policy.default_estimate_seconds)
    return sum(
        len(stage_indices(stage)[0])
        * (estimates.of(record, stage) or default)
        * (stage.millicores * stage.nodes / 1000)
        for stage in specs
    )


def check_may_submit(queue: Queue, submitter: Submitter) -> None:
    if not submitter.may_submit(queue):
        raise AccessDenied(
            f"{submitter.name} may not submit to queue {queue.name}: "
            "choose another with --queue, or ask an admin"
        )


def may_move_to_long(scheduler: Scheduler, submitter: Submitter) -> bool:
    classes = routing.filter_queues(scheduler.queues, scheduler.policy)
    return classes is not None and submitter.may_submit(classes[1])


def check_entry(queue: Queue, by: Submitter, priority: int, leaving: Queue | None = None) -> None:
    """For a job that is new, or comes from the queue that it is `leaving`."""
    check_has_room(queue, leaving)
    check_may_use_priority(queue, by, priority)


def check_has_room(queue: Queue, leaving: Queue | None = None) -> None:
    if queue.settings.stopped:
        raise Refused(
            f"queue {queue.name} is stopped and takes no new jobs: submit to another with --queue"
        )
    for ancestor in queue.lineage:
        limit = ancestor.settings.max_jobs
        is_counted = leaving is not None and ancestor in leaving.lineage
        if limit is not None and len(ancestor.jobs) - is_counted >= limit:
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


def fit_to_queue(
    queue: Queue,
    policy: Policy,
    stages: Iterable[StageSpec],
    *,
    new: bool = False,
    managed: bool = False,
) -> list[StageSpec]:
    """This is the one check of stages against a queue's rules, for a submit, retry or update.

    Returns them as they are stored and sent to nodes, which know nothing of queues. Only `new` ones
    take the queue's defaults, and only those have been checked in themselves already.
    """
    fitted = []
    for given in stages:
        if not new:
            # Its rows may be many, and have not changed.
            check_stage(replace(given, each_row=None))
        spec = _with_defaults(queue, policy, given, managed=managed) if new else given
        _check_size(queue, shape_of(spec, policy), spec.nodes)
        if (spec.grace_seconds or 0) > queue.settings.max_grace_seconds:
            spec = replace(spec, grace_seconds=queue.settings.max_grace_seconds)
        fitted.append(spec)
    time_limits.check(queue, fitted)
    return fitted


def _with_defaults(queue: Queue, policy: Policy, spec: StageSpec, *, managed: bool) -> StageSpec:
    settings, checkpoint, memory = queue.settings, spec.checkpoint, spec.memory_bytes
    # A program's workers hold connections to it, and it replaces them itself.
    if checkpoint is None and settings.checkpoint != Checkpoint.NONE and not managed:
        wanted = Checkpoint(settings.checkpoint)
        checkpoint = None if checkpoint_conflict(spec, wanted) else wanted
    elif checkpoint is Checkpoint.NONE:
        checkpoint = None
    if spec.checkpoint_every_seconds is not None and checkpoint is not Checkpoint.SELF:
        raise InvalidInput(EVERY_NEEDS_SELF)
    if spec.max_memory_bytes and not memory:
        # A task can only be seen to run out of a limit that is enforced.
        usual = shape_of(spec, policy).memory_bytes or spec.max_memory_bytes
        memory = min(usual, spec.max_memory_bytes, settings.max_task_memory_bytes or usual)
    if (checkpoint, memory) == (spec.checkpoint, spec.memory_bytes):
        return spec
    return replace(spec, checkpoint=checkpoint, memory_bytes=memory)


def _check_size(queue: Queue, shape: Shape, nodes: int) -> None:
    limits = {
        CORES: queue.settings.max_task_millicores,
        MEMORY: queue.settings.max_task_memory_bytes,
    }
    for resource, on_each_node in shape.amounts:
        limit, wanted = limits.get(resource), on_each_node * nodes
        if limit is not None and wanted > limit:
            raise Refused(
                f"a task in queue {queue.name} may have at most {amount(resource, limit)}, "
                f"not {amount(resource, wanted)}"
            )
