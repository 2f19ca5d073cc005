"""What the agent and the keeper say over their Unix socket: a line of JSON for each batch.

A message is its kind's name and then its fields in order. An upgraded agent meets the keeper of the
release before, and runs out its tasks. So add only fields that have defaults, and only at the end.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from signal import SIGTERM
from typing import Any, get_args


def lease_clock() -> float:
    """Unlike `time.monotonic`, this runs on while the machine sleeps, as the RM's clock does."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@contextlib.contextmanager
def socket_address(path: str | os.PathLike[str]) -> Iterator[str]:
    """A name for `path` that is within the 108 bytes of a socket's, however deep its folder."""
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


SOCKET_NAME = "keeper.sock"
LOCK_NAME = "keeper.lock"
# How the detail of an `Exited` begins if the limit was the task's own, and not the node's.
PASSED_ITS_LIMIT = "out of memory: it passed its limit"


@dataclass
class Spawn:
    """An order to start a task. `spawn.py`, `task.py` or `cgroup_pool.py` acts on each option."""

    key: str
    command: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str
    # None runs it as the keeper's own account.
    uid: int | None = None
    gid: int | None = None
    groups: list[int] = field(default_factory=list)
    # Paths that the account must be able to read.
    inputs: list[str] = field(default_factory=list)
    # The user's own files. A stream that has none is captured in `log` plus .out or .err.
    stdout: str = ""
    stderr: str = ""
    log: str = ""
    log_limit_bytes: int = 0
    time_limit_seconds: float | None = None
    memory_limit_bytes: int | None = None
    millicores: int = 1000
    grace_seconds: float = 0.0
    # Makes it wait in the convoy of the task with this key. When that one, or the last to take its
    # place, ends by itself and is not held, the next in the convoy starts.
    behind: str = ""
    # Makes it a helper of the agent, not a task: its standard input and output are a connection to
    # this socket, which begins with its key. It ignores the lease, and does not outlive the agent.
    channel: str = ""
    # Makes the command a runner, with the keeper's own account, and this is its container's plan.
    container: dict[str, Any] | None = field(default=None, repr=False)
    # Whatever the next agent needs to adopt it.
    note: dict[str, Any] = field(default_factory=dict)
    umask: int = 0o022
    # Soft limits by their names in setrlimit(2), such as "stack", with -1 for unlimited.
    limits: dict[str, int] = field(default_factory=dict)
    # The user's files are added to. Otherwise they start empty, and if there is a suffix, a regular
    # file that has the name of one is first renamed with it.
    append: bool = False
    earlier_suffix: str = ""
    # How much of each captured stream may be logged before a `Read`. None waits for no reader.
    unread_limit_bytes: int | None = None
    # The memory that the scheduler has set aside for it, whether or not that is its limit.
    reserved_memory_bytes: int = 0
    # Variables of `env` that name a path: what the account must be able to do with it, as
    # `variables.py` has it, and the value to take otherwise. An empty one unsets the variable.
    path_variables: dict[str, list[str]] = field(default_factory=dict)
    # Laid over `env`, which the tasks of a stage share.
    own_env: dict[str, str] = field(default_factory=dict, repr=False)
    # The folders that move with it, by a name that is the same on every node. Once it has moved,
    # it sees them at their first paths, and nothing else in the folders above those. A task
    # that has any may be dumped, so its command adopts its orphans.
    folders: dict[str, str] = field(default_factory=dict)
    # The folder of a `Dump` to restore it from, in place of a start. That is read until `Started`.
    image: str = ""
    # What counts against its time limit already.
    earlier_run_seconds: float = 0.0
    # "input" gives it a console for its standard input, and "terminal" one for all three streams.
    interactive: str = ""
    # The rows and columns that its terminal begins with.
    terminal_size: list[int] = field(default_factory=list)
    # Variables whose value is this text and then the task's process id.
    pid_variables: dict[str, str] = field(default_factory=dict)
    # Unless the account can run each of these programs, `fallback` takes the command's place.
    needs: list[str] = field(default_factory=list)
    fallback: list[str] = field(default_factory=list)
    # With one, the server must hear of each failure before the next task of its convoy starts.
    max_failures: int | None = None


# An agent gives no new tasks to a keeper with a lower one, which would ignore a field of `Spawn`.
VERSION = len(Spawn.__match_args__)


@dataclass
class Model:
    """A change to these fields of the `Spawn` that later `SpawnLike`s are modelled on."""

    spawn: dict[str, Any] = field(repr=False)


@dataclass
class SpawnLike:
    """A `Spawn` with the fields of the model, but for these."""

    fields: dict[str, Any]
    # Laid over the model's.
    env: dict[str, str] = field(repr=False)


@dataclass
class Recall:
    """An order to give back followers. Those that still wait exit as `no_room`."""

    keys: list[str]
    detail: str = ""


@dataclass
class Isolate:
    """A choice of isolation for the tasks that start from now on. `Isolation` answers it."""

    cgroups: bool


@dataclass
class Update:
    """An order to freeze or thaw a task, and to add to its note."""

    key: str
    frozen: bool
    # Merged into the one that the task has.
    note: dict[str, Any]


