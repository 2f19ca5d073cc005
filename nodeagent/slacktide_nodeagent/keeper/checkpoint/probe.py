"""This finds out whether the node can move a task of one account, by moving a small one."""

import os
import select
import signal
import subprocess

from slacktide_nodeagent.keeper.checkpoint import linux, mounts
from slacktide_nodeagent.keeper.checkpoint.dump import dump
from slacktide_nodeagent.keeper.checkpoint.orders import (
    CannotMove,
    CriuOrder,
    DumpOrder,
    RestoreOrder,
)
from slacktide_nodeagent.keeper.checkpoint.restore import restore

_EXIT_CODE = 42
_FOLDER = "/dev/shm"


def probe(order: CriuOrder) -> None:
    """Call this in a process of its own. It raises `CannotMove` if tasks cannot move."""
    if not os.path.exists("/proc/self/ns/time"):
        raise CannotMove("the kernel has no time namespaces")
    _go_on_as_init()
    image = f"{_FOLDER}/image"
    task = subprocess.Popen(
        ["/bin/sh", "-c", f"kill -STOP $$; exit {_EXIT_CODE}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        user=order.uid,
        group=order.gid,
        extra_groups=order.groups,
        start_new_session=True,
    )
    try:
        os.waitid(os.P_PID, task.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        dump(DumpOrder(**vars(order), image=image, pid=task.pid, roots=[task.pid]))
    finally:
        task.send_signal(signal.SIGKILL)
        task.wait()
    restored = restore(RestoreOrder(**vars(order), image=image), [])
    os.kill(restored.pid, signal.SIGCONT)
    code = restored.wait()
    os.wait()
    if code != _EXIT_CODE:
        raise CannotMove(f"a trial task ended with code {code} after it was restored")


def _go_on_as_init() -> None:
    """No process or file of the trial then outlives the probe, however that ends."""
    try:
        linux.unshare(linux.CLONE_NEWPID)
    except PermissionError:
        raise CannotMove("the agent may not make namespaces, as in most containers") from None
    ends = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, ends)
    linux.signal_at_parents_death(signal.SIGTERM)
    if init := os.fork():
        # The line is readable if the agent has died already.
        if not select.select([0], [], [], 0)[0]:
            signal.sigwait(ends)
        os.kill(init, signal.SIGKILL)
        os.wait()
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ends)
    mounts.make_private()
    linux.mount("tmpfs", _FOLDER, "tmpfs", 0, "mode=700")
