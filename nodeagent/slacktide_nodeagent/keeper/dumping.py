"""This is one dump of a task, from the start of its helper until the task ends or goes on."""

import os
import signal

from slacktide_nodeagent.keeper import offshoot, procfs
from slacktide_nodeagent.keeper.checkpoint.orders import HELPER_COMMAND, order_line
from slacktide_nodeagent.keeper.helper_line import HelperLine
from slacktide_nodeagent.keeper.process_tree import ProcessTree
from slacktide_nodeagent.keeper.protocol import Dump, Spawn


class TaskDump:
    """This dump holds its task still. Until the helper answers, only that may touch the task."""

    def __init__(
        self, order: Dump, spawn: Spawn, tree: ProcessTree, apart: set[int], pipes: list[int]
    ) -> None:
        """The task must be frozen. `apart` is the reaper's, and has the helper while it lives."""
        self.order = order
        # Nobody wants it any more. It is left to finish, since killing CRIU may damage the task.
        self.dropped = False
        self.next_order: Dump | None = None
        self._tree, self._apart = tree, apart
        line = order_line(
            *(spawn.uid, spawn.gid, spawn.groups),
            timeout_seconds=order.timeout_seconds,
            image=order.image,
            pid=tree.command,
            roots=list(tree.roots),
            cgroup=tree.freezer,
            pipes=pipes,
            folders=spawn.folders,
        )
        self.line = HelperLine(line, order.timeout_seconds)
        try:
            self._pid = offshoot.fork("slacktide-dump", self.line.its_end, self._become_helper)
        except OSError:
            self.line.close()
            raise
        finally:
            os.close(self.line.its_end)
        apart.add(self._pid)
        tree.stopped_by_criu = True

    @property
    def under_way(self) -> bool:
        return self.line.answer is None

    @property
    def is_good(self) -> bool:
        """It is whole, and no thread has run since, as one would after a SIGCONT from its owner."""
        switches = (self.line.answer or {}).get("switches")
        return switches is not None and switches == procfs.switches(self._tree.members())

    def end_helper(self) -> None:
        """CRIU dies with it."""
        if self._pid in self._apart:
            os.kill(self._pid, signal.SIGKILL)

    def _become_helper(self) -> None:
        os.setsid()
        # It then dies with the task if the keeper does.
        procfs.set_own_mark(self._tree.mark)
        os.dup2(self.line.its_end, 0)
        os.execv(HELPER_COMMAND[0], [*HELPER_COMMAND, "dump"])
