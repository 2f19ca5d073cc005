"""This module reads the server's part of a configuration file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from slacktide._formats.located import located
from slacktide._formats.toml import convert, read_toml
from slacktide_rm.config import values
from slacktide_rm.config.journal_url import JournalUrl, parse_journal_url
from slacktide_rm.config.keys import FileTable, MappingTable, QueueTable, SchedulingTable
from slacktide_rm.config.notify import Notifier, read_notifier
from slacktide_rm.config.queues import build_tree, tables_by_path
from slacktide_rm.config.routing import Leaves, build_mappings, mapping_tables
from slacktide_rm.config.values import given, parsed
from slacktide_scheduler.settings import Policy


@dataclass(frozen=True, slots=True)
class TlsFiles:
    certificate: Path
    key: Path
    authority: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerConfig:
    policy: Policy = field(default_factory=Policy)
    # How long a silent node keeps its tasks.
    node_lease_seconds: float = 300.0
    # How long a job can be looked up after it has ended.
    keep_jobs_seconds: float = 30 * 86400.0
    # The most that one user may keep in the journal. None goes by the size of its disk.
    user_storage_bytes: int | None = None
    # Of the bulk store. None keeps it in the state folder, and lets its bounds go by its disk.
    checkpoint_store: str | None = None
    checkpoint_quota_bytes: int | None = None
    logs_total_bytes: int | None = None
    store_listen: str | None = None
    listen: str | None = None
    # Of the dashboard and /metrics.
    http_listen: str | None = None
    # The HOST:PORT that invites carry.
    advertise: str | None = None
    # None keeps it in SQLite, in the state folder.
    journal: JournalUrl | None = None
    # None lets the server be its own authority.
    tls: TlsFiles | None = None
    # None sends no messages.
    notifier: Notifier | None = None


def load(path: Path | None) -> ServerConfig:
    """With no file, the defaults. Raises InvalidInput, which names the file and the key."""
    return ServerConfig() if path is None else from_table(read_toml(path), path)


def from_table(table: dict[str, Any], source: object) -> ServerConfig:
    file, folder = convert(table, FileTable, source), Path(str(source)).parent
    with located(source):
        raw_queues = {} if file.queue is None else tables_by_path(file.queue)
        raw_mappings = mapping_tables(file.mapping)
    queues = {
        path: convert(raw, QueueTable, source, under=f"queue.{path}")
        for path, raw in raw_queues.items()
    }
    mappings = [
        convert(raw, MappingTable, source, under=f"mapping[{number}]")
        for number, raw in enumerate(raw_mappings, 1)
    ]
    with located(source):
        return ServerConfig(
            policy=_policy(file.scheduling, queues, mappings),
            tls=TlsFiles(*(folder / name for name in astuple(file.tls))) if file.tls else None,
            notifier=read_notifier(file.notify, folder) if file.notify else None,
            **given(
                node_lease_seconds=parsed("node_lease", file.node_lease, values.at_least_a_second),
                keep_jobs_seconds=parsed("keep_jobs", file.keep_jobs, values.at_least_a_second),
                user_storage_bytes=parsed(
                    "user_storage", file.user_storage, values.whole_above_zero
                ),
                checkpoint_store=parsed(
                    "checkpoint_store", file.checkpoint_store, values.store_location
                ),
                checkpoint_quota_bytes=parsed(
                    "checkpoint_quota", file.checkpoint_quota, values.whole_above_zero
                ),
                logs_total_bytes=parsed("logs_total", file.logs_total, int),
                store_listen=parsed("store_listen", file.store_listen, values.store_address),
                journal=parsed("journal", file.journal, parse_journal_url),
                listen=parsed("listen", file.listen, values.listen_address),
                http_listen=parsed("http_listen", file.http_listen, values.http_address),
                advertise=parsed("advertise", file.advertise, values.advertised_address),
            ),
        )


def _policy(
    table: SchedulingTable, queues: dict[str, QueueTable], mappings: list[MappingTable]
) -> Policy:
    def read(key: str, parse: Callable[[Any], object]) -> object:
        return parsed(f"scheduling.{key}", getattr(table, key), parse)

    tree = build_tree(queues) or Policy().queues
    leaves = Leaves(tree)
    return Policy(
        queues=tree,
        mappings=build_mappings(mappings, leaves),
        **given(
            order=table.order,
            placement=table.placement,
            restart_on_shrink=read("on_shrink", lambda choice: choice == "restart"),
            default_queue=read("default_queue", lambda name: leaves.resolve(name.strip())),
            short_job_core_seconds=read("short_job_work", values.above_zero),
            default_estimate_seconds=read("default_estimate", values.above_zero),
            memory_bytes_per_core=read("memory_per_core", int),
            reclaim_after_seconds=read("reclaim_after", float),
            age_after_seconds=read("age_after", values.above_zero),
            reserve_after_seconds=read("reserve_after", float),
            immune_after_seconds=read("immune_after", values.above_zero),
            usage_half_life_seconds=read("usage_half_life", float),
            locality_load=read("locality_load", values.percentage),
            locality_wait_seconds=read("locality_wait", float),
        ),
    )
