"""This module reads capacity as CSV: `time,node,cores`, and `memory` if it matters."""

from pathlib import Path

from slacktide._formats.located import located
from slacktide._formats.table import find_table
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.records import records
from slacktide_simulator.readers.text import check_count, read_trace
from slacktide_simulator.traces import MAX_NODES, CapacityTrace, Step

COLUMNS = ("time", "node", "cores")


def read_capacity(path: Path) -> CapacityTrace:
    """Rows may come in any order. Of two for one node and time, the later counts."""
    by_node: dict[str, dict[float, Step]] = {}
    content = read_trace(path)
    with located(path):
        table = find_table(content, COLUMNS)
    for row in records(table, path, COLUMNS):
        with located(path, row.line):
            step = Step(row.seconds("time"), row.millicores(), row.memory_bytes())
            by_node.setdefault(row.required("node"), {})[step.time] = step
            check_count(len(by_node), MAX_NODES, "nodes")
    if not by_node:
        raise InvalidInput(f"{path} has no rows below its header: add one like 0,node-1,16")
    return CapacityTrace({node: _in_order(by_node[node]) for node in sorted(by_node)})


def _in_order(by_time: dict[float, Step]) -> list[Step]:
    """A row that gives no memory leaves it as it was."""
    steps: list[Step] = []
    for step in sorted(by_time.values()):
        if steps and step.memory_bytes is None:
            step = step._replace(memory_bytes=steps[-1].memory_bytes)
        steps.append(step)
    return steps
