"""The scheduler's core on a large cluster, as benchmarks/placing.py measures it."""

import multiprocessing
from collections.abc import Iterator

from benchmarks import placing
from benchmarks.speed.table import AtLeast, Row

_WORKLOADS = {
    "Arrays": ("**Scheduler core, {nodes:,} nodes**: arrays", AtLeast(20_000), AtLeast(40_000)),
    "Different jobs": ("jobs that all differ", AtLeast(2_000), AtLeast(5_000)),
}


def rows(nodes: int) -> Iterator[Row]:
    for workload, (work, target, aim) in _WORKLOADS.items():
        # A process of its own, so that its memory does not weigh on the other parts.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cost = pool.apply(placing.measure, [workload, nodes])[placing.STEADY]
        label = f"{work.format(nodes=nodes)}, {cost.waiting:,} tasks waiting"
        yield Row(label, [cost.scheduler_rate], "placements/s", target, aim)
