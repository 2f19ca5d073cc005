"""`config check` prints the queues as they were read, with all that they inherit."""

from collections.abc import Iterator, Sequence

from slacktide._formats.units import format_duration
from slacktide_rm.config import writing
from slacktide_rm.config.shares import parts_of_parent, percent, times
from slacktide_rm.config.warnings import whose
from slacktide_scheduler.model.queues import QueueTree
from slacktide_scheduler.model.routing import filter_queues
from slacktide_scheduler.settings import (
    LONG_QUEUE,
    SHORT_QUEUE,
    Policy,
    QueueMapping,
    QueueSettings,
)

_HEADINGS = ("QUEUE", "SHARE", "OF CLUSTER", "MAX", "OTHER SETTINGS")


def describe(policy: Policy) -> str:
    rows = [_HEADINGS, *_rows(policy.queues, 1.0)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row[:-1], widths)) + f"  {row[-1]}" for row in rows]
    on_shrink = "restart" if policy.restart_on_shrink else "suspend"
    return "\n".join(
        [
            *map(str.rstrip, lines),
            "",
            f"Order is {policy.order}, placement is {policy.placement}, on_shrink is {on_shrink}.",
            *map(_mapping, policy.mappings),
            f"{'Any other' if policy.mappings else 'A'} job that names no queue {_fate(policy)}.",
        ]
    )


def _rows(queues: Sequence[QueueSettings], whole: float | None) -> Iterator[tuple[str, ...]]:
    for queue, part in zip(queues, parts_of_parent([q.share for q in queues]), strict=True):
        guarantee = times(whole, part)
        keys = writing.effective_keys(queue)
        keys.pop("max", None)
        cells = (
            "  " * queue.name.count(".") + queue.name.rpartition(".")[2],
            writing.amount(queue.share),
            "-" if guarantee is None else percent(round(guarantee, 5)),
            writing.amount(queue.max),
            ", ".join(f"{key} {value}" for key, value in keys.items()),
        )
        yield tuple(cell.replace('"', "") for cell in cells)
        yield from _rows(queue.children, guarantee)


def _mapping(mapping: QueueMapping) -> str:
    when = "whatever queue it names" if mapping.override else "if it names no queue"
    return f"A job{whose(mapping)} goes to {mapping.queue}, {when}."


def _fate(policy: Policy) -> str:
    tree = QueueTree(policy.queues)
    if policy.default_queue or len(tree.leaves) == 1:
        return f"goes to {policy.default_queue or tree.leaves[0].name}"
    if filter_queues(tree, policy):
        work = format_duration(policy.short_job_core_seconds)
        return (
            f"goes to {SHORT_QUEUE} if its work is at most {work} on one core, else to {LONG_QUEUE}"
        )
    return "is refused, as there is no default_queue"
