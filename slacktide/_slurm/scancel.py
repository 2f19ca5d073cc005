"""scancel cancels or signals jobs, by their ids or by filters."""

import os
import time
from collections.abc import Iterator

from slacktide._client.client import connect
from slacktide._client.job import Job
from slacktide._client.selection import cancel_each
from slacktide._formats.indices import Indices
from slacktide._formats.signals import signal_name
from slacktide._rpc.connection import Connection
from slacktide._slurm import cluster, hostlist
from slacktide._slurm.options import Given, OptionParser, from_variables, listed, variables_named
from slacktide._slurm.records import SlurmState, parse_states
from slacktide._slurm.values import JobId
from slacktide.api.v1 import jobs_pb2
from slacktide.api.v1.jobs_pb2 import CancelRequest, SignalRequest, TaskFilter
from slacktide.errors import AccessDenied, InvalidInput, NotFound

OPTIONS = OptionParser(
    "scancel [OPTIONS] [ID[_TASK]...]",
    "u|user= me n|name,jobname= p|partition= t|state= w|nodelist= s|signal= b|batch f|full",
    "H|hurry Q|quiet v|verbose M|clusters,cluster=",
    rivals=[("user", "me")],
)
_FILTERS = ("user", "name", "partition", "state")
_VARIABLES = variables_named("SCANCEL", " ".join((*_FILTERS, "batch", "full")))
# Passing over one of these would cancel more than was meant.
_REFUSED_VARIABLES = variables_named("SCANCEL", "account qos wckey interactive")


def main(arguments: list[str]) -> int:
    given, words = OPTIONS.read(arguments, _VARIABLES)
    for name in from_variables(_REFUSED_VARIABLES, os.environ):
        raise InvalidInput(f"SCANCEL_{name.upper()} is not supported, so nothing was cancelled")
    signal = signal_name(given.get("signal", "KILL"))
    filtered = given.keys() & {"me", "nodelist", *_FILTERS}
    nodes = hostlist.expand(given.get("nodelist", ""))
    selection = cluster.read_selection(given, ",".join(words), time.time(), nodes)
    # An empty variable in a script must not come to mean all of the user's jobs.
    if empty := [name for name in sorted(filtered - {"me"}) if not listed(given[name])]:
        raise InvalidInput(f"--{empty[0]} is empty, so nothing was cancelled")
    if not selection.ids and (words or not filtered):
        raise InvalidInput("No job identification provided")
    if not selection.ids and not selection.users:
        selection = cluster.read_selection({**given, "me": ""}, "", time.time(), nodes)
    states = parse_states(listed(given["state"])) if given.get("state") else None
    connection = connect()
    queues = cluster.partitions(connection) if selection.partitions else []
    for partition in selection.partitions:
        if not cluster.queue_named(partition, queues):
            raise NotFound(f"there is no queue {partition!r}, so nothing was cancelled")
    if unknown := nodes and set(nodes) - {node.name for node in cluster.nodes(connection)}:
        raise NotFound(f"there is no node {min(unknown)!r}, so nothing was cancelled")
    chosen = list(_matching(connection, selection, states)) if filtered else selection.ids
    if signal == "KILL":
        requests = [CancelRequest(job=job, filter=TaskFilter(tasks=tasks)) for job, tasks in chosen]
        cancel_each(connection, requests, nodes=nodes)
        return 0
    denied = None
    for job, tasks in cluster.jobs(connection, cluster.JobSelection(ids=chosen)) if chosen else ():
        if job.state != jobs_pb2.JOB_STATE_RUNNING:
            continue
        try:
            Job(connection, job.id)._signal(signal, None, tasks or None, _target(job, given))
        except NotFound:
            # As in Slurm, which soon forgets a job that has ended.
            continue
        except AccessDenied as error:
            denied = error
    if denied:
        raise denied
    return 0


def _target(job: jobs_pb2.Job, given: Given) -> "SignalRequest.Target.ValueType":
    """A job that has no script is all one step."""
    if "full" in given:
        return SignalRequest.TARGET_UNSPECIFIED
    if "batch" in given:
        return SignalRequest.TARGET_COMMAND
    has_script = any(stage.name in (cluster.BATCH, cluster.ARRAY) for stage in job.stages)
    return SignalRequest.TARGET_OTHER_SESSIONS if has_script else SignalRequest.TARGET_UNSPECIFIED


def _matching(
    connection: Connection, selection: cluster.JobSelection, states: frozenset[SlurmState] | None
) -> Iterator[JobId]:
    """Newest first, so that no job starts because one that it waited for was cancelled."""
    if states is None and not selection.nodes:
        for found in reversed(cluster.jobs(connection, selection, tasks=False)):
            yield JobId(found.job.id, found.tasks)
        return
    indices: dict[int, list[int]] = {}
    nodes = set(selection.nodes)
    for record in cluster.records(connection, selection, expand=True, active=True):
        is_there = not selection.nodes or not nodes.isdisjoint(record.nodes)
        if is_there and (states is None or record.state in states):
            picked = indices.setdefault(record.job.id, [])
            picked += [] if record.indices is None else [record.task.index]
    for number, picked in reversed(indices.items()):
        yield JobId(number, Indices.of(picked).describe(len(picked)))
