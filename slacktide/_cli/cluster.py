"""Defines the commands that show and operate nodes and queues."""

import sys
import time
from collections.abc import Mapping

import click

from slacktide._cli.arguments import open_client
from slacktide._cli.columns import NODE_MEMORY, NODE_REASON
from slacktide._cli.output import (
    Column,
    compact_size,
    json_option,
    moment,
    print_json,
    print_table,
    remark,
)
from slacktide._formats.units import counted, format_duration
from slacktide.errors import Refused
from slacktide.results import Amount, NodeState, NodeStatus, QueueStatus

_DRAIN_POLL_SECONDS = 0.5


def _pairs(mapping: Mapping[str, object]) -> str:
    return ",".join(f"{name}={value}" for name, value in mapping.items())


def _resources(node: NodeStatus) -> str:
    used = node.used.resources
    return _pairs({name: f"{used.get(name, 0)}/{total}" for name, total in node.resources.items()})


def _shrinks(node: NodeStatus) -> str | None:
    return None if node.shrinks_per_day is None else f"{node.shrinks_per_day:.1f}"


def _cores(cores: float) -> str:
    return f"{round(cores, 2):.10g}"


def _amount(amount: Amount) -> str:
    return f"{_cores(amount.cores)}/{compact_size(amount.memory_bytes)}"


def _end(node: NodeStatus) -> str | None:
    if node.ends_at is None:
        return None
    return moment(node.ends_at) + (f" ({node.end_reason})" if node.end_reason else "")


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


_NODE_COLUMNS: list[Column[NodeStatus]] = [
    Column("NAME", lambda node: node.name),
    Column("STATE", lambda node: node.state),
    Column("CORES", lambda node: node.cores, right=True),
    Column("USED", lambda node: node.used.cores, right=True),
    Column("PEAK", lambda node: node.peak_cores, right=True),
    NODE_MEMORY,
    Column("RUNNING", lambda node: node.running_tasks, right=True),
    Column("SUSPENDED", lambda node: node.suspended_tasks, right=True),
    Column("SHRINKS/DAY", _shrinks, right=True),
    Column("VERSION", lambda node: node.version),
    Column("ISOLATION", lambda node: node.isolation),
    Column("CRIU", lambda node: "no" if node.checkpoint_obstacle else "yes"),
    Column("RESOURCES", _resources, optional=True),
    Column("RACK", lambda node: node.rack, optional=True),
    Column("LABELS", lambda node: _pairs(node.labels), optional=True),
    Column("ENDS", _end, optional=True),
    NODE_REASON,
    Column("REMARKS", lambda node: "; ".join(node.remarks), optional=True),
]
_QUEUE_COLUMNS: list[Column[QueueStatus]] = [
    Column("QUEUE", lambda queue: "  " * queue.name.count(".") + queue.name),
    Column("GUARANTEE", lambda queue: _amount(queue.guarantee), right=True),
    Column("MAX", lambda queue: _amount(queue.max), right=True),
    Column("USED", lambda queue: _amount(queue.used), right=True),
    Column("BORROWED", lambda queue: _cores(queue.borrowed_cores), right=True),
    Column("LENT", lambda queue: _cores(queue.lent_cores), right=True),
    Column("ACTIVE", lambda queue: queue.active_jobs, right=True),
    Column("UNADMITTED", lambda queue: queue.unadmitted_jobs or None, right=True, optional=True),
    Column("WAITING", lambda queue: queue.waiting_tasks, right=True),
    Column("WANTED", lambda queue: _cores(queue.waiting_cores), right=True),
    Column("LIMIT", lambda queue: _time(queue.default_time_limit_seconds), optional=True),
    Column("MAX-LIMIT", lambda queue: _time(queue.max_time_limit_seconds), optional=True),
    Column("JOB-TIME", lambda queue: _time(queue.max_job_seconds), optional=True),
    Column("STATE", lambda queue: "stopped" if queue.stopped else None, optional=True),
]


