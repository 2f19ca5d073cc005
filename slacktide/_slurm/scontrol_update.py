"""`scontrol update` changes a job, in Slurm's names and units."""

import re
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from slacktide._client import batches
from slacktide._client.client import connect
from slacktide._client.job import Job
from slacktide._formats.begin import parse_slurm_begin
from slacktide._formats.text import printable, quoted
from slacktide._slurm import values
from slacktide.errors import InvalidInput, Refused
from slacktide.results import StageStatus

_KEYS = (
    *("JobId", "JobName", "Partition", "StartTime", "TimeLimit"),
    *("NumCPUs", "MinCPUsNode", "CPUsPerTask", "MinMemoryNode", "MinMemoryCPU"),
)
_SPELLINGS = {key.lower(): key for key in _KEYS} | {"job": "JobId", "name": "JobName"}


def update(words: Sequence[str]) -> None:
    given = _read(words)
    ids = [values.parse_job_id(text) for text in values.split_list(given.pop("JobId", ""))]
    if not (ids and given):
        raise InvalidInput("give a job and what to change, as in: update JobId=7 TimeLimit=2:00:00")
    if any(tasks for _, tasks in ids):
        raise InvalidInput("only a whole job can be updated: give its id alone")
    connection = connect()
    for status in batches.statuses(connection, list(dict.fromkeys(job for job, _ in ids))):
        job = Job(connection, status.id)
        _update(job, status.stages, given)
        for warning in job.warnings:
            print(f"scontrol: warning: {printable(warning)}", file=sys.stderr)


def _read(words: Sequence[str]) -> dict[str, str]:
    given = {}
    for word in words:
        found = re.fullmatch(r"(\w+)([+-]?)=(.*)", word, re.DOTALL)
        if not found or not (key := _SPELLINGS.get(found[1].lower())):
            raise InvalidInput(
                f"{quoted(word)} cannot be updated: write KEY=VALUE with one of {', '.join(_KEYS)}"
            )
        if found[2] and key != "TimeLimit":
            raise InvalidInput(f"only TimeLimit can be added to: write {key}=VALUE")
        given[key] = found[2] + found[3]
    return given


def _update(job: Job, stages: Sequence[StageStatus], given: Mapping[str, str]) -> None:
    stage = max(stages, key=lambda stage: stage.cores, default=None)
    if stage is None:
        raise Refused(f"job {job.id} has no tasks yet")
    cores, begin = _cores(given, stage), given.get("StartTime")
    memory = values.parse_memory(given["MinMemoryNode"]) if "MinMemoryNode" in given else None
    if "MinMemoryCPU" in given:
        memory = round(values.parse_memory(given["MinMemoryCPU"]) * (cores or stage.cores))
    job.update(
        name=given.get("JobName"),
        queue=given.get("Partition"),
        begin=begin and datetime.fromtimestamp(parse_slurm_begin(begin, time.time()), UTC),
        cores=cores,
        memory=memory,
        time_limit=_time_limit(given["TimeLimit"], stages) if "TimeLimit" in given else None,
    )


def _cores(given: Mapping[str, str], stage: StageStatus) -> int | None:
    """On each of its nodes."""
    counts = {key: values.parse_count(given[key]) for key in given if "CPUs" in key}
    cores = max(-(-counts.get("NumCPUs", 0) // stage.nodes), counts.get("MinCPUsNode", 0))
    if counts and not cores:
        raise InvalidInput("give NumCPUs too: a job's CPUsPerTask follows from that")
    return cores or None


def _time_limit(text: str, stages: Sequence[StageStatus]) -> float | str:
    if not text.startswith(("+", "-")):
        return values.parse_time_limit(text) or "none"
    limits = {stage.time_limit_seconds for stage in stages}
    if len(limits) > 1 or not (old := limits.pop()):
        raise Refused("the job has no single time limit to add to: give the whole TimeLimit")
    change = values.parse_time_limit(text[1:]) or 0
    return max(old + change if text[0] == "+" else old - change, 0)
