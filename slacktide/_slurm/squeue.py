"""squeue lists the jobs that wait or run."""

import dataclasses
import os
import time
from collections.abc import Callable

from slacktide._client.client import connect
from slacktide._client.forecasts import forecasts
from slacktide._formats.text import quoted
from slacktide._slurm import CLUSTER_NAME, cluster, hostlist, layout
from slacktide._slurm.layout import Field, FormatColumn
from slacktide._slurm.options import OptionParser, listed
from slacktide._slurm.records import ACTIVE, SlurmJob, SlurmState, parse_states
from slacktide._slurm.values import format_elapsed, format_memory, format_moment
from slacktide.errors import InvalidInput, NotFound

OPTIONS = OptionParser(
    "squeue [OPTIONS]",
    """j|jobs? u|user,users= me n|name= p|partition= t|states= w|nodelist= r|array h|noheader l|long
    o|format= O|Format= S|sort= start only-job-state""",
    "a|all hide local noconvert v|verbose M|clusters,cluster=",
    rivals=[("user", "me")],
)
_VARIABLES = {
    "SQUEUE_ARRAY": "array",
    "SQUEUE_NAMES": "name",
    "SQUEUE_PARTITION": "partition",
    "SQUEUE_SORT": "sort",
    "SQUEUE_STATES": "states",
    "SQUEUE_USERS": "user",
}
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %20R "


def _duration(
    letter: str, name: str, title: str, seconds: Callable[[SlurmJob], float | None]
) -> Field[SlurmJob]:
    return Field(letter, name, title, lambda r: format_elapsed(seconds(r), short=True), whole=True)


def _time_left(record: SlurmJob) -> float | None:
    limit = record.size().time_limit_seconds
    return limit and limit - record.run_seconds


def _end(record: SlurmJob) -> str:
    if record.task.ended_at is None and record.started_at:
        limit = record.size().time_limit_seconds
        return format_moment(
            limit and record.started_at + record.task.suspended_seconds + limit, "NONE"
        )
    return format_moment(record.task.ended_at, "N/A")


def _start(record: SlurmJob) -> str:
    likely = record.likely_start
    return format_moment(likely.middle if likely else record.started_at, "N/A")


def _start_range(record: SlurmJob) -> str:
    if likely := record.likely_start:
        return f"{format_moment(likely.early, '')}..{format_moment(likely.late, '')}"
    return "N/A"


def _place(record: SlurmJob) -> str:
    reason = record.reason
    has_reason = reason != "None" or record.state is SlurmState.PENDING
    return f"({reason})" if has_reason else record.node_list


def _gres(record: SlurmJob) -> str:
    return ",".join(f"gres:{n}:{count}" for n, count in record.size().resources.items()) or "N/A"