@click.command()
@json_option
def nodes(as_json: bool) -> None:
    """List nodes: the cores that each has now, what uses them, and how often it has shrunk lately.

    CRIU says whether a task with --checkpoint process can move from and to the node. Where it
    cannot, `slacktide why --node NAME` has the cause. REMARKS is what works less well than it
    should, and `slacktide doctor` on that node says how to mend it. A node that ENDS takes only
    tasks that will finish by then, or can move.

    \b
    Examples:
      slacktide nodes
      slacktide nodes --json
    """
    listed = open_client().nodes()
    if as_json:
        print_json(listed)
        return
    print_table(_NODE_COLUMNS, listed)
    if not listed:
        remark("The cluster has no nodes. Start one with `slacktide agent`.")


@click.command()
@json_option
def queues(as_json: bool) -> None:
    """Show the queue tree, with each queue's guarantee, use, loans and backlog.

    GUARANTEE, MAX and USED are cores/memory, of what the cluster has now. BORROWED and LENT are
    cores. WAITING is the tasks that are ready to start, and WANTED the cores that they ask for.
    LIMIT is the time limit of a task that gives none, and MAX-LIMIT the longest that it may give.
    A job is cancelled JOB-TIME after it was submitted.

    \b
    Examples:
      slacktide queues
      slacktide queues --json
    """
    listed = open_client().queues()
    if as_json:
        print_json(listed)
        return
    print_table(_QUEUE_COLUMNS, listed)
    sys.stdout.flush()
    remark(f"Order is {listed[0].order}, placement is {listed[0].placement}.")


@click.command()
@click.argument("node")
@click.option("--reason", default="", metavar="TEXT", help="Shown by `nodes` and `why`.")
@click.option("--deadline", metavar="TIME", help="Requeue tasks that are still there after this.")
@click.option("--at", metavar="WHEN", help="Drain it not now, but so that it is empty by then.")
@click.option("--wait", is_flag=True, help="Return once the node has no task left.")
def drain(node: str, reason: str, deadline: str | None, at: str | None, wait: bool) -> None:
    """Start no more tasks on a node. Those that can move leave, and the others may finish.

    With --at, it goes on taking tasks that will finish by then, or can move. Shortly before, those
    that are left are saved and requeued. WHEN is written as for `submit --begin`.

    \b
    Examples:
      slacktide drain n1 --reason "new disk"
      slacktide drain n1 --deadline 10m --wait
      slacktide drain n1 --at "tomorrow 8am"
    """
    client = open_client()
    status = client.drain(node, reason=reason, deadline=deadline, at=at)
    if wait and at is not None and status.ends_at is not None:
        remark(f"node {node}: waiting for its end, at {moment(status.ends_at)}")
    elif wait and _tasks_on(status):
        remark(f"node {node}: waiting for {counted(_tasks_on(status), 'task')}")
    while wait and status.state not in (NodeState.DRAINED, NodeState.LOST):
        time.sleep(_DRAIN_POLL_SECONDS)
        status = client.why_node(node).node
        if status.state is NodeState.READY and (at is None or status.ends_at is None):
            raise Refused(f"node {node} was put back to work before it had drained")
    until = f" until {_end(status)}" if status.state is NodeState.READY and status.ends_at else ""
    remark(f"node {node}: {status.state}{until}")


def _tasks_on(node: NodeStatus) -> int:
    return node.running_tasks + node.suspended_tasks


@click.command()
@click.argument("node")
def undrain(node: str) -> None:
    """Let a drained or quarantined node take tasks again, and call off a `drain --at`.

    \b
    Examples:
      slacktide undrain n1
    """
    remark(f"node {node}: {open_client().undrain(node).state}")


@click.command()
def reload() -> None:
    """Have the server read its configuration file again. A bad file leaves the old one in force.

    \b
    Examples:
      slacktide config check slacktide.toml && slacktide reload
    """
    remark(f"reloaded {open_client().reload()}")
