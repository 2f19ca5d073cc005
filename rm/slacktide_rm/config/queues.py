"""This module turns the [queue.*] tables into the scheduler's tree, with inheritance resolved."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from slacktide._formats.names import suggestion
from slacktide._formats.toml import plain_key
from slacktide.errors import InvalidInput
from slacktide_rm.config import values
from slacktide_rm.config.keys import QueueTable
from slacktide_rm.config.shares import check_shares
from slacktide_rm.config.values import given, parsed, shown
from slacktide_scheduler.settings import AccessList, QueueSettings

MAX_QUEUES = 1_000
MAX_DEPTH = 16
KEYS = QueueTable.__struct_fields__

_NAME = re.compile(r"\w[\w@+-]{0,99}")
_LEAF_ONLY = ("user_max", "user_min", "max_active_jobs")
_INHERITED = (
    "max_priority",
    "max_task_millicores",
    "max_task_memory_bytes",
    "max_job_seconds",
    "default_time_limit_seconds",
    "max_time_limit_seconds",
    "checkpoint",
    "max_grace_seconds",
    "preemptible",
)


def check_queue_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{shown(name)} cannot be the name of a queue: use up to 100 letters, digits and "
            "_ - + @, starting with a letter or digit"
        )


def check_tree_size(queues: int, depth: int) -> None:
    if queues > MAX_QUEUES:
        raise InvalidInput(f"there are more queues than the limit of {MAX_QUEUES:,}")
    if depth > MAX_DEPTH:
        raise InvalidInput(f"queues are nested deeper than the limit of {MAX_DEPTH} levels")


def walk(queues: Iterable[QueueSettings]) -> Iterator[QueueSettings]:
    for queue in queues:
        yield queue
        yield from walk(queue.children)


def tables_by_path(top: object) -> dict[str, dict[str, Any]]:
    """Each queue's own keys, by its full path. A parent comes before its children."""
    if not isinstance(top, dict):
        raise InvalidInput("queue must hold named tables, like [queue.NAME]")
    found: dict[str, dict[str, Any]] = {}
    for name, table in top.items():
        if not isinstance(table, dict):
            raise InvalidInput(f"{shown('queue.' + name)} must be a table, like [queue.NAME]")
        _collect(name, table, found)
    return found


def _collect(path: str, table: dict[str, Any], found: dict[str, dict[str, Any]]) -> None:
    # A name in quotes may hold dots, which is how a child can be called after a key.
    parts = path.split(".", MAX_DEPTH)
    check_tree_size(len(found), len(parts))
    for depth, part in enumerate(parts, 1):
        check_queue_name(part)
        own = found.setdefault(".".join(parts[:depth]), {})
    check_tree_size(len(found), len(parts))
    for key, value in table.items():
        if _is_child(key, value):
            _collect(f"{path}.{key}", value, found)
        elif key in own:
            raise InvalidInput(f"queue.{path}.{key} is set twice")
        elif isinstance(value, dict) and plain_key(key) in KEYS and _has_queue_keys(value):
            raise InvalidInput(
                f"{key} is a key of [queue.{path}]: for a queue of that name, "
                f'write [queue."{path}.{key}"]'
            )
        else:
            own[key] = value


def _is_child(key: str, value: object) -> bool:
    """Any table is, unless it stands under a key, or holds amounts under a near miss of one."""
    if not isinstance(value, dict) or plain_key(key) in KEYS:
        return False
    if not value or _has_queue_keys(value) or any(isinstance(v, dict) for v in value.values()):
        return True
    return not suggestion(key, KEYS)


def _has_queue_keys(table: dict[str, Any]) -> bool:
    return any(plain_key(key) in KEYS for key in table)


@dataclass(frozen=True, slots=True)
class _Inherited:
    """This is what a queue passes to its children."""

    defaults: dict[str, Any] = field(default_factory=dict)
    # None until some queue on the way down has a list.
    submitters: AccessList | None = None
    admins: AccessList | None = None
    stopped: bool = False


def build_tree(tables: dict[str, QueueTable]) -> tuple[QueueSettings, ...]:
    children: dict[str, list[str]] = {"": [], **{path: [] for path in tables}}
    for path in tables:
        children[path.rpartition(".")[0]].append(path)

    def build(path: str, above: _Inherited) -> QueueSettings:
        table = tables[path]
        if children[path]:
            _check_parent(path, table, children[path][0])
        own = above.defaults | _own_settings(table, f"queue.{path}")
        if (table.default_time_limit or 0) > own.get("max_time_limit_seconds", math.inf):
            raise InvalidInput(
                f"queue.{path}.default_time_limit is above the queue's max_time_limit: "
                "lower the one, or raise the other"
            )
        passed_on = _Inherited(
            {name: own[name] for name in _INHERITED if name in own},
            _extended(above.submitters, own.get("submitters")),
            _extended(above.admins, own.get("admins")),
            above.stopped or bool(table.stopped),
        )
        return replace(
            QueueSettings(name=path, **own),
            **given(submitters=passed_on.submitters, admins=passed_on.admins),
            stopped=passed_on.stopped,
            children=tuple(build(child, passed_on) for child in children[path]),
        )

    tree = tuple(build(path, _Inherited()) for path in children[""])
    check_shares(tree)
    return tree


def _extended(above: AccessList | None, own: AccessList | None) -> AccessList | None:
    return united(above, own) if above and own else above or own


def united(first: AccessList, second: AccessList) -> AccessList:
    return AccessList(
        first.everybody or second.everybody,
        first.users | second.users,
        first.groups | second.groups,
    )


def _check_parent(path: str, table: QueueTable, child: str) -> None:
    for key in _LEAF_ONLY:
        if getattr(table, key) is not None:
            raise InvalidInput(
                f"queue.{path}.{key} applies only where jobs run, and {path} has children: "
                f"set it on those, such as [queue.{child}]"
            )


def _own_settings(table: QueueTable, where: str) -> dict[str, Any]:
    def read(key: str, parse: Any) -> object:
        return parsed(f"{where}.{key}", getattr(table, key), parse)

    return given(
        share=read("share", values.share),
        max=read("max", values.limit),
        user_max=read("user_max", values.limit),
        user_min=read("user_min", values.percentage),
        max_priority=table.max_priority,
        max_jobs=table.max_jobs,
        max_active_jobs=table.max_active_jobs,
        max_task_millicores=read("max_task_cores", values.whole_above_zero),
        max_task_memory_bytes=read("max_task_memory", values.whole_above_zero),
        max_job_seconds=read("max_job_time", values.at_least_a_second),
        default_time_limit_seconds=read("default_time_limit", values.at_least_a_second),
        max_time_limit_seconds=read("max_time_limit", values.at_least_a_second),
        checkpoint=table.checkpoint,
        max_grace_seconds=read("max_grace", values.at_least_a_second),
        submitters=read("submitters", values.access_list),
        admins=read("admins", values.access_list),
        preemptible=table.preemptible,
    )
