"""sinfo lists partitions and nodes. Each queue is a partition, and has all the nodes."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slacktide._client.client import connect
from slacktide._slurm import cluster, hostlist, layout
from slacktide._slurm.layout import Field
from slacktide._slurm.options import Given, OptionParser, check_cluster, from_variables, listed
from slacktide._slurm.values import MIB, format_elapsed
from slacktide.results import NodeState, NodeStatus

OPTIONS = OptionParser(
    "sinfo [OPTIONS]",
    """p|partition= n|nodes= t|states= N|Node l|long s|summarize R|list-reasons e|exact
    h|noheader o|format= O|Format= S|sort=""",
    "a|all hide local noconvert v|verbose M|clusters,cluster=",
)
_FORMATS = {
    ("list-reasons",): "%20E %9u %19H %N",
    ("Node", "long"): "%#N  %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%#N  %.6D %.9P %6t",
    ("summarize",): "%#P %.5a %.10l %.16F %N",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
}
_DEFAULT = "%#P %.5a %.10l %.6D %.6t %N"
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
# These columns sum up a line's nodes. Nodes that differ in another get lines of their own.
_SUMS = {"D", "N", "C", "F", "A"}
_LEAST = {"c", "m", "e", "z"}


class PartitionLine(NamedTuple):
    """A line of the listing sums up some nodes of a partition."""

    partition: str
    is_default: bool
    nodes: list[NodeStatus]
    # In seconds, or 0 for none.
    time_limit: float
    default_time: float


def _state(node: NodeStatus) -> str:
    if node.state is NodeState.READY:
        used = node.used.cores
        return "idle" if not used else "allocated" if used >= node.cores else "mixed"
    if node.state in (NodeState.SILENT, NodeState.LOST):
        return "down*"
    return "draining" if node.running_tasks else "drained"


def _short_state(node: NodeStatus) -> str:
    return _SHORT_STATES.get(state := _state(node), state)


def _first(
    cell: Callable[[NodeStatus], object], none: str = "n/a"
) -> Callable[[PartitionLine], object]:
    return lambda line: cell(line.nodes[0]) if line.nodes else none


def _least(amount: Callable[[NodeStatus], float]) -> Callable[[PartitionLine], str]:
    def cell(line: PartitionLine) -> str:
        amounts = {int(amount(node)) for node in line.nodes}
        return f"{min(amounts, default=0)}{'+' if len(amounts) > 1 else ''}"

    return cell


def _cpus(line: PartitionLine) -> str:
    """Allocated, idle, other and total."""
    total = used = idle = 0
    for node in line.nodes:
        cores = int(node.cores)
        taken = min(int(-(-node.used.cores // 1)), cores)
        total, used = total + cores, used + taken
        idle += cores - taken if node.state is NodeState.READY else 0
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _node_counts(line: PartitionLine) -> str:
    states = [_state(node) for node in line.nodes]
    used, idle = sum(s in ("allocated", "mixed", "draining") for s in states), states.count("idle")
    return f"{used}/{idle}/{len(states) - used - idle}/{len(states)}"


def _reason(node: NodeStatus) -> str:
    return node.drain_reason or ("none" if node.state is NodeState.READY else node.state.value)


def _time(seconds: float, otherwise: str) -> str:
    return format_elapsed(seconds, short=True) if seconds else otherwise


def _joined(items: Iterable[str]) -> str:
    return ",".join(items) or "(null)"


def _gres(node: NodeStatus) -> str:
    return _joined(
        ":".join(filter(None, (name, cluster.model(node, name), str(count))))
        for name, count in node.resources.items()
    )


_features = _first(lambda node: _joined(cluster.feature(*pair) for pair in node.labels.items()))
_cores = _least(lambda node: node.cores)

FIELDS: list[Field[PartitionLine]] = [
    Field("P", "partition", "PARTITION", lambda line: line.partition + "*" * line.is_default),
    Field("R", "partitionname", "PARTITION", lambda line: line.partition),
    Field("D", "nodes", "NODES", lambda line: len(line.nodes)),
    Field("N", "nodelist", "NODELIST", lambda line: hostlist.compress(n.name for n in line.nodes)),
    Field("n", "nodehost", "HOSTNAMES", _first(lambda node: node.name, "")),
    Field("t", "statecompact", "STATE", _first(_short_state)),
    Field("T", "statelong", "STATE", _first(_state)),
    Field("E", "reason", "REASON", _first(_reason)),
    Field("c", "cpus", "CPUS", _cores),
    Field("z", "socketcorethread", "S:C:T", lambda line: f"{_cores(line)}:1:1"),
    Field("m", "memory", "MEMORY", _least(lambda node: node.memory_bytes / MIB)),
    Field(
        "e", "freemem", "FREE_MEM", _least(lambda n: (n.memory_bytes - n.used.memory_bytes) / MIB)
    ),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpus),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", _node_counts),
    Field("A", "nodeai", "NODES(A/I)", lambda line: _node_counts(line).rsplit("/", 2)[0]),
    Field("G", "gres", "GRES", _first(_gres)),
    Field("f", "features", "AVAIL_FEATURES", _features),
    Field("b", "features_act", "ACTIVE_FEATURES", _features),
    Field("l", "time", "TIMELIMIT", lambda line: _time(line.time_limit, "infinite")),
    Field("L", "defaulttime", "DEFAULTTIME", lambda line: _time(line.default_time, "n/a")),
    # Slacktide has no such settings for a node, or does not tell them.
    Field("a", "available", "AVAIL", lambda line: "up"),
    Field("s", "size", "JOB_SIZE", lambda line: "1-infinite"),
    Field("r", "root", "ROOT", lambda line: "no"),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda line: "NO"),
    Field("g", "groups", "GROUPS", lambda line: "all"),
    Field("d", "disk", "TMP_DISK", lambda line: 0),
    Field("w", "weight", "WEIGHT", lambda line: 1),
    Field("p", "prioritytier", "PRIO_TIER", lambda line: 1),
    Field("I", "priorityjobfactor", "PRIO_JOB_FACTOR", lambda line: 1),
    Field("O", "cpusload", "CPU_LOAD", lambda line: "N/A"),
    Field("u", "user", "USER", lambda line: "Unknown"),
    Field("H", "timestamp", "TIMESTAMP", lambda line: "Unknown"),
]


def main(arguments: list[str]) -> int:
    given = from_variables({"SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}, os.environ)
    given |= OPTIONS.parse_all(arguments)
    check_cluster(given)
    chosen = (text for flags, text in _FORMATS.items() if given.keys() >= set(flags))
    columns = layout.read_layout(
        given, next(chosen, os.environ.get("SINFO_FORMAT") or _DEFAULT), FIELDS
    )
    connection = connect()
    leaves = cluster.leaf_queues(connection)
    queues = [queue.name for queue in leaves]
    asked = {cluster.queue_named(name, queues) for name in listed(given.get("partition", ""))}
    nodes = _picked(cluster.nodes(connection), given)
    # With several queues there is no default: the server picks one for each job.
    partitions = [
        PartitionLine(
            queue.name,
            len(queues) == 1,
            nodes,
            min(filter(None, (queue.max_time_limit_seconds, queue.max_job_seconds)), default=0),
            queue.default_time_limit_seconds,
        )
        for queue in leaves
        if not asked or queue.name in asked
    ]
    if not nodes and given.keys() & {"list-reasons", "Node"}:
        partitions = []
    lines = _split(partitions, [column.field for column in columns.columns], given)
    layout.sort(lines, given.get("sort") or ("N" if "Node" in given else ""), FIELDS)
    columns.show(lines, given)
    return 0


def _picked(nodes: Iterable[NodeStatus], given: Given) -> list[NodeStatus]:
    names = set(hostlist.expand(given.get("nodes", "")))
    states = set(listed(given.get("states", "").lower())) - {"all"}

    def words(node: NodeStatus) -> set[str]:
        state = _state(node).rstrip("*")
        return {state, _short_state(node), "drain" if state == "draining" else state}

    return [
        node
        for node in sorted(nodes, key=lambda node: layout.natural(node.name))
        if node.name in (names or [node.name])
        and (not states or states & words(node))
        and not ("list-reasons" in given and node.state is NodeState.READY)
    ]


def _split(
    partitions: Sequence[PartitionLine], shown: Sequence[Field[PartitionLine]], given: Given
) -> list[PartitionLine]:
    summed = _SUMS if "exact" in given else _SUMS | _LEAST
    telling = [field.cell for field in shown if field.letter not in summed]
    if "Node" in given:
        telling.append(lambda line: (line.partition, line.nodes[0].name))
    lines: dict[tuple[object, ...], tuple[PartitionLine, dict[str, NodeStatus]]] = {}
    for partition in partitions:
        for nodes in [[node] for node in partition.nodes] or [[]]:
            alone = partition._replace(nodes=nodes)
            _, members = lines.setdefault(tuple(cell(alone) for cell in telling), (alone, {}))
            members.update((node.name, node) for node in nodes)
    return [line._replace(nodes=list(members.values())) for line, members in lines.values()]
