"""This module writes queues and mappings as TOML that loads back to the same settings."""

import json
import re
from collections.abc import Iterable, Iterator

from slacktide._formats.toml import plain_key
from slacktide._formats.units import format_cores
from slacktide_rm.config.queues import KEYS
from slacktide_rm.config.shares import amounts, percent
from slacktide_scheduler.settings import (
    Absolute,
    AccessList,
    Fraction,
    QueueMapping,
    QueueSettings,
    Weight,
)

_DEFAULT = QueueSettings(name="")


def quoted(text: str) -> str:
    """JSON's escapes are TOML's too, and checked names hold nothing else that needs one."""
    return json.dumps(text, ensure_ascii=False)


def queue_tables(
    queues: Iterable[QueueSettings], parent: QueueSettings | None = None
) -> Iterator[str]:
    for queue in queues:
        keys = {"share": amount(queue.share), **_changes(queue, parent)}
        yield table(f"[queue.{_heading(queue.name)}]", keys)
        yield from queue_tables(queue.children, queue)


def mapping_table(mapping: QueueMapping) -> str:
    names = {"user": mapping.user, "group": mapping.group, "queue": mapping.queue}
    keys = {key: quoted(name) for key, name in names.items() if name}
    return table("[[mapping]]", keys | ({"override": "true"} if mapping.override else {}))


def table(heading: str, keys: dict[str, str]) -> str:
    return "\n".join([heading, *(f"{key} = {value}" for key, value in keys.items())])


def amount(value: Fraction | Weight | Absolute) -> str:
    if isinstance(value, Fraction):
        return quoted(percent(value.value))
    if isinstance(value, Weight):
        return quoted(f"{value.value:.6f}".rstrip("0").rstrip(".") + "w")
    writers = {"cores": format_cores, "memory": _size}
    entries = (f"{_key(name)} = {writers.get(name, str)(n)}" for name, n in amounts(value).items())
    return f"{{ {', '.join(entries)} }}"


def effective_keys(queue: QueueSettings) -> dict[str, str]:
    """Each key but the share whose value in this queue is not the default."""
    default = _keys(_DEFAULT)
    return {key: value for key, value in _keys(queue).items() if value != default.get(key)}


def _changes(queue: QueueSettings, parent: QueueSettings | None) -> dict[str, str]:
    """What the queue's table must say, given what it inherits."""
    keys = effective_keys(queue)
    above = parent or QueueSettings(name="", submitters=AccessList())
    if queue.children:
        # Left to the leaves, because a child has no way to lift one of these.
        for key in ("max_task_cores", "max_task_memory", *_times(queue)):
            keys.pop(key, None)
    for key in ("submitters", "admins"):
        keys.pop(key, None)
        own, inherited = getattr(queue, key), getattr(above, key)
        added = AccessList(
            own.everybody and not inherited.everybody,
            own.users - inherited.users,
            own.groups - inherited.groups,
        )
        # With no list at the top, a list further down would shut everyone else out.
        if added != AccessList() or (key == "submitters" and parent is None):
            keys[key] = _access_list(added)
    for key in ("checkpoint", "max_grace", "preemptible", "stopped"):
        keys.pop(key, None)
        if _keys(queue)[key] != _keys(above)[key]:
            keys[key] = _keys(queue)[key]
    return keys


def _keys(queue: QueueSettings) -> dict[str, str]:
    cores, memory = queue.max_task_millicores, queue.max_task_memory_bytes
    keys = {
        "max": amount(queue.max),
        "user_max": amount(queue.user_max),
        "user_min": quoted(percent(queue.user_min)),
        "max_priority": queue.max_priority,
        "max_jobs": queue.max_jobs,
        "max_active_jobs": queue.max_active_jobs,
        "max_task_cores": cores and format_cores(cores),
        "max_task_memory": memory and _size(memory),
        **{key: seconds and _duration(seconds) for key, seconds in _times(queue).items()},
        "checkpoint": quoted(queue.checkpoint),
        "max_grace": _duration(queue.max_grace_seconds),
        "submitters": _access_list(queue.submitters),
        "admins": _access_list(queue.admins),
        "preemptible": json.dumps(queue.preemptible),
        "stopped": json.dumps(queue.stopped),
    }
    return {key: str(value) for key, value in keys.items() if value is not None}


def _times(queue: QueueSettings) -> dict[str, float | None]:
    return {
        "max_job_time": queue.max_job_seconds,
        "default_time_limit": queue.default_time_limit_seconds and queue.usual_time_limit_seconds,
        "max_time_limit": queue.max_time_limit_seconds,
    }


def _heading(path: str) -> str:
    parts = path.split(".")
    if any(plain_key(part) in KEYS for part in parts[1:]):
        return quoted(path)
    return ".".join(map(_key, parts))


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else quoted(name)


def _access_list(allowed: AccessList) -> str:
    names = [*sorted(allowed.users), *(f"@{group}" for group in sorted(allowed.groups))]
    return f"[{', '.join(map(quoted, ['*'] * allowed.everybody + names))}]"


def _size(size: float) -> str:
    return _in_whole_units(size, {"T": 2**40, "G": 2**30, "M": 2**20, "K": 2**10}, "B")


def _duration(seconds: float) -> str:
    return _in_whole_units(seconds, {"d": 86400, "h": 3600, "m": 60}, "s")


def _in_whole_units(value: float, units: dict[str, int], smallest: str) -> str:
    """Exact, unlike the forms that are meant only to be read."""
    unit = next((unit for unit, size in units.items() if value and not value % size), smallest)
    count = value / units.get(unit, 1)
    return quoted(f"{int(count) if count.is_integer() else count}{unit}")
