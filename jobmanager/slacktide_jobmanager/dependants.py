"""This module passes the end of a stage's tasks on to the stages that wait for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from slacktide._formats.indices import Indices, parse_selection
from slacktide.spec import TaskState
from slacktide_jobmanager.records import Cause, Reason
from slacktide_jobmanager.stage import Stage

if TYPE_CHECKING:
    from slacktide_jobmanager.manager import JobManager

_ALL = parse_selection("").runs


class _Dependants(NamedTuple):
    stage: Stage
    spans: list[range]
    # Each is linked to the task that failed by `after_each` alone, and so has the same index.
    paired: bool


def pass_on_failure(manager: JobManager, stage: Stage, ended: Indices, now: float) -> None:
    _cancel(manager, stage, _dependants(stage, ended, paired=True), now)


def cancel_if_barred(manager: JobManager, stage: Stage, now: float) -> None:
    """For a stage that is added after one that it needs has failed."""
    if failed := next((upstream for upstream in stage.upstream if upstream.doomed), None):
        _cancel(manager, failed, [_Dependants(stage, _ALL, False)], now)


def pass_on_end(manager: JobManager, stage: Stage, now: float) -> None:
    """Bring the stage up to date, and if that was its last task, those that waited for all."""
    manager.advance(stage, now)
    if (stage.downstream or stage.followed_by or stage.partner_of) and stage.ended:
        for later in (*stage.downstream, *stage.followed_by, *stage.partner_of):
            manager.advance(later, now)


def _dependants(stage: Stage, ended: Indices, *, paired: bool) -> list[_Dependants]:
    """What waits directly for these tasks of the stage, and has not been dealt with."""
    whole = [] if stage.dependants_cancelled else stage.downstream
    stage.dependants_cancelled = True
    return [
        *(_Dependants(later, _ALL, False) for later in whole),
        *(_Dependants(later, ended.spans(), paired) for later in stage.partner_of),
    ]


def _cancel(manager: JobManager, failed: Stage, reached: list[_Dependants], now: float) -> None:
    of_stage = Cause(Reason.DEPENDENCY, f"stage {failed.spec.name} did not succeed")
    of_task = Cause(Reason.DEPENDENCY, f"its task in stage {failed.spec.name} did not succeed")
    while reached:
        stage, spans, paired = reached.pop()
        cause = of_task if paired else of_stage
        if ended := manager.end_waiting(stage, Indices(spans), TaskState.CANCELLED, cause, now):
            pass_on_end(manager, stage, now)
            reached += _dependants(stage, ended, paired=paired)
