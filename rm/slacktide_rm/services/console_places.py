"""This module finds the attempt that a client wants a console in."""

from itertools import islice

from slacktide._formats.text import quoted
from slacktide.api.v1 import consoles_pb2 as pb
from slacktide.errors import InvalidInput, Refused
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import Attempt
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.jobs.registry import no_such_stage
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup

_EXAMPLES = 3


def attempt_for_guest(
    runtime: Runtime, request: pb.LocateRequest, own: LiveAttempt | None
) -> Attempt:
    """`own` is the caller's attempt, if the caller is a task."""
    manager, name = lookup.live_manager(runtime, request.job), request.stage
    index = request.index if request.HasField("index") else None
    if own and name in ("", own.stage.spec.name):
        name, index = own.stage.spec.name, own.task.index if index is None else index
    if name and name not in manager.stages_by_name:
        raise no_such_stage(request.job, name, list(manager.stages_by_name))
    tasks = (
        task
        for stage in ([manager.stages_by_name[name]] if name else manager.stages)
        for task in (stage.placed.values() if index is None else [stage.placed.get(index)])
        if task
    )
    lives = (live for task in tasks for live in runtime.cluster.attempts.of([task]))
    members = (live.member_on(request.node) if request.node else live for live in lives)
    found = list(islice(filter(None, members), _EXAMPLES))
    if not found:
        which = "task" if index is None else f"task {index}"
        where = f" on {quoted(request.node)}" if request.node else ""
        raise Refused(
            f"no {which} of job {request.job} is running{where}: "
            f"see `slacktide status {request.job}`"
        )
    if len(found) > 1:
        several_stages = len({live.stage.spec.name for live in found}) > 1
        examples = " or ".join(
            f"--stage {live.stage.spec.name} " * several_stages + f"--task {live.task.index}"
            for live in sorted(found, key=lambda live: live.task.index)
        )
        raise InvalidInput(
            f"job {request.job} is running several tasks: choose one, like {examples}"
        )
    return found[0].attempt


def attempt_of_command(runtime: Runtime, job: int) -> Attempt | None:
    """That of an interactive job, which may have ended already. None until it has started."""
    with runtime.reader.one_moment() as reader:
        record = lookup.stored_record(reader, job)
        stages = reader.stages(job)
        if not (stages and reader.stage_outline(stages[0]).interactive):
            raise Refused(f"job {job} is not interactive: enter it with `slacktide exec`")
        for task in reader.placed_tasks(stages[0], ALL_TASKS, (), 1):
            if task.attempt and task.attempt.started_at is not None:
                return task.attempt
    if record.state.ended:
        raise Refused(f"job {job} has ended without having started")
    return None
