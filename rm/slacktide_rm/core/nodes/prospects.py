"""This module says which nodes a task may yet get, whether or not they have room now."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from slacktide.spec import Checkpoint
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.records import NodeRecord
from slacktide_scheduler.scheduler import Scheduler


class Prospects:
    """With no index, each question is about a task that no node has declined."""

    def __init__(self, scheduler: Scheduler, record_of: Callable[[str], NodeRecord]) -> None:
        # Some node has come, gone, opened or closed. Whoever acts on that clears it.
        self.changed = True
        self._scheduler = scheduler
        self._record_of = record_of

    def may_yet_accept(self, live: LiveAttempt) -> bool:
        return _enough(live.stage, self._in_service(live.stage, live.task.index))

    def could_run(self, stage: Stage, index: int | None) -> bool:
        return _enough(stage, (not record.eviction for record in self._in_service(stage, index)))

    def could_restore(self, stage: Stage, index: int | None) -> bool:
        failed = () if index is None else stage.cannot_restore.get(index, ())
        needs_criu = stage.spec.checkpoint is Checkpoint.PROCESS
        able = (
            not (record.eviction or record.name in failed)
            and not (needs_criu and record.checkpoint_obstacle)
            for record in self._in_service(stage, index)
        )
        return _enough(stage, able)

    def could_move(self, live: LiveAttempt) -> bool:
        """Whether it can be saved, and has somewhere to go on."""
        return live.allocation.can_move and self.could_restore(live.stage, live.task.index)

    def _in_service(self, stage: Stage, index: int | None) -> Iterator[NodeRecord]:
        nodes = self._scheduler.nodes.could_ever_hold(stage.request.shape, stage.refused_by(index))
        records = (self._record_of(node.name) for node in nodes)
        return (record for record in records if not (record.drain or record.quarantined))


def _enough(stage: Stage, nodes: Iterable[object]) -> bool:
    """Whether as many are true as a task spans."""
    return any(islice(filter(None, nodes), stage.spec.nodes - 1, None))
