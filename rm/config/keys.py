"""The tables of the file and their keys. None stands for a key that was left out."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from scheduler.settings import Order, PlacementName
from slacktide._tomlfile import Cores, Duration, Size

_JobCount = Annotated[int, Meta(ge=1, le=1_000_000_000)]


class SchedulingTable(Struct, kw_only=True):
    order: Order | None = None
    placement: PlacementName | None = None
    on_shrink: Literal["suspend", "restart"] | None = None
    default_queue: str | None = None
    short_job_work: Duration | None = None
    default_estimate: Duration | None = None
    memory_per_core: Size | None = None
    reclaim_after: Duration | None = None
    age_after: Duration | None = None
    reserve_after: Duration | None = None
    immune_after: Duration | None = None
    locality_load: Any = None
    locality_wait: Duration | None = None


class QueueTable(Struct, kw_only=True):
    share: Any = None
    max: Any = None
    user_max: Any = None
    user_min: Any = None
    max_priority: Annotated[int, Meta(ge=1, le=5)] | None = None
    max_jobs: _JobCount | None = None
    max_active_jobs: _JobCount | None = None
    max_task_cores: Cores | None = None
    max_task_memory: Size | None = None
    max_job_time: Duration | None = None
    submitters: Any = None
    admins: Any = None
    preemptible: bool | None = None
    stopped: bool | None = None


class MappingTable(Struct, kw_only=True):
    queue: str
    user: str | None = None
    group: str | None = None
    override: bool = False


class TlsTable(Struct, kw_only=True):
    certificate: str
    key: str
    authority: str


class FileTable(Struct, kw_only=True):
    listen: str | None = None
    http_listen: str | None = None
    advertise: str | None = None
    node_lease: Duration | None = None
    keep_jobs: Duration | None = None
    journal: str | None = None
    tls: TlsTable | None = None
    scheduling: SchedulingTable = field(default_factory=SchedulingTable)
    queue: Any = None
    mapping: Any = None
    # Their own daemons read these two.
    agent: dict[str, Any] | None = None
    acquirer: dict[str, Any] | None = None