_START_RANGE = Field[SlurmJob]("", "startrange", "START_RANGE", _start_range, whole=True)
FIELDS: list[Field[SlurmJob]] = [
    Field("i", "jobarrayid", "JOBID", lambda r: r.id),
    Field("A", "jobid", "JOBID", lambda r: r.raw_id),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda r: r.job.id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda r: (r.indices or "N/A").strip("[]")),
    Field("j", "name", "NAME", lambda r: r.job.name),
    Field("u", "username", "USER", lambda r: r.job.user),
    Field("P", "partition", "PARTITION", lambda r: r.job.queue),
    Field("t", "statecompact", "ST", lambda r: r.state),
    Field("T", "state", "STATE", lambda r: r.state.name),
    Field("r", "reason", "REASON", lambda r: r.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _place),
    Field("N", "nodelist", "NODELIST", lambda r: r.node_list),
    Field("B", "batchhost", "EXEC_HOST", lambda r: r.node or "n/a"),
    _duration("M", "timeused", "TIME", lambda r: r.run_seconds),
    _duration("l", "timelimit", "TIME_LIMIT", lambda r: r.size().time_limit_seconds),
    _duration("L", "timeleft", "TIME_LEFT", _time_left),
    Field("V", "submittime", "SUBMIT_TIME", lambda r: format_moment(r.job.submitted_at, "")),
    Field("S", "starttime", "START_TIME", _start),
    _START_RANGE,
    Field("e", "endtime", "END_TIME", _end),
    Field("D", "numnodes", "NODES", lambda r: r.node_count),
    Field("C", "numcpus", "CPUS", lambda r: r.size().cores * r.node_count),
    Field("c", "mincpus", "MIN_CPUS", lambda r: r.size().cores),
    Field("m", "minmemory", "MIN_MEMORY", lambda r: format_memory(r.size().memory_bytes or 0)),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", _gres),
    Field("Z", "workdir", "WORK_DIR", lambda r: r.size().cwd),
    Field("o", "command", "COMMAND", lambda r: cluster.script(r.size())),
    Field("Q", "prioritylong", "PRIORITY", lambda r: r.job.priority),
    Field("p", "priority", "PRIORITY", lambda r: f"{r.job.priority / 5:.14f}"),
    Field("", "restartcnt", "RESTART_COUNT", lambda r: max(r.task.attempts - 1, 0)),
    Field("", "cluster", "CLUSTER", lambda r: CLUSTER_NAME),
    # Slacktide keeps none of these, but the formats that people keep in aliases name them.
    Field("a", "account", "ACCOUNT", lambda r: "(null)"),
    Field("q", "qos", "QOS", lambda r: "(null)"),
    Field("k", "comment", "COMMENT", lambda r: "(null)"),
    Field("E", "dependency", "DEPENDENCY", lambda r: "(null)"),
    Field("f", "feature", "FEATURES", lambda r: "(null)"),
    Field("v", "reservation", "RESERVATION", lambda r: "(null)"),
    Field("Y", "schednodes", "SCHEDNODES", lambda r: "(null)"),
]


def main(arguments: list[str]) -> int:
    given, words = OPTIONS.read(arguments, _VARIABLES)
    # The ids after a -j are an argument of their own.
    if len(words) > ("jobs" in given):
        raise InvalidInput(f"Unrecognized option: {quoted(words[-1])}")
    default = _START if "start" in given else _LONG if "long" in given else None
    columns = layout.read_layout(
        given, default or os.environ.get("SQUEUE_FORMAT") or _DEFAULT, FIELDS
    )
    if "start" in given and not given.keys() & {"format", "Format"}:
        # It comes last, so that Slurm's own columns keep their places.
        last = FormatColumn(_START_RANGE, 0, right=False, suffix="")
        columns = dataclasses.replace(columns, columns=[*columns.columns, last])
    asked = listed(given.get("states") or ("PD" if "start" in given else ""))
    states = parse_states(asked) if asked else ACTIVE
    active = states <= ACTIVE
    since = time.time() - (0 if active else cluster.RECENT_SECONDS)
    nodes = set(hostlist.expand(given.get("nodelist", "")))
    ids = ",".join([given.get("jobs", ""), *words])
    # The server knows only which jobs are on a node now.
    selection = cluster.read_selection(given, ids, since, nodes if active else ())
    if active and SlurmState.PENDING not in states:
        selection = dataclasses.replace(selection, running=True)
    connection = connect()
    found = cluster.records(connection, selection, expand="array" in given, active=active)
    records = [r for r in found if r.state in states and (not nodes or nodes & set(r.nodes))]
    only = cluster.JobSelection(ids=selection.ids)
    if not records and len(only.ids) == 1 and not cluster.jobs(connection, only):
        raise NotFound("Invalid job id specified")
    if "start" in given or any(column.field is _START_RANGE for column in columns.columns):
        unstarted = list({r.job.id for r in records if not r.job.started_at})
        starts = {job: each.start for job, each in forecasts(connection, unstarted).items()}
        for record in records:
            record.likely_start = starts.get(record.job.id)
    layout.sort(records, given.get("sort") or "P,t,-Q", FIELDS)
    columns.show(records, given)
    return 0
