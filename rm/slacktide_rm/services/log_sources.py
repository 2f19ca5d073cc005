"""An attempt's log is on its node, in the store once it has ended, and its tail in the journal."""

from typing import NamedTuple

from slacktide.api.v1 import agents_pb2 as pb
from slacktide.spec import TaskState
from slacktide_jobmanager.records import EarlierAttempt, Task
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.agents import AgentsService
from slacktide_rm.store.stored_logs import StoredLogs

# The room in a run's offsets for an attempt of unknown size, so that no reader's cursor is past it.
_UNKNOWN_BYTES = 2**40


class Log(NamedTuple):
    """This is what the journal knows of one attempt's output. Pairs are stdout and stderr."""

    attempt: int
    node: str
    # It gets no more output. Only then are the sizes and tails known, and not if the node was lost.
    over: bool
    sizes: tuple[int, int]
    tails: tuple[bytes, bytes] = (b"", b"")
    end_is_lost: bool = False
    # Where it begins in the output that is being read, which may be that of a whole run.
    starts: tuple[int, int] = (0, 0)

    def is_beyond_tails(self, offsets: tuple[int, int]) -> bool:
        streams = zip(self.sizes, self.tails, offsets, strict=True)
        return any(offset < size - len(tail) for size, tail, offset in streams)


class LogSources(NamedTuple):
    """These are the places to ask for more than a log's tails."""

    runtime: Runtime
    agents: AgentsService
    stored: StoredLogs

    def may_come(self, log: Log) -> bool:
        """Whether it is worth waiting for a log that nobody has given."""
        member = self.runtime.cluster.members.by_name.get(log.node)
        return bool(member and member.node) or self.stored.are_coming(log.node, log.attempt)

    async def read(self, log: Log, offsets: tuple[int, int], streaming: bool) -> pb.LogData | None:
        """None if its node is away and the store lacks it."""
        query = pb.LogQuery(
            attempt=log.attempt,
            stdout_offset=offsets[0],
            stderr_offset=offsets[1],
            streaming=streaming,
        )
        data = await self.agents.read_log(log.node, query)
        if log.over and not (data and (data.stdout or data.stderr)):
            return await self.stored.read(log.attempt, offsets) or data
        return data


def latest_log(task: Task) -> Log | None:
    attempt = task.attempt
    lost = task.state.ended and task.end_is_lost
    if attempt is None or (attempt.started_at is None and not lost):
        return None
    return Log(
        attempt.id,
        attempt.node,
        task.state.ended or task.state is TaskState.PENDING,
        (attempt.stdout_bytes, attempt.stderr_bytes),
        (attempt.stdout_tail, attempt.stderr_tail),
        end_is_lost=lost,
    )


def log_of(task: Task, number: int) -> Log | None:
    if number == task.attempts:
        return latest_log(task)
    return next((_earlier_log(each) for each in task.earlier if each.number == number), None)


def latest_run(task: Task) -> tuple[int, list[Log]]:
    """The number of the run's first attempt, and the logs that make its output, in order."""
    first, logs = task.attempts, list(filter(None, [latest_log(task)]))
    goes_on = task.attempt is not None and task.attempt.goes_on
    for each in reversed(task.earlier):
        if not goes_on:
            break
        first, goes_on = each.number, each.goes_on
        logs.append(_earlier_log(each))
    logs.reverse()
    for place, before in enumerate(logs[:-1]):
        out, err = logs[place].starts
        sizes = (_UNKNOWN_BYTES, _UNKNOWN_BYTES) if before.end_is_lost else before.sizes
        logs[place + 1] = logs[place + 1]._replace(starts=(out + sizes[0], err + sizes[1]))
    return first, logs


def _earlier_log(attempt: EarlierAttempt) -> Log:
    """The journal has no tails of these."""
    sizes = attempt.stdout_bytes, attempt.stderr_bytes
    return Log(attempt.id, attempt.node, True, sizes, end_is_lost=attempt.end_is_lost)
