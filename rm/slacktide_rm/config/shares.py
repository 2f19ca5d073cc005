"""This module refuses guarantees that could not be met on a cluster of any size."""

from collections import Counter
from collections.abc import Sequence

from slacktide._formats.units import format_cores, format_size
from slacktide.errors import InvalidInput
from slacktide_scheduler.settings import Absolute, Fraction, QueueSettings, Weight

# Lets rounded thirds, such as 33.33%, 33.33% and 33.35%, pass. The scheduler scales them to fit.
ROUNDING = 0.0005


def check_shares(queues: Sequence[QueueSettings]) -> None:
    _check_siblings(queues, None, 1.0, 1.0)


def percent(fraction: float) -> str:
    return f"{fraction * 100:.6f}".rstrip("0").rstrip(".") + "%"


def amounts(absolute: Absolute) -> dict[str, int]:
    fixed = {"cores": absolute.millicores, "memory": absolute.memory_bytes}
    return {name: n for name, n in fixed.items() if n is not None} | dict(absolute.named)


def format_amount(resource: str, amount: int) -> str:
    if resource == "memory":
        return format_size(amount)
    return f"{format_cores(amount) if resource == 'cores' else amount} {resource}"


def parts_of_parent(shares: Sequence[Fraction | Weight | Absolute]) -> list[float | None]:
    """Each sibling's part of the parent's guarantee, or None if the cluster's size decides."""
    left = max(0.0, 1 - sum(share.value for share in shares if isinstance(share, Fraction)))
    weights = sum(share.value for share in shares if isinstance(share, Weight))
    any_absolute = any(isinstance(share, Absolute) for share in shares)
    parts: list[float | None] = []
    for share in shares:
        if isinstance(share, Fraction):
            parts.append(share.value)
        elif isinstance(share, Weight) and not any_absolute:
            parts.append(left * share.value / weights)
        else:
            parts.append(None)
    return parts


def times(whole: float | None, part: float | None) -> float | None:
    return None if whole is None or part is None else whole * part


def _check_siblings(
    siblings: Sequence[QueueSettings],
    parent: QueueSettings | None,
    parent_guarantee: float | None,
    parent_max: float | None,
) -> None:
    """The last two are parts of the cluster, where they are known."""
    _check_sums(siblings, parent)
    for queue, part in zip(siblings, parts_of_parent([q.share for q in siblings]), strict=True):
        guarantee = times(parent_guarantee, part)
        most = times(parent_max, queue.max.value if isinstance(queue.max, Fraction) else None)
        if guarantee is not None and most is not None:
            # A weight names no figure, so its maximum simply trims it.
            if isinstance(queue.share, Fraction) and guarantee > most + 1e-7:
                raise _above_max(queue, f"{percent(guarantee)} of the cluster", percent(most))
            guarantee = min(guarantee, most)
        if isinstance(queue.share, Absolute) and isinstance(queue.max, Absolute):
            limits = amounts(queue.max)
            for name, amount in amounts(queue.share).items():
                if amount > limits.get(name, amount):
                    raise _above_max(
                        queue, format_amount(name, amount), format_amount(name, limits[name])
                    )
        _check_siblings(queue.children, queue, guarantee, most)


def _above_max(queue: QueueSettings, guarantee: str, most: str) -> InvalidInput:
    return InvalidInput(
        f"queue.{queue.name}.share comes to {guarantee}, above its max of {most}: "
        "lower the share or raise the max"
    )


def _check_sums(siblings: Sequence[QueueSettings], parent: QueueSettings | None) -> None:
    whose = f"the queues in queue.{parent.name}" if parent else "the top queues"
    fractions = {q.name: q.share.value for q in siblings if isinstance(q.share, Fraction)}
    if (total := sum(fractions.values())) > 1 + ROUNDING:
        terms = [f"{name} {percent(value)}" for name, value in fractions.items()]
        listed = ", ".join(terms[:6]) + (", ..." if len(terms) > 6 else "")
        raise InvalidInput(
            f"the shares of {whose} add up to {percent(total)} ({listed}): lower them to 100%"
        )
    if parent is None or not isinstance(parent.share, Absolute):
        return
    claimed = Counter[str]()
    for queue in siblings:
        if isinstance(queue.share, Absolute):
            claimed.update(amounts(queue.share))
    for name, amount in amounts(parent.share).items():
        if claimed[name] > amount:
            raise InvalidInput(
                f"the shares of {whose} add up to {format_amount(name, claimed[name])}, above its "
                f"own {format_amount(name, amount)}: lower them, or raise queue.{parent.name}.share"
            )
