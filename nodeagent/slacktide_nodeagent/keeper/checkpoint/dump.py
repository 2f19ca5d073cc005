"""This saves a task, whether it runs, is stopped, or is frozen by its cgroup.

The task is first stopped with SIGSTOP and stays so, whatever the outcome. A cgroup that was frozen
is thawed meanwhile, since CRIU runs code within the task, and is then frozen again.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from slacktide_nodeagent.keeper import cgroup, procfs
from slacktide_nodeagent.keeper.checkpoint import criu, image, linux, processes
from slacktide_nodeagent.keeper.checkpoint.needs import NodeNeeds, mapped_files
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove, DumpOrder
from slacktide_nodeagent.keeper.rights import rights_of

# Every JVM maps such a file, whatever TMPDIR says.
_CARRIED = re.compile(r"/tmp/hsperfdata_[^/]+/\d+")
_MOST_CARRIED_BYTES = 4 * 2**20
_MOST_DELETED_FILE_BYTES = 2**30
# A message to the server has room for no more.
_MOST_NEEDS_BYTES = 256 * 1024
_FREEZERS = {"freezer.state": ("THAWED", "FROZEN"), "cgroup.freeze": ("0", "1")}


def dump(order: DumpOrder) -> tuple[str, dict[str, int]]:
    """Returns what a node needs to restore it, and the `procfs.switches` of the saved task.

    Call this in a process of its own, which may be left in the task's namespaces.
    """
    deadline = time.monotonic() + order.timeout_seconds
    try:
        return _dump_once(order, deadline)
    except CannotMove as error:
        # CRIU gives up, with the task unharmed, if a signal comes just as it enters a process.
        if "task interruption" not in str(error):
            raise
    return _dump_once(order, deadline)


def _dump_once(order: DumpOrder, deadline: float) -> tuple[str, dict[str, int]]:
    folder = Path(order.image)
    folder.mkdir(0o700)
    try:
        with _stopped(order, deadline) as members:
            _refuse_unfit(order, members)
            manifest, switches = _save(order, members, folder, deadline)
        manifest.write(folder)
        if order.uid:
            image.refuse_capabilities(folder)
        if len(needs := json.dumps(vars(manifest.needs))) > _MOST_NEEDS_BYTES:
            raise CannotMove(
                f"it has mapped {len(manifest.needs.files):,} files, which is too many"
            )
        return needs, switches
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@contextlib.contextmanager
def _stopped(order: DumpOrder, deadline: float) -> Iterator[list[int]]:
    # Those of a restored task include its init and the helper that restored it.
    ancestors = set(processes.ancestors(order.pid))

    def members() -> list[int]:
        return sorted({*procfs.descend(order.roots), *cgroup.pids_below(order.cgroup)} - ancestors)

    with contextlib.ExitStack() as afterwards:
        for name, (thawed, frozen) in _FREEZERS.items():
            control = Path(order.cgroup, name)
            if order.cgroup and control.exists() and control.read_text().strip() != thawed:
                procfs.signal_each(members(), signal.SIGSTOP)
                control.write_text(thawed)
                afterwards.callback(control.write_text, frozen)
        yield processes.stop(members, deadline)


def _refuse_unfit(order: DumpOrder, members: list[int]) -> None:
    if not processes.is_live(order.pid):
        raise CannotMove("its command has ended")
    tree = set(procfs.descend([order.pid]))
    expected = _namespaces(processes.parent(order.pid))
    for pid in filter(processes.is_live, members):
        facts = processes.facts(pid)
        name = f"its process {' '.join(facts['Name'])} ({facts['NSpid'][-1]})"
        if pid not in tree or procfs.session(pid) not in tree:
            raise CannotMove(f"{name} has detached itself, as a daemon does")
        if {*facts["Uid"]} != {str(order.uid)} or {*facts["Gid"]} != {str(order.gid)}:
            raise CannotMove(f"{name} runs as another account or group")
        if _namespaces(pid) != expected:
            raise CannotMove(f"{name} has namespaces of its own, as a container does")


def _namespaces(pid: int) -> list[str]:
    kinds = ("pid", "mnt", "user", "net", "ipc", "uts", "time")
    return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in kinds]


def _save(
    order: DumpOrder, members: list[int], folder: Path, deadline: float
) -> tuple[image.ImageManifest, dict[str, int]]:
    pid = int(processes.facts(order.pid)["NSpid"][-1])
    moving = tuple(f"{path}/" for path in order.folders.values())
    mapped = sorted(path for path in mapped_files(members) if not path.startswith(moving))
    output = folder / "criu"
    output.mkdir(0o700)
    os.chown(output, order.uid, order.gid)
    descriptor = os.open(output, os.O_RDONLY)
    # The clock reads differently within the namespaces.
    seconds, parent = deadline - time.monotonic(), processes.parent(order.pid)
    with _within_namespaces_of(parent):
        arguments = ["dump", f"--tree={pid}", f"--ghost-limit={_MOST_DELETED_FILE_BYTES}"]
        criu.run(order, arguments, descriptor, seconds)
        clocks_ns = {name: time.clock_gettime_ns(clock) for name, clock in linux.CLOCKS.items()}
    switches = processes.switches_at_rest(members, deadline)
    with _within_namespaces_of(parent), rights_of(order):
        needs = NodeNeeds.here(path for path in mapped if not _CARRIED.fullmatch(path))
        carried = {path: _read_small(path) for path in filter(_CARRIED.fullmatch, mapped)}
    for path in (output, *output.iterdir()):
        os.chown(path, os.getuid(), os.getgid(), follow_symlinks=False)
        # CRIU must read them as the user, who is kept out by the folder above.
        path.chmod(0o755 if path == output else 0o644)
    for number, (_, content) in enumerate(carried.values()):
        (folder / f"carried-{number}").write_bytes(content)
    modes = {path: mode for path, (mode, _) in carried.items()}
    account = [order.uid, order.gid, *sorted(order.groups)]
    manifest = image.ImageManifest(
        pid, account, order.pipes, order.folders, modes, clocks_ns, needs
    )
    return manifest, switches


def _read_small(path: str) -> tuple[int, bytes]:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        return os.fstat(file.fileno()).st_mode & 0o777, file.read(_MOST_CARRIED_BYTES)


@contextlib.contextmanager
def _within_namespaces_of(pid: int) -> Iterator[None]:
    """`pid` is the keeper or an init, and never the task, whose mounts could steer CRIU."""
    with contextlib.ExitStack() as stack:
        pairs = [
            [stack.enter_context(open(f"/proc/{who}/ns/{kind}")).fileno() for who in (pid, "self")]
            for kind in ("pid", "time", "mnt")
        ]
        for theirs, ours in pairs:
            if not os.path.sameopenfile(theirs, ours):
                linux.setns(theirs)
                stack.callback(linux.setns, ours)
        yield
