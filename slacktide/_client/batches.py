"""Submits and awaits many jobs, in few calls."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice

from slacktide._client.job import WAIT_SECONDS, Job
from slacktide._formats.job_rules import MAX_JOB_BYTES
from slacktide._formats.names import MAX_NAME
from slacktide._formats.units import counted, format_size
from slacktide._rpc import replies
from slacktide._rpc.connection import OUTAGE_SECONDS, Connection, NoAnswer
from slacktide._rpc.specs import job_to_wire
from slacktide._submit import values
from slacktide._submit.options import ALL_OPTIONS, read_options
from slacktide._submit.prepare import Submission, Work, prepare_each
from slacktide._submit.upload import bytes_to_send, send_files
from slacktide.api.v1 import jobs_pb2
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import InvalidInput, PartlySubmitted, SlacktideError, Unreachable
from slacktide.results import DryRun, JobStatus
from slacktide.spec import JobSpec

MAX_JOBS_AT_ONCE = 100_000
_MAX_KEY = MAX_NAME - len(f"/{MAX_JOBS_AT_ONCE}")
# About what a server gets through in one call. What it leaves has to be sent again.
_BATCH_JOBS = 200
# Half of what a server takes, which leaves room for the framing.
_BATCH_BYTES = 2**19


def submit_one(connection: Connection, submission: Submission) -> Job:
    request = _request(send_files(connection, submission.spec), submission.request_id)
    reply = connection.call(JobsStub, lambda jobs: jobs.Submit, request)
    return _job_of(connection, submission, reply)


def dry_run(connection: Connection, submission: Submission) -> DryRun:
    job = _request(submission.spec, submission.request_id)
    request = jobs_pb2.DryRunRequest(job=job, file_bytes=bytes_to_send(submission.spec))
    reply = connection.call(JobsStub, lambda jobs: jobs.DryRun, request)
    warnings = (*submission.warnings, *reply.warnings)
    return DryRun(queue=reply.queue, tasks=reply.tasks, warnings=warnings)


def _request(spec: JobSpec, request_id: str) -> jobs_pb2.SubmitRequest:
    request = jobs_pb2.SubmitRequest(spec=job_to_wire(spec), request_id=request_id)
    if request.ByteSize() > MAX_JOB_BYTES:
        raise InvalidInput(f"the job is above the limit of {format_size(MAX_JOB_BYTES)}: split it")
    return request


def _job_of(connection: Connection, submission: Submission, reply: jobs_pb2.SubmitResponse) -> Job:
    warnings = (*submission.warnings, *reply.warnings)
    return Job(connection, reply.job, warnings, streamed=submission.spec.streamed)


def submit_many(
    connection: Connection, works: Iterable[Work], options: Mapping[str, object]
) -> list[Job]:
    key = values.text(options.get("request_id") or os.urandom(16).hex())
    submissions = _prepared(works, options, key)
    jobs: list[Job] = []
    try:
        for (env, has_files), alike in groupby(submissions, _kind):
            if has_files:
                for submission in alike:
                    jobs.append(submit_one(connection, submission))
            else:
                for batch in _submit_alike(connection, list(alike), env):
                    jobs += batch
    except SlacktideError as error:
        unsure = isinstance(error, NoAnswer)
        if not (jobs or unsure):
            raise
        rest = "Some of the rest may have been" if unsure else "None of the rest was"
        raise PartlySubmitted(
            f"stopped after {len(jobs):,} of {counted(len(submissions), 'job')}: {error}\n"
            f"{rest} recorded. To go on, repeat the call with request_id={key!r}",
            (job.id for job in jobs),
            key,
        ) from error
    return jobs


def statuses(connection: Connection, ids: Sequence[int]) -> list[JobStatus]:
    found: list[JobStatus] = []
    while batch := ids[len(found) : len(found) + _BATCH_JOBS]:
        found += map(replies.job_status, _get(connection, batch, 0, OUTAGE_SECONDS))
    return found


def wait_all(connection: Connection, ids: Sequence[int], timeout: float | None) -> list[JobStatus]:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    ended: dict[int, JobStatus] = {}
    waiting = deque(dict.fromkeys(ids))
    while waiting:
        left = max(deadline - time.monotonic(), 0)
        # Only a server that has answered is waited for, so get a first answer at once.
        seconds = min(left, WAIT_SECONDS) if connection.has_answered else 0
        try:
            jobs = _get(connection, islice(waiting, _BATCH_JOBS), seconds, math.inf, deadline)
        except Unreachable as error:
            if not connection.has_answered:
                raise
            raise TimeoutError(f"no word of job {waiting[0]} after {timeout:g} s") from error
        for job in jobs:
            waiting.popleft()
            if job.HasField("ended_at"):
                ended[job.id] = replies.job_status(job)
            elif time.monotonic() >= deadline:
                raise TimeoutError(f"job {job.id} has not ended after {timeout:g} s")
            else:
                waiting.append(job.id)
    return [ended[job] for job in ids]


def _get(
    connection: Connection,
    ids: Iterable[int],
    seconds: float,
    patience: float,
    deadline: float = math.inf,
) -> Sequence[jobs_pb2.Job]:
    request = jobs_pb2.GetJobsRequest(jobs=ids, wait_seconds=seconds)
    return connection.call(
        JobsStub, lambda jobs: jobs.GetJobs, request, patience=patience, deadline=deadline
    ).jobs


def _prepared(works: Iterable[Work], options: Mapping[str, object], key: str) -> list[Submission]:
    """All are checked before any is sent."""
    if isinstance(works, str | bytes) or not isinstance(works, Iterable):
        raise InvalidInput("give a list of commands, each of them a list of arguments")
    if options.get("shell") is not None:
        raise InvalidInput("shell is one command: list each line as ['bash', '-c', line]")
    if len(key) > _MAX_KEY:
        raise InvalidInput(f"a request id for many jobs may have at most {_MAX_KEY} characters")
    listed = list(islice(works, MAX_JOBS_AT_ONCE + 1))
    if len(listed) > MAX_JOBS_AT_ONCE:
        raise InvalidInput(
            f"one call takes at most {MAX_JOBS_AT_ONCE:,} jobs: make several, or use an array"
        )
    settings, submissions = read_options(options, ALL_OPTIONS), list[Submission]()
    try:
        for submission in prepare_each(listed, settings, key):
            submissions.append(submission)
    except InvalidInput as error:
        raise InvalidInput(f"commands[{len(submissions)}]: {error}") from None
    return submissions


def _kind(submission: Submission) -> tuple[Mapping[str, str], bool]:
    return submission.spec.env, any(stage.files for stage in submission.spec.stages)


def _submit_alike(
    connection: Connection, submissions: Sequence[Submission], env: Mapping[str, str]
) -> Iterator[list[Job]]:
    """Their environment, which is most of a small job, travels once in each call."""
    done, most = 0, _BATCH_JOBS
    unsent: list[jobs_pb2.SubmitRequest] = []
    while done < len(submissions):
        # Made as they are needed, so that the first jobs already run meanwhile.
        unsent += (
            jobs_pb2.SubmitRequest(
                spec=job_to_wire(s.spec, with_env=False), request_id=s.request_id
            )
            for s in submissions[done + len(unsent) : done + most]
        )
        request = _batch(unsent[:most], env)
        if request.jobs:
            answers = connection.call(JobsStub, lambda jobs: jobs.SubmitMany, request).jobs
            made = [
                _job_of(connection, submissions[place], reply)
                for place, reply in enumerate(answers, done)
            ]
        else:
            made = [submit_one(connection, submissions[done])]
        done, most = done + len(made), _next_size(len(made))
        del unsent[: len(made)]
        yield made


def _next_size(taken: int) -> int:
    """A slow or busy server takes fewer, and each that it leaves costs both ends again."""
    return min(taken + taken // 2 + 10, _BATCH_JOBS)


def _batch(
    messages: Iterable[jobs_pb2.SubmitRequest], env: Mapping[str, str]
) -> jobs_pb2.SubmitManyRequest:
    """As many as fit, which may be none."""
    request = jobs_pb2.SubmitManyRequest(env=env)
    size = request.ByteSize()
    for message in messages:
        if (size := size + message.ByteSize()) > _BATCH_BYTES:
            break
        request.jobs.append(message)
    return request
