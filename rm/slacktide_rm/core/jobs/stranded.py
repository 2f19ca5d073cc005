"""This module gives up the checkpoints that no node is left to restore."""

from collections.abc import Iterator

from slacktide.spec import Checkpoint
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.nodes.prospects import Prospects


def review(context: ManagerContext, prospects: Prospects, now: float) -> None:
    """A task starts over only if it then has somewhere to run. In an empty pool it waits."""
    nodes_changed, prospects.changed = prospects.changed, False
    for stage, manager in list(context.saved_stages.items()):
        if not stage.saved:
            del context.saved_stages[stage]
        elif nodes_changed or stage in context.changed_stages:
            for index in list(_stranded(stage, prospects)):
                _give_up(manager, stage, index, now)


def _stranded(stage: Stage, prospects: Prospects) -> Iterator[int]:
    # Tasks that no node has declined all fare alike. One that cannot start over may as well wait.
    needs_criu = stage.spec.checkpoint is Checkpoint.PROCESS and not stage.spec.at_most_once
    declined = stage.saved.keys() & stage.cannot_restore.keys()
    if needs_criu:
        declined |= stage.saved.keys() & stage.request.refusals.keys()
    if needs_criu and _has_only_fresh_starts(stage, None, prospects):
        yield from (index for index in stage.saved if index not in declined)
    yield from (i for i in sorted(declined) if _has_only_fresh_starts(stage, i, prospects))


def _has_only_fresh_starts(stage: Stage, index: int | None, prospects: Prospects) -> bool:
    return not prospects.could_restore(stage, index) and prospects.could_run(stage, index)


def _give_up(manager: JobManager, stage: Stage, index: int, now: float) -> None:
    task = stage.requeued[index]
    if index not in stage.cannot_restore:
        task.move_failure = "no node that could run it can restore processes"
    manager.start_over(task, "no node can restore its checkpoint", now)
