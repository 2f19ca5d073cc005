"""These are the metrics for Prometheus. No label names a node, job or user, so they stay few."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from slacktide._version import __version__
from slacktide.results import NodeState
from slacktide.spec import JobState, TaskState
from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Reason
from slacktide_rm.monitoring.census import Census, QueueCensus
from slacktide_rm.monitoring.counters import PLACED, Counters
from slacktide_rm.runtime import Runtime
from slacktide_rm.vitals import LATENCY_BOUNDS, Latencies
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES, MEMORY

_FATES = {
    AttemptOutcome.SUCCEEDED: "useful",
    AttemptOutcome.INTERRUPTED: "wasted",
    AttemptOutcome.DECLINED: "wasted",
    AttemptOutcome.FAILED: "failed",
    AttemptOutcome.HOPELESS: "failed",
    AttemptOutcome.CANCELLED: "cancelled",
}
_REQUEUE_REASONS = (
    Reason.SHRINK,
    Reason.PREEMPT,
    Reason.EVICTED,
    Reason.DRAIN,
    Reason.NODE_LOST,
    Reason.REQUEUED,
)


class _Collected(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def exposition(runtime: Runtime, census: Census, counters: Counters) -> bytes:
    leaves = runtime.cluster.scheduler.queues.leaves
    names = [queue.name for queue in leaves]
    metrics = [
        *_server(runtime),
        *_nodes(census, counters),
        *_queues(leaves),
        *_backlog({name: census.queues[name] for name in names}),
        *_transitions(names, counters),
        *_work(names, counters),
        *ProcessCollector(registry=None).collect(),
    ]
    return generate_latest(_Collected(metrics))


def _server(runtime: Runtime) -> Iterator[Metric]:
    vitals = runtime.vitals
    yield _gauge("leader", "1 on the server that leads.", {__version__: 1}, "version")
    yield _gauge("epoch", "Rises at each start and each takeover.", {(): runtime.epoch})
    yield _histogram("pass", "How long a step of the scheduler takes.", vitals.passes)
    yield _histogram("commit", "How long a step takes to become durable.", vitals.commits)
    yield _counter("journal_failures", "Writes that failed.", {(): vitals.journal_failures})
    yield _counter("faults", "Internal errors that undid a step.", {(): vitals.faults})


def _nodes(census: Census, counters: Counters) -> Iterator[Metric]:
    present = [state for state in NodeState if state is not NodeState.LOST]
    cores = {state: census.millicores[state] / 1000 for state in present}
    memory = {state: census.memory_bytes[state] for state in present}
    yield _gauge("nodes", "Nodes.", {state: census.nodes[state] for state in NodeState}, "state")
    yield _gauge("cores", "Cores that nodes have now, by the node's state.", cores, "state")
    yield _gauge("memory_bytes", "Memory that nodes have, by the node's state.", memory, "state")
    yield _counter("shrinks", "Times that a node's cores fell.", {(): counters.shrinks})
    yield _counter("shrunk_cores", "Cores lost so.", {(): counters.shrunk_millicores / 1000})
    yield _counter("nodes_lost", "Nodes that left or ran out of lease.", {(): counters.lost_nodes})


def _queues(leaves: list[Queue]) -> Iterator[Metric]:
    kinds: list[tuple[str, str, list[Mapping[str, float]]]] = [
        ("used", "Held by its tasks.", [queue.used for queue in leaves]),
        ("guaranteed", "Its share of the cluster now.", [queue.guarantee for queue in leaves]),
        ("max", "The most that it may use now.", [queue.max for queue in leaves]),
    ]
    for unit, resource, scale in (("cores", CORES, 1000), ("memory_bytes", MEMORY, 1)):
        for word, summary, amounts in kinds:
            pairs = zip(leaves, amounts, strict=True)
            values = {queue.name: amount.get(resource, 0) / scale for queue, amount in pairs}
            yield _gauge(f"queue_{word}_{unit}", summary, values, "queue")


def _backlog(queues: Mapping[str, QueueCensus]) -> Iterator[Metric]:
    each = queues.items()
    job_states = (JobState.PENDING, JobState.RUNNING, "held")
    jobs = {(name, s): queue.jobs[s] for name, queue in each for s in job_states}
    tasks = {(name, s): queue.tasks[s] for name, queue in each for s in TaskState if not s.ended}
    waiting = {name: queue.waiting_tasks for name, queue in each}
    cores = {name: queue.waiting_millicores / 1000 for name, queue in each}
    waits = {name: queue.longest_wait_seconds for name, queue in each}
    yield _gauge("jobs", "Jobs that have not ended.", jobs, "queue", "state")
    yield _gauge("tasks", "Tasks that have not ended.", tasks, "queue", "state")
    yield _gauge("queue_waiting_tasks", "Tasks that are ready to start.", waiting, "queue")
    yield _gauge("queue_waiting_cores", "Cores that those tasks ask for.", cores, "queue")
    summary = "The longest that a job with a ready task has gone without a new place."
    yield _gauge("queue_longest_wait_seconds", summary, waits, "queue")


def _transitions(queues: list[str], counters: Counters) -> Iterator[Metric]:
    # Series that begin at zero let `increase` see their first event.
    ended = Counter({(q, state): 0 for q in queues for state in TaskState if state.ended})
    suspended = Counter({(q, r): 0 for q in queues for r in (Reason.SHRINK, Reason.PREEMPT)})
    requeued = Counter({(q, reason): 0 for q in queues for reason in _REQUEUE_REASONS})
    for (queue, before, state, reason), count in counters.transitions.items():
        if state.ended and before in PLACED:
            ended[queue, state] += count
        elif state is TaskState.SUSPENDED and reason:
            suspended[queue, reason] += count
        elif state is TaskState.PENDING and before in PLACED and reason:
            requeued[queue, reason] += count
    jobs = {
        (q, state): 0 for q in queues for state in JobState if state.ended
    } | counters.ended_jobs
    yield _counter("jobs_ended", "Jobs that ended.", jobs, "queue", "state")
    yield _counter("tasks_ended", "Tasks that ended on a node.", ended, "queue", "state")
    yield _counter("suspensions", "Times that a task was frozen.", suspended, "queue", "reason")
    yield _counter("requeues", "Times that a task lost its place.", requeued, "queue", "reason")


def _work(queues: list[str], counters: Counters) -> Iterator[Metric]:
    work = {(queue, fate): 0.0 for queue in queues for fate in _FATES.values()}
    for (queue, outcome), core_seconds in counters.ended_work.items():
        work[queue, _FATES[outcome]] = work.get((queue, _FATES[outcome]), 0) + core_seconds
    saved = dict.fromkeys(queues, 0.0) | counters.saved_work
    yield _counter("work_core_seconds", "Work of attempts that ended.", work, "queue", "outcome")
    yield _counter("saved_core_seconds", "Work that suspension kept at a shrink.", saved, "queue")
    moves = dict.fromkeys(queues, 0) | counters.moves
    moved = dict.fromkeys(queues, 0.0) | counters.moved_work
    yield _counter("moves", "Times that a task went on from a checkpoint.", moves, "queue")
    yield _counter("moved_core_seconds", "Work that those checkpoints kept.", moved, "queue")


def _gauge(name: str, summary: str, values: Mapping[Any, float], *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"slacktide_{name}", summary, labels=labels), values)


def _counter(name: str, summary: str, values: Mapping[Any, float], *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"slacktide_{name}", summary, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, float]) -> Metric:
    """A key is the value of one label, or a tuple with a value for each."""
    for key, value in values.items():
        family.add_metric(list(map(str, key if isinstance(key, tuple) else [key])), value)
    return family


def _histogram(name: str, summary: str, latencies: Latencies) -> Metric:
    bounds = [*(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"]
    return HistogramMetricFamily(
        f"slacktide_{name}_duration_seconds",
        summary,
        buckets=list(zip(bounds, accumulate(latencies.counts), strict=True)),
        sum_value=latencies.total_seconds,
    )
