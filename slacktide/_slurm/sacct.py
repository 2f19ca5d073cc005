"""sacct lists jobs with how they ended and what they used."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slacktide._client.client import connect
from slacktide._formats.text import printable, quoted
from slacktide._slurm import CLUSTER_NAME, cluster
from slacktide._slurm.options import Answer, Given, OptionParser, check_cluster, listed
from slacktide._slurm.records import SlurmJob, SlurmState, parse_states
from slacktide._slurm.values import format_elapsed, format_memory, format_moment, parse_moment
from slacktide.errors import InvalidInput

OPTIONS = OptionParser(
    "sacct [OPTIONS]",
    """j|jobs+ u|user+ a|allusers name+ r|partition+ s|state+ S|starttime= E|endtime=
    X|allocations o|format,fields+ b|brief l|long n|noheader p|parsable P|parsable2 delimiter=
    units= array e|helpformat""",
    "M|clusters,cluster+ L|allclusters local D|duplicates noconvert v|verbose",
    rivals=[("parsable", "parsable2"), ("user", "allusers")],
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem"


class AccountingLine(NamedTuple):
    """A line of the listing shows a job, or the step that is its script."""

    record: SlurmJob
    # Slurm lists a job's script again as a step, and only there says what it used.
    step: bool
    # K, M, G or T, or empty for the usual one.
    unit: str


class AccountingField(NamedTuple):
    # Below 0 aligns it to the left.
    width: int
    cell: Callable[[AccountingLine], object]


def _of_job(cell: Callable[[SlurmJob], object]) -> Callable[[AccountingLine], object]:
    return lambda line: "" if line.step else cell(line.record)


def _state(line: AccountingLine) -> str:
    state = line.record.state
    return SlurmState.CANCELLED.name if line.step and state is SlurmState.TIMEOUT else state.name


def _exit_code(line: AccountingLine) -> str:
    code = line.record.task.exit_code or 0
    if line.step and _state(line) == SlurmState.CANCELLED.name:
        return f"0:{code - 128}" if code > 128 else f"{code}:0"
    return line.record.exit_code


def _memory(size: int | None, unit: str) -> str:
    if size and unit:
        return f"{size / 1024 ** (1 + 'KMGT'.index(unit)):.2f}".removesuffix(".00") + unit
    return format_memory(size) if size else ""


def _peak(line: AccountingLine) -> str:
    peak = line.record.task.peak_memory_bytes
    return _memory(peak // 1024 * 1024, line.unit or "K") if line.step and peak else ""


def _nodes(line: AccountingLine) -> int:
    """The script itself runs on one."""
    return 1 if line.step else line.record.node_count


def _cores(line: AccountingLine) -> int:
    return line.record.size().cores * _nodes(line)


def _job_memory(line: AccountingLine) -> str:
    return _memory((line.record.size().memory_bytes or 0) * _nodes(line), line.unit)


def _node_list(line: AccountingLine) -> str:
    return (line.record.node if line.step else line.record.node_list) or "None assigned"


def _tres(line: AccountingLine) -> str:
    size = line.record.size()
    named = [f"gres/{name}={count * _nodes(line)}" for name, count in size.resources.items()]
    memory = [f"mem={_job_memory(line)}"] if size.memory_bytes else []
    billing = [] if line.step else [f"billing={_cores(line)}"]
    return ",".join([*billing, f"cpu={_cores(line)}", *named, *memory, f"node={_nodes(line)}"])


def _total_cpu(line: AccountingLine) -> str:
    seconds = line.record.task.cpu_seconds or 0
    if 0 < seconds < 3600:
        return f"{format_elapsed(seconds)[3:]}.{int(seconds % 1 * 1000):03}"
    return format_elapsed(seconds)


def _limit_minutes(record: SlurmJob) -> object:
    limit = record.size().time_limit_seconds
    return int(-(-limit // 60)) if limit else "UNLIMITED"


def _core_seconds(line: AccountingLine) -> int:
    return line.record.run_seconds * _cores(line)


def _submitted(line: AccountingLine) -> str:
    return format_moment(line.record.started_at if line.step else line.record.job.submitted_at, "")


FIELDS = {
    "AllocCPUS": AccountingField(10, _cores),
    "AllocNodes": AccountingField(10, _nodes),
    "AllocTRES": AccountingField(10, lambda line: _tres(line) if line.record.node else ""),
    "Cluster": AccountingField(10, lambda line: CLUSTER_NAME),
    "CPUTime": AccountingField(10, lambda line: format_elapsed(_core_seconds(line))),
    "CPUTimeRAW": AccountingField(10, _core_seconds),
    "DerivedExitCode": AccountingField(15, _of_job(lambda record: "0:0")),
    "Elapsed": AccountingField(10, lambda line: format_elapsed(line.record.run_seconds)),
    "ElapsedRaw": AccountingField(10, lambda line: line.record.run_seconds),
    "End": AccountingField(19, lambda line: format_moment(line.record.task.ended_at, "Unknown")),
    "ExitCode": AccountingField(8, _exit_code),
    "JobID": AccountingField(-12, lambda line: line.record.id + ".batch" * line.step),
    "JobIDRaw": AccountingField(-12, lambda line: str(line.record.raw_id) + ".batch" * line.step),
    "JobName": AccountingField(10, lambda line: "batch" if line.step else line.record.job.name),
    "MaxRSS": AccountingField(10, _peak),
    "NCPUS": AccountingField(10, _cores),
    "NNodes": AccountingField(8, _nodes),
    "NodeList": AccountingField(15, _node_list),
    "NTasks": AccountingField(8, lambda line: 1 if line.step else ""),
    "Partition": AccountingField(10, _of_job(lambda record: record.job.queue)),
    "Priority": AccountingField(10, _of_job(lambda record: record.job.priority)),
    "Reason": AccountingField(22, _of_job(lambda record: record.reason)),
    "ReqCPUS": AccountingField(8, _cores),
    "ReqMem": AccountingField(10, lambda line: "" if line.step else _job_memory(line)),
    "ReqNodes": AccountingField(8, _nodes),
    "ReqTRES": AccountingField(10, lambda line: "" if line.step else _tres(line)),
    "Start": AccountingField(19, lambda line: format_moment(line.record.started_at, "Unknown")),
    "State": AccountingField(10, _state),
    "Submit": AccountingField(19, _submitted),
    "Suspended": AccountingField(
        10, lambda line: format_elapsed(line.record.task.suspended_seconds)
    ),
    "Timelimit": AccountingField(
        10, _of_job(lambda r: format_elapsed(r.size().time_limit_seconds))
    ),
    "TimelimitRaw": AccountingField(10, _of_job(_limit_minutes)),
    "TotalCPU": AccountingField(10, _total_cpu),
    "User": AccountingField(9, _of_job(lambda record: record.job.user)),
    "WorkDir": AccountingField(20, _of_job(lambda record: record.size().cwd)),
    # Slacktide keeps none of these, and Slurm too leaves empty what it has not gathered.
    **dict.fromkeys(
        ("Account", "AveCPU", "AveRSS", "AveVMSize", "MaxVMSize", "QOS", "SystemCPU", "UserCPU"),
        AccountingField(10, lambda line: ""),
    ),
    **dict.fromkeys(("MaxDiskRead", "MaxDiskWrite"), AccountingField(12, lambda line: "")),
    "Comment": AccountingField(14, lambda line: ""),
}


def main(arguments: list[str]) -> int:
    given = OPTIONS.parse_all(arguments)
    check_cluster(given)
    if "helpformat" in given:
        raise Answer("\n".join(sorted(FIELDS)))
    unit = given.get("units", "").upper()
    if unit not in ("", "K", "M", "G", "T"):
        raise InvalidInput(f"--units takes K, M, G or T, not {quoted(unit)}")
    parts = (given.get("format"), "brief" in given and _BRIEF, "long" in given and _LONG)
    wanted = ",".join(part for part in parts if part) or os.environ.get("SACCT_FORMAT")
    columns = [read_column(item) for item in listed(wanted or _DEFAULT)]
    lines = (
        AccountingLine(record, step, unit)
        for record in _records(given)
        for step in ((False, True) if record.node and "allocations" not in given else (False,))
    )
    _print(columns, lines, given)
    return 0


def read_column(item: str) -> tuple[str, AccountingField]:
    """Such as `jobname%-30`. The start of a name will do."""
    match = re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", item.lower())
    for name in sorted(FIELDS, key=str.lower):
        if match and name.lower().startswith(match[1]):
            return name, FIELDS[name]._replace(width=int(match[2] or 0) or FIELDS[name].width)
    raise InvalidInput(f"Invalid field requested: {quoted(item)}. --helpformat lists them")


def _records(given: Given) -> Iterator[SlurmJob]:
    now = time.time()
    # Asking for a step, such as 7.0, gets its job.
    ids = re.sub(r"\.\w+", "", given.get("jobs", ""))
    since = parse_moment(given.get("starttime", "today"), now)
    if ids and "starttime" not in given:
        since = 0
    # "now" must take in the present second, and a server whose clock is ahead.
    end = given.get("endtime", "now")
    until = float("inf") if end.lower() == "now" else parse_moment(end, now)
    if not (ids or given.keys() & {"user", "allusers"}):
        given = {**given, "me": ""}
    states = parse_states(listed(given.get("state") or "all"))
    found = cluster.records(
        connect(), cluster.read_selection(given, ids, since), expand="array" in given
    )
    return (
        record
        for record in found
        if record.state in states
        and record.job.submitted_at <= until
        and (record.task.ended_at or since) >= since
    )


def _print(
    columns: list[tuple[str, AccountingField]], lines: Iterable[AccountingLine], given: Given
) -> None:
    delimiter = given.get("delimiter", "|")
    parsable = given.keys() & {"parsable", "parsable2"}
    widths = [field.width for _, field in columns]

    def show(cells: Iterable[str]) -> None:
        if parsable:
            print(delimiter.join(cells) + ("" if "parsable2" in given else delimiter))
        else:
            print("".join(map(_fitted, cells, widths)))

    if "noheader" not in given:
        show(name if parsable else name[: abs(field.width)] for name, field in columns)
        if not parsable:
            show("-" * abs(width) for width in widths)
    for line in lines:
        show(printable(str(field.cell(line))) for _, field in columns)


def _fitted(cell: str, width: int) -> str:
    if len(cell) > abs(width):
        cell = cell[: abs(width) - 1] + "+"
    return (cell.rjust(width) if width > 0 else cell.ljust(-width)) + " "
