"""This module lines tiny tasks up on their nodes, and recalls those that may no longer start."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

from slacktide._formats.gpu_models import GPU
from slacktide.spec import JobSpec, StageSpec
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Cause, Reason
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts, command_key
from slacktide_rm.core.jobs.registry import Jobs
from slacktide_rm.core.nodes.membership import Members
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.passes import convoys

# Each is an attempt to make and write, and a step must not keep heartbeats waiting.
_FOLLOWERS_PER_STEP = 5_000

# The options that a task in a convoy may have. With any other it gets no convoy, so a new option is
# safe until it is listed here. Some that must stay out, and why:
# - `at_most_once`: a node that is lost may have started any follower.
# - `exclusive`: a whole node belongs to one attempt.
# - `image`, `bundle`: they do work that the command's run time does not show.
SAFE_OPTIONS = frozenset(
    {"name", "after", "env"}
    | {"stages", "queue", "priority", "after_any", "singleton", "held", "begin_at"}
    | {"umask", "limits", "streamed", "command", "cwd", "stdout", "stderr", "append"}
    | {"millicores", "memory_bytes", "require", "only_nodes", "exclude_nodes", "on_shrink"}
    | {"estimate_seconds", "time_limit_seconds", "retries", "array", "each_row", "after_each"}
    | {"max_memory_bytes", "notify", "notify_to", "max_failures", "collect"}
    # `_needs_its_own` rules out some of their values.
    | {"each_input", "inputs", "cache", "resources"}
    # This does nothing without a bundle.
    | {"files"}
)


@functools.cache
def _unsafe_defaults(kind: type) -> list[tuple[str, object]]:
    return [
        (field.name, field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(kind)
        if field.name not in SAFE_OPTIONS
    ]


def _has_only_safe_options(spec: JobSpec | StageSpec) -> bool:
    kind: type = type(spec)
    for name, default in _unsafe_defaults(kind):
        value = getattr(spec, name)
        # The journal gives lists where the wire gives tuples.
        if value != default and (value, default) != ([], ()):
            return False
    return True


def _needs_its_own(stage: Stage) -> bool:
    """Whether a task must be given copies or devices. The task ahead might spoil a copy."""
    return stage.has_files or stage.copies_inputs or GPU in stage.spec.resources


def _may_fail_unseen(spec: StageSpec) -> bool:
    """Files that cannot be collected fail a task long after its successor has started."""
    return bool(spec.collect) and spec.max_failures is not None


class Convoys:
    def __init__(
        self, context: ManagerContext, jobs: Jobs, members: Members, attempts: LiveAttempts
    ) -> None:
        self._context = context
        self._scheduler = context.scheduler
        self._jobs = jobs
        self._members = members
        self._attempts = attempts
        # The requests that have followers in a queue with a maximum, and some that had.
        self._capped: dict[Request, None] = {}

    def form(self, granted: Sequence[LiveAttempt], now: float) -> None:
        """Line up followers behind the attempts that a pass has just placed."""
        attempts = self._attempts
        if self._capped:
            self._keep_to_maxima()
        enough = len(attempts.followers) + _FOLLOWERS_PER_STEP
        leaders_by_node = defaultdict[str, list[LiveAttempt]](list)
        for live in granted:
            leaders_by_node[live.attempt.node].append(live)
        for leaders in leaders_by_node.values():
            for place, leader in enumerate(leaders):
                if len(attempts.followers) >= enough:
                    return
                # Convoys that ended together would leave the whole node waiting for the next.
                part = 1 - place / len(leaders)
                for follower in self._scheduler.followers(
                    leader.allocation, self._record, part, now
                ):
                    attempts.line_up(self._jobs.managers[follower.job.id], follower, leader)
                    if follower.job.queue.is_capped:
                        self._capped[follower.request] = None

    def review(self, now: float) -> None:
        """Take back the followers of held jobs, broken arrays, and nodes that cannot start them."""
        attempts = self._attempts
        if not attempts.followers:
            return
        for live in attempts.followers_never_received():
            cause = Cause(Reason.DECLINED, f"{live.attempt.node} reconnected before it started")
            attempts.end(live, AttemptOutcome.DECLINED, cause, now)
        for record in self._context.changes.jobs.values():
            if not (manager := self._jobs.managers.get(record.id)):
                continue
            for stage in manager.stages if manager.job.followers else ():
                if record.held or stage.has_failed_too_often:
                    attempts.recall(attempts.of(stage.placed.values()))
        for name in self._members.changed:
            node = self._scheduler.nodes.find(name)
            if node and not node.open:
                attempts.recall(attempts.on(name))

    def _keep_to_maxima(self) -> None:
        """Only a pass works out the maxima, so this follows one."""
        self._capped = {request: None for request in self._capped if request.job.followers}
        for request in filter(convoys.is_past_a_maximum, self._capped):
            placed = self._jobs.managers[request.job.id].stages[request.stage].placed
            self._attempts.recall(self._attempts.of(placed.values()))

    def _record(self, request: Request) -> convoys.TrackRecord | None:
        """The record of the request's command, or None if its tasks must not wait in a convoy."""
        manager = self._jobs.managers[request.job.id]
        stage = manager.stages[request.stage]
        # A managed job's program launches what it likes.
        if manager.record.managed or _needs_its_own(stage) or _may_fail_unseen(stage.spec):
            return None
        record = self._attempts.track_records.get(command_key(manager, stage))
        if record and _has_only_safe_options(stage.spec) and _has_only_safe_options(manager.spec):
            return record
        return None
