"""This module reads where jobs go that name no queue: the mappings and the default queue."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from slacktide._formats.located import located
from slacktide._formats.names import check_name, suggestion
from slacktide.errors import InvalidInput
from slacktide_rm.config.keys import MappingTable
from slacktide_rm.config.queues import walk
from slacktide_rm.config.values import shown
from slacktide_scheduler.settings import QueueMapping, QueueSettings

MAX_MAPPINGS = 10_000

_PLACEHOLDER = re.compile(r"\{user\}|\{group\}")


class Leaves:
    """This index finds a queue that runs jobs by its path or, if unique, by its last part."""

    def __init__(self, tree: Iterable[QueueSettings], *, suggest: bool = True) -> None:
        """A suggestion searches every name, so a caller that goes on after errors does without."""
        self._suggest = suggest
        self._queues = {queue.name: queue for queue in walk(tree)}
        self._paths: dict[str, list[str]] = defaultdict(list)
        leaves = [queue.name for queue in self._queues.values() if not queue.children]
        for path in leaves:
            self._paths[path.rpartition(".")[2]].append(path)
        self._paths.update({path: [path] for path in leaves})

    def resolve(self, name: str) -> str:
        paths = self._paths.get(name, [])
        if len(paths) == 1:
            return paths[0]
        if paths:
            raise InvalidInput(
                f"{name!r} could be {' or '.join(paths[:5])}: write the queue's full path"
            )
        if name in self._queues:
            raise InvalidInput(
                f"{name} has children, so no job runs in it: name a queue below it, such as "
                + next(queue.name for queue in walk([self._queues[name]]) if not queue.children)
            )
        hint = suggestion(name, self._paths) if self._suggest else ""
        raise InvalidInput(f"there is no queue {shown(name)}{hint or '; add a table for it'}")

    def target(self, template: str) -> str:
        """A mapping's queue: its full path, or as it is if it depends on the submitter."""
        fixed = _PLACEHOLDER.split(template)
        if any("{" in text or "}" in text or "%" in text for text in fixed):
            raise InvalidInput(f"{shown(template)} may hold only {{user}} and {{group}}")
        if len(fixed) == 1:
            return self.resolve(template)
        if not any(n.startswith(fixed[0]) and n.endswith(fixed[-1]) for n in self._paths):
            raise InvalidInput(
                f"{shown(template)} fits no queue that runs jobs, whoever submits: "
                "add those queues, or correct it"
            )
        return template


def mapping_tables(value: object) -> list[object]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise InvalidInput("mapping must be a list of tables: head each one [[mapping]]")
    if len(value) > MAX_MAPPINGS:
        raise InvalidInput(f"{len(value):,} mappings is above the limit of {MAX_MAPPINGS:,}")
    return value


def build_mappings(tables: Sequence[MappingTable], leaves: Leaves) -> tuple[QueueMapping, ...]:
    mappings = []
    for number, table in enumerate(tables, 1):
        for kind, name in (("user", table.user), ("group", table.group)):
            if name == "*":
                raise InvalidInput(f"mapping[{number}].{kind}: to match all, leave the key out")
            if name is not None:
                with located(f"mapping[{number}].{kind}"):
                    check_name(name, kind)
        with located(f"mapping[{number}].queue"):
            queue = leaves.target(table.queue.strip())
        mappings.append(
            QueueMapping(queue=queue, user=table.user, group=table.group, override=table.override)
        )
    return tuple(mappings)
