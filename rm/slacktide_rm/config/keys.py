"""These are the tables of the file and their keys. None stands for a key that was left out.

`make reference` copies the docstrings below into the manual.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from slacktide._formats.toml import Cores, Duration, Size
from slacktide_scheduler.settings import Order, PlacementName

_JobCount = Annotated[int, Meta(ge=1, le=1_000_000_000)]


class SchedulingTable(Struct, kw_only=True):
    order: Order | None = None
    """Whose task goes next. `capacity`, `fair` and `fifo` are baselines. Default:
    `"short-first"`."""
    placement: PlacementName | None = None
    """Which node a task goes to. `slacksched` is the published method, and `blind` is a baseline.
    Default: `"levels"`."""
    on_shrink: Literal["suspend", "restart"] | None = None
    """What happens to a task that loses its cores. `restart` stops and requeues it. A job may
    choose for itself. Default: `"suspend"`."""
    default_queue: str | None = None
    """Where a job goes if it names no queue and matches no mapping."""
    short_job_work: Duration | None = None
    """The most work that a job in `short` may have, as time on one core. Default: `"1h"`."""
    default_estimate: Duration | None = None
    """The run time assumed for a task when nothing better is known. Default: `"1m"`."""
    memory_per_core: Size | None = None
    """Reserved, but not enforced, for a task that gives no `--memory`. Default: `"256M"`."""
    reclaim_after: Duration | None = None
    """How long a queue stays below its guarantee before it takes lent capacity back. Default:
    `"15s"`."""
    age_after: Duration | None = None
    """Each wait of this length raises a job's rank by one. Default: `"10m"`."""
    reserve_after: Duration | None = None
    """How long narrower tasks may pass a task before it reserves a node. Default: `"1m"`."""
    immune_after: Duration | None = None
    """How long a task is kept preempted, in all, before it becomes immune. Default: `"30m"`."""
    usage_half_life: Duration | None = None
    """A user's past use counts half after this long, in `short-first` and `fair`. `"0s"` turns it
    off. Default: `"7d"`."""
    locality_load: Any = None
    """The network load from which a job waits for a node that has its input. Default: `"50%"`."""
    locality_wait: Duration | None = None
    """That wait at full load. `"0s"` turns it off. Default: `"30s"`."""


class QueueTable(Struct, kw_only=True):
    """With no such table there are two queues, `short` with 60% and `long` with 40%. A table inside
    a queue's table is a child, unless its name is one of these keys. For a child with such a name,
    quote its path: `[queue."research.admins"]`."""

    share: Any = None
    """The guarantee, out of the parent's: a part like `"60%"`, a weight like `"2w"`, or amounts
    like `{ cores = 12, gpu = 2 }`. Default: `"1w"`."""
    max: Any = None
    """The most that it may hold, its children included, out of the parent's `max`. Default:
    `"100%"`."""
    user_max: Any = None
    """The most that one user may hold, out of `max`. A user's first task may always start. For a
    leaf only. Default: `"100%"`."""
    user_min: Any = None
    """Below 100%, users with work waiting are held to equal parts of the queue, but never to less
    than this. For a leaf only. Default: `"100%"`."""
    max_priority: Annotated[int, Meta(ge=1, le=5)] | None = None
    """The highest priority that a user may ask for, from 1 to 5. The cluster's admins may go
    higher. It is the default for its children. Default: `3`."""
    max_jobs: _JobCount | None = None
    """The most unfinished jobs, its children's included. More are refused."""
    max_active_jobs: _JobCount | None = None
    """The most jobs that are scheduled at once. More wait. For a leaf only. Default: one for each
    core of the cluster, and at least 10,000."""
    max_task_cores: Cores | None = None
    """The most cores of one task. It is the default for its children."""
    max_task_memory: Size | None = None
    """The most memory of one task. It is the default for its children."""
    max_job_time: Duration | None = None
    """A job is cancelled this long after it was submitted, and refused if it says that it needs
    longer. It is the default for its children."""
    default_time_limit: Duration | None = None
    """The `--time-limit` of tasks that give none. It is the default for its children. Default:
    the same as `max_time_limit`."""
    max_time_limit: Duration | None = None
    """A job with a longer `--time-limit` or `--estimate` is refused. It is the default for its
    children."""
    checkpoint: Literal["process", "self", "none"] | None = None
    """The `--checkpoint` of tasks that give none. It passes over those that cannot use it: the
    tasks of program-managed jobs, containers with `process`, and `--at-most-once` with `self`. It
    is the default for its children. Default: `"none"`."""
    max_grace: Duration | None = None
    """A longer `--grace` is cut to this, since other work may be waiting for the task to go. It is
    the default for its children. Default: `"10m"`."""
    submitters: Any = None
    """Who may submit, here and in its children: users, `"@group"` or `"*"`. Default: `["*"]`."""
    admins: Any = None
    """Who may submit, and cancel, hold and reprioritise any job, here and in its children. Default:
    `[]`."""
    preemptible: bool | None = None
    """Whether its tasks may be preempted. It is the default for its children. Default: `true`."""
    stopped: bool | None = None
    """It and its children refuse new jobs, and let the others finish. Default: `false`."""


