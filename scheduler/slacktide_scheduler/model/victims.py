"""This rule says who gives way when a node shrinks. Agents and the simulator both apply it."""

from collections.abc import Iterable
from typing import NamedTuple


class Tenant(NamedTuple):
    """A tenant is an attempt that holds some of a node's cores, or of its memory."""

    # Attempt ids rise, so a larger one is younger.
    attempt: int
    priority: int
    amount: int
    # Somebody is typing into it.
    interactive: bool = False


def seniority(priority: int, attempt: int, interactive: bool = False) -> tuple[int, bool, int]:
    """Sorts those who give way last first."""
    return -priority, not interactive, attempt


def victims(tenants: Iterable[Tenant], capacity: int) -> list[int]:
    """The attempts that no longer fit: the lowest priority first, then the youngest.

    Within a priority, interactive ones go last. A narrow junior stays if it fits in what a wider
    senior that had to go leaves idle.
    """
    displaced = []
    for tenant in sorted(tenants, key=lambda t: seniority(t.priority, t.attempt, t.interactive)):
        if tenant.amount <= capacity:
            capacity -= tenant.amount
        else:
            displaced.append(tenant.attempt)
    return displaced[::-1]
