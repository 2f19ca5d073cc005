"""Asks nodes how much they still have of the logs of a page of tasks."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide_jobmanager.records import Task
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.agents import AgentsService
from slacktide_rm.services.logs import Log, latest_log, may_be_back

# A listing must not wait long for a node that has stopped answering.
_PATIENCE_SECONDS = 2.0
_NOTHING = agents_pb2.LogSurvey(kept_bytes=(0, 0), end=(0, 0))


async def survey_logs(
    runtime: Runtime,
    agents: AgentsService,
    tasks: Iterable[tuple[pb.Task, Task]],
    *,
    streaming: bool,
) -> None:
    """Fills in the messages. Those of a silent node's tasks are left as they are."""
    by_node: defaultdict[str, list[tuple[pb.Task, Log]]] = defaultdict(list)
    for message, task in tasks:
        log = latest_log(task)
        if log and (not log.over or log.is_beyond_tails((0, 0))):
            by_node[log.node].append((message, log))
        elif not (log and log.end_is_lost):
            message.log_missing_bytes = 0

    async def ask(node: str, logs: list[tuple[pb.Task, Log]]) -> None:
        query = agents_pb2.LogQuery(survey=[log.attempt for _, log in logs], streaming=streaming)
        data = await agents.read_log(node, query, _PATIENCE_SECONDS)
        surveys = {each.attempt: each for each in data.surveys} if data else {}
        otherwise = None if may_be_back(runtime, node) else _NOTHING
        for message, log in logs:
            if survey := surveys.get(log.attempt, otherwise):
                message.log_missing_bytes = _missing_bytes(log, survey)
                message.may_wait_for_reader = survey.may_wait

    await asyncio.gather(*(ask(node, logs) for node, logs in by_node.items()))


def _missing_bytes(log: Log, survey: agents_pb2.LogSurvey) -> int:
    streams = zip(log.sizes, log.tails, survey.kept_bytes, survey.end, strict=False)
    missing = sum(max(end, size - len(tail)) - kept for size, tail, kept, end in streams)
    return min(max(missing, 0), 2**63)
