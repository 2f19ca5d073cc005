"""Short cuts keep a pass quick on a large cluster. docs/scheduling.md has their costs.

This is the only place that asks whether a cluster is large.
"""

import sys
from dataclasses import dataclass

LARGE_CLUSTER_NODES = 100


@dataclass(frozen=True, slots=True)
class Shortcuts:
    """These are the short cuts in force. By default there are none."""

    # passes/shortcut_placement.py: most tasks are placed by a rough score, and in runs.
    rough_placement: bool = False
    # passes/shortcut_sizes.py: jobs that are too large for the free room get no turn.
    skips_sizes: bool = False
    # granted/suspended.py: a pass looks at only some of the suspended tasks.
    samples_suspended: bool = False
    # How many jobs a pass may admit to each queue.
    admitted_at_once: int = sys.maxsize
    # How many nodes are compared when a task reserves one.
    nodes_to_reserve_among: int = 64
    # How many nodes `levels` weighs in full for a long task that has few to choose from.
    long_shortlist: int = 32
    # A hundred changes of cores cost little more to count than one, so they may be saved up.
    rates_lag_seconds: float = 0.0


_ON_A_LARGE_CLUSTER = Shortcuts(
    rough_placement=True,
    skips_sizes=True,
    samples_suspended=True,
    admitted_at_once=2_000,
    nodes_to_reserve_among=8,
    long_shortlist=8,
    rates_lag_seconds=5.0,
)


def shortcuts_for(nodes: int) -> Shortcuts:
    return _ON_A_LARGE_CLUSTER if nodes >= LARGE_CLUSTER_NODES else Shortcuts()