@dataclass
class Retime:
    """An order to give a task another time limit, or none."""

    key: str
    time_limit_seconds: float | None
    # Where the task can read it.
    file: str = ""


@dataclass
class Stop:
    """An order to end a task. A later one can only bring the end of its grace forward."""

    key: str
    # These come back in `Exited`, unless the task was ending already.
    kind: str
    detail: str = ""
    signal: int = SIGTERM
    # None means that of its `Spawn`.
    grace_seconds: float | None = None
    # A frozen task gets no grace. With this, one that is only held runs at the lowest CPU weight.
    despite_hold: bool = False
    # This comes back in `Exited` if the task's saved state can be trusted: it was dumped and has
    # not run since, or else this order ended all of it within its grace.
    receipt: dict[str, Any] | None = None


@dataclass
class Signal:
    """An order to signal a task, as soon as it runs."""

    key: str
    signal: int
    command_only: bool = False
    # For the processes that are not in the command's session, as the steps of a Slurm job.
    other_sessions_only: bool = False


@dataclass
class Dump:
    """An order to save a task's processes in a new folder, which the agent must delete.

    The task then stands still until a `Stop` or a `Resume`, or until the agent goes.
    """

    key: str
    image: str
    timeout_seconds: float = 600.0


@dataclass
class Resume:
    """An order to give up a task's dump, finished or not, so that the task goes on here."""

    key: str


@dataclass
class Warn:
    """An order to signal a task now, and to stop it at a time on the lease clock.

    If it fails meanwhile, it was evicted.
    """

    key: str
    signal: int
    stop_at: float
    detail: str


@dataclass
class Read:
    """The task's reader is still there, and has had its two streams up to these offsets."""

    key: str
    offsets: list[int]
    # How far past them each log may run.
    window_bytes: int


@dataclass
class CountAbsence:
    """For this long, clients could have reached their consoles. One that stays away is given up."""

    seconds: float
    patience_seconds: float


@dataclass
class Forget:
    """An order to drop the exits that the RM has recorded."""

    keys: list[str]


@dataclass
class Renew:
    """A new end for the lease. It thaws the tasks only once the RM has reconciled them."""

    until: float
    reconciled: bool
    note: dict[str, Any]


@dataclass
class Quit:
    """An order to kill what is left, and exit."""


@dataclass
class Started:
    key: str


@dataclass
class Waiting:
    """The task's start is held up by the file system of this path. An empty one ends the wait."""

    key: str
    path: str


@dataclass
class Exited:
    key: str
    # A value of `EndKind`.
    kind: str
    detail: str = ""
    exit_code: int | None = None
    started: bool = False
    run_seconds: float = 0.0
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    # Bytes, as Latin-1.
    stdout_tail: str = ""
    stderr_tail: str = ""
    # Its container may still exist.
    stray: bool = False
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # The task that took its place. It has no `Started` of its own.
    successor: str = ""
    # By `time.monotonic`.
    started_at: float | None = None
    # That of its `Stop`.
    receipt: dict[str, Any] | None = None


@dataclass
class Dumped:
    """The answer to a `Dump`, unless the task has exited or been resumed first."""

    key: str
    image: str
    # What a node must have in order to restore it.
    needs: str = ""
    # Why there is no dump. The task goes on as it was, or exits as evicted if CRIU was cut short.
    failure: str = ""


@dataclass
class Used:
    """What a running task has used so far."""

    key: str
    cpu_seconds: float
    peak_memory_bytes: int


@dataclass
class Isolation:
    # cgroup-v2, cgroup-v1 or none.
    name: str
    # Why tasks get less than was asked for.
    obstacle: str = ""


@dataclass
class LeaseEnded:
    """News that the lease has run out, so that every task is frozen."""


@dataclass
class Kept:
    """A task that was running when this agent connected."""

    key: str
    note: dict[str, Any]
    run_seconds: float
    stopping: bool
    # Its image is still being read, and `Started` has yet to come.
    restoring: bool = False


@dataclass
class Greeting:
    """The keeper's state, which follows a `Kept` or an `Exited` for each task on connecting."""

    keeper_id: str
    max_processes: int
    lease_until: float
    fenced: bool
    note: dict[str, Any]
    version: int = 1


Command = (
    Spawn | Model | SpawnLike | Recall | Isolate | Update | Stop | Warn | Read | Forget | Renew
    | Quit | Signal | Dump | Resume | Retime | CountAbsence
)  # fmt: skip
Event = Started | Waiting | Exited | Used | Isolation | LeaseEnded | Kept | Greeting | Dumped

_KINDS = {kind.__name__: kind for kind in get_args(Command | Event)}
_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode


def encode(*messages: Command | Event) -> bytes:
    """The other side gets all of them at once, or none."""
    batch = [(type(message).__name__, *vars(message).values()) for message in messages]
    return _to_json(batch).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes, less any kind or field from a later release."""
        self._unfinished += data
        if b"\n" not in data:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [
            kind(*values[: len(kind.__match_args__)])
            for line in lines
            for name, *values in json.loads(line.decode())
            if (kind := _KINDS.get(name))
        ]
