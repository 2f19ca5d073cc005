"""This has tasks dumped as the agent orders, and lets them go on if that fails."""

import os
from collections.abc import Callable

from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper.dumping import TaskDump
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.keeper.task import KeptTask


class Dumper:
    """This starts the dumps of tasks, and acts on how each turns out."""

    def __init__(
        self,
        poller: Poller,
        apart: set[int],
        send: Callable[[protocol.Event], None],
        apply_holds: Callable[[KeptTask], None],
    ) -> None:
        self._poller, self._apart = poller, apart
        self._send, self._apply_holds = send, apply_holds

    def begin(self, task: KeptTask, order: protocol.Dump) -> None:
        if task.dump and task.dump.under_way:
            task.dump.dropped, task.dump.next_order = True, order
        elif failure := _obstacle(task) or self._start(task, order):
            self._send(protocol.Dumped(task.key, order.image, failure=failure))
            self.drop(task)

    def drop(self, task: KeptTask) -> None:
        if task.dump and task.dump.under_way:
            task.dump.dropped, task.dump.next_order = True, None
        elif not task.stopping:
            task.dump = None
            self._apply_holds(task)

    def _start(self, task: KeptTask, order: protocol.Dump) -> str:
        task.set_frozen(True)
        # The kernel forgets the CPU time of what is killed along with its init.
        task.processes.measure()
        pipes = [os.fstat(capture.pipe).st_ino for capture in task.captures]
        try:
            task.dump = dump = TaskDump(order, task.order, task.tree, self._apart, pipes)
        except OSError as error:
            return f"the node cannot start a process: {error.strerror}"
        dump.line.listen(self._poller, lambda: self._conclude(task, dump))
        return ""

    def _conclude(self, task: KeptTask, dump: TaskDump) -> None:
        if task.stopping:
            return
        answer = dump.line.answer or {}
        failure = answer.get("failure", "")
        if answer.get("damaged"):
            task.stop("evicted", f"it could not be saved: {failure}", grace_seconds=0)
        if not dump.dropped:
            self._send(
                protocol.Dumped(task.key, dump.order.image, answer.get("needs", ""), failure)
            )
        if dump.next_order:
            self.begin(task, dump.next_order)
        elif failure or dump.dropped:
            self.drop(task)


def _obstacle(task: KeptTask) -> str:
    if task.runner:
        return "it runs in a container, and so needs --checkpoint self"
    if task.starting:
        return "it had yet to start"
    if task.stopping:
        return "it was being stopped"
    return "its command has ended" if task.tree.command_is_over else ""
