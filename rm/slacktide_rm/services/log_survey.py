"""This module finds out how much can still be read of the logs of a page of tasks."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide_jobmanager.records import Task
from slacktide_rm.services.log_sources import Log, LogSources, latest_run

# A listing must not wait long for a node that has stopped answering.
_PATIENCE_SECONDS = 2.0
_NOTHING = agents_pb2.LogSurvey(kept_bytes=(0, 0), end=(0, 0))


async def survey_logs(
    sources: LogSources, tasks: Iterable[tuple[pb.Task, Task]], *, streaming: bool
) -> None:
    """Fills in the messages. Those of a silent node's tasks are left as they are."""
    runs = [(message, latest_run(task)[1]) for message, task in tasks]
    by_node: defaultdict[str, list[Log]] = defaultdict(list)
    for log in (log for _, logs in runs for log in logs):
        if not log.over or log.is_beyond_tails((0, 0)):
            by_node[log.node].append(log)
    # None where nobody knows yet.
    found: dict[int, agents_pb2.LogSurvey | None] = {}

    async def ask(node: str, logs: list[Log]) -> None:
        query = agents_pb2.LogQuery(survey=[log.attempt for log in logs], streaming=streaming)
        data = await sources.agents.read_log(node, query, _PATIENCE_SECONDS)
        surveys = {each.attempt: each for each in data.surveys} if data else {}
        for log in logs:
            survey = surveys.get(log.attempt)
            if log.over and not (survey and any(survey.kept_bytes)):
                found[log.attempt] = None
                if time.monotonic() > give_up_at:
                    continue
                survey = await sources.stored.survey(log.attempt) or survey
            found[log.attempt] = survey or (None if sources.may_come(log) else _NOTHING)

    give_up_at = time.monotonic() + 2 * _PATIENCE_SECONDS
    await asyncio.gather(*(ask(node, logs) for node, logs in by_node.items()))
    for message, logs in runs:
        missing = 0
        for log in logs:
            if survey := found.get(log.attempt):
                missing += _missing_bytes(log, survey)
                message.may_wait_for_reader = survey.may_wait
            elif log.attempt in found or log.end_is_lost:
                break
        else:
            message.log_missing_bytes = min(missing, 2**63)


def _missing_bytes(log: Log, survey: agents_pb2.LogSurvey) -> int:
    streams = zip(log.sizes, log.tails, survey.kept_bytes, survey.end, strict=False)
    missing = sum(max(end, size - len(tail)) - kept for size, tail, kept, end in streams)
    return max(missing, 0)
