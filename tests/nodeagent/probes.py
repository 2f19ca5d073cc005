"""Shell scripts that misbehave, and ways to look at their processes."""

import contextlib

import psutil

from tests.cgroups import is_frozen
from tests.harness import eventually

# Four processes, each of which writes its pid: one ignores SIGTERM, one has a session of its own,
# and one has that, no environment and no parent.
UNRULY = """
sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 600' &
setsid sh -c 'echo $$ >> pids; exec sleep 600' &
(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >> pids; exec /bin/sleep 600' &)
echo $$ >> pids
"""
# Waits for the test to make the file `go`.
GATE = "until [ -e go ]; do sleep 0.02; done"


def recorded(folder, count, name="pids"):
    """The processes that wrote their pids, once `count` of them have."""
    path = folder / name
    eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_frozen(processes):
    return all(map(is_frozen, processes))


def none_frozen(processes):
    return not any(map(is_frozen, processes))


def keeper_of(cluster, node):
    state = str(cluster.folder / node / "agent-state")
    for process in cluster.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if state in process.cmdline():
                return process
    return None


def output(job, stream="stdout", **which):
    return b"".join(getattr(chunk, stream) for chunk in job.logs(**which)).decode()


def task_of(job):
    [task] = job.tasks()
    return task


def finished(job):
    job.wait(120)
    return task_of(job)