class MappingTable(Struct, kw_only=True):
    """A rule that picks a job's queue. The first that matches counts."""

    queue: str
    """A leaf. It may hold `{user}` and `{group}`, the submitter's primary group, with `_dot_` for
    each dot in those. If that comes to no queue, the rule is passed over."""
    user: str | None = None
    """Matches this user. Default: anyone."""
    group: str | None = None
    """Matches the members of this group. With `user`, both must match. Default: anyone."""
    override: bool = False
    """Applies even to a job that names a queue."""


class TlsTable(Struct, kw_only=True):
    """PEM files, relative to the configuration file. Without this table the server is its own
    certificate authority."""

    certificate: str
    """The server's certificate, followed by any intermediates."""
    key: str
    """Its private key, with no password."""
    authority: str
    """The root certificate that they lead to."""


class NotifyTable(Struct, kw_only=True):
    """How `--notify` reaches users. Give `smtp` or `command`. Without this table, no message is
    sent."""

    smtp: str | None = None
    """`HOST:PORT` of a mail server."""
    encryption: Literal["starttls", "tls", "none"] | None = None
    """Of the link to it. Default: `"starttls"`, or `"none"` on loopback."""
    login: str | None = None
    """The account at that mail server, if it needs one."""
    password_file: str | None = None
    """Holds that account's password. It is relative to the configuration file."""
    command: list[str] | None = None
    """A program and its arguments. It gets each message, as a mail, on standard input."""
    sender: str | None = None
    """The address that messages come from. Default: `slacktide` at `domain`."""
    domain: str | None = None
    """A user's own address is their name at this domain. Default: the bare name."""
    addresses: dict[str, str] = {}
    """The own addresses of users for whom that is wrong, like `{ ana = "a.ruiz@example.org" }`."""
    allow: list[str] = []
    """What `--notify-to` may name beside the user's own address: whole addresses, or domains like
    `"@example.org"`. Default: nothing."""


class FileTable(Struct, kw_only=True):
    """These go at the top of the file."""

    listen: str | None = None
    """`HOST:PORT` to serve on. The port may be left out, for 7450. Default: loopback."""
    http_listen: str | None = None
    """`HOST:PORT` of the dashboard and `/metrics`. The port may be left out, for 7460. Default: the
    host of `listen`."""
    store_listen: str | None = None
    """`HOST:PORT` at which checkpoints, logs and large files are sent and fetched. The port may be
    left out, for 7470. Nodes and clients dial it on the host by which they reach the server.
    Default: the host of `listen`."""
    advertise: str | None = None
    """`HOST:PORT` that invites carry. Set it behind NAT, or to choose a DNS name. Default:
    automatic."""
    node_lease: Duration | None = None
    """How long a silent node keeps its tasks. At least 1s. Default: `"5m"`."""
    keep_jobs: Duration | None = None
    """How long a job can be looked up after it has ended. At least 1s. Default: `"30d"`."""
    user_storage: Size | None = None
    """The most that one user may keep on the server, in files and in records of jobs. Default: a
    quarter of the room that the journal has when the server starts, or `"20G"` in PostgreSQL."""
    checkpoint_store: str | None = None
    """A folder's full path, or an fsspec URL, for checkpoints, large files and the logs of ended
    attempts. The server must reach it. Nodes that do too read and write checkpoints there directly.
    Default: in the server's state folder."""
    checkpoint_quota: Size | None = None
    """The room for checkpoints. One user may have half of it. Default: half the room on the store's
    disk, or `"200G"` at a URL."""
    logs_total: Size | None = None
    """The room in the store for the logs of ended attempts. With 0, they stay on their nodes only.
    Default: a tenth of the room on the store's disk, and at most `"10G"`."""
    journal: str | None = None
    """A `postgresql://` URL, so that several servers can share the journal. Default: SQLite."""
    tls: TlsTable | None = None
    notify: NotifyTable | None = None
    scheduling: SchedulingTable = field(default_factory=SchedulingTable)
    queue: Any = None
    mapping: Any = None
    # Their own daemons read these two.
    agent: dict[str, Any] | None = None
    acquirer: dict[str, Any] | None = None
