"""scontrol changes and shows jobs, as far as scripts and engines use it."""

import os
import signal
import time

from slacktide._client.client import connect
from slacktide._client.job import Job
from slacktide._client.selection import set_held
from slacktide._formats.slurm_jobs import SPOOL
from slacktide._formats.text import printable
from slacktide._slurm import (
    CLUSTER_NAME,
    SLURM_VERSION,
    cluster,
    hostlist,
    scontrol_update,
)
from slacktide._slurm.options import OptionParser
from slacktide._slurm.records import SlurmJob
from slacktide._slurm.values import format_elapsed, format_memory, format_moment
from slacktide.errors import InvalidInput, NotFound, Refused

_USAGE = (
    "hold ID, release ID, requeue ID, update JobId=ID KEY=VALUE..., show job [ID], "
    "show hostnames [LIST] and show config"
)
OPTIONS = OptionParser(f"scontrol {_USAGE}", "o|oneliner", "d|details a|all Q|quiet")


def main(arguments: list[str]) -> int:
    given, words = OPTIONS.read(arguments, {})
    match words:
        case ["hold" | "uhold" | "release" as verb, *ids] if any(ids):
            _set_held(",".join(ids), verb != "release")
        case ["requeue", *ids] if any(ids):
            _requeue(",".join(ids))
        case ["update", *settings]:
            scontrol_update.update(settings)
        case ["show", "job" | "jobs" | "jobid", *ids]:
            _show_jobs(",".join(ids), " " if "oneliner" in given else "\n   ")
        case ["show", "hostname" | "hostnames", *lists]:
            for host in hostlist.expand(",".join(lists) or os.environ.get("SLURM_NODELIST", "")):
                print(printable(host))
        case ["show", "config"]:
            print(f"{'ClusterName':23} = {CLUSTER_NAME}")
            print(f"{'MinJobAge':23} = {cluster.RECENT_SECONDS} sec")
            print(f"{'SLURM_VERSION':23} = {SLURM_VERSION}")
        case _:
            raise InvalidInput(f"on Slacktide there are only {_USAGE}")
    return 0


def _set_held(text: str, held: bool) -> None:
    ids = cluster.read_selection({}, text, 0).ids
    if any(tasks for _, tasks in ids):
        raise InvalidInput("only a whole job can be held or released: give its id alone")
    list(set_held(connect(), [job for job, _ in ids], held=held))


def _requeue(text: str) -> None:
    ids = cluster.read_selection({}, text, 0).ids
    if SPOOL in os.environ:
        # A job that requeues itself is signalled at once, and would take our death for a failure.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
    connection = connect()
    for job, tasks in ids:
        if not Job(connection, job)._requeue(tasks or None, by_itself=_is_own(job, tasks)):
            raise Refused(
                f"job {job} has no {'such task' if tasks else 'task'} running: "
                f"to rerun one that failed, use `slacktide retry {job}`"
            )


def _is_own(job: int, tasks: str) -> bool:
    own_job, own_task = os.environ.get("SLACKTIDE_JOB"), os.environ.get("SLACKTIDE_TASK")
    return str(job) == own_job and tasks in ("", own_task)


def _show_jobs(ids: str, separator: str) -> None:
    selection = cluster.read_selection({}, ids, time.time() - cluster.RECENT_SECONDS)
    records = list(cluster.records(connect(), selection))
    if not records and ids:
        raise NotFound("Invalid job id specified")
    for record in records:
        print(separator.join(map(printable, _lines(record))), end="\n" * (1 + ("\n" in separator)))
    if not records:
        print("No jobs in the system")


def _lines(record: SlurmJob) -> list[str]:
    job, size = record.job, record.size()
    array = record.indices and f" ArrayJobId={job.id} ArrayTaskId={record.indices.strip('[]')}"
    limit = format_elapsed(size.time_limit_seconds)
    return [
        f"JobId={record.raw_id}{array or ''} JobName={job.name}",
        f"UserId={job.user} Priority={job.priority}",
        f"JobState={record.state.name} Reason={record.reason}",
        f"Restarts={max(record.task.attempts - 1, 0)} ExitCode={record.exit_code}",
        f"RunTime={format_elapsed(record.run_seconds)} TimeLimit={limit}",
        f"SubmitTime={format_moment(job.submitted_at, '')}",
        f"StartTime={format_moment(record.started_at, 'Unknown')} "
        f"EndTime={format_moment(record.task.ended_at, 'Unknown')}",
        f"Partition={job.queue}",
        f"NodeList={record.node_list or '(null)'}",
        f"NumNodes={size.nodes} NumCPUs={size.cores * size.nodes} "
        f"MinMemoryNode={format_memory(size.memory_bytes or 0)}",
        f"Command={cluster.script(size)}",
        f"WorkDir={size.cwd}",
    ]
