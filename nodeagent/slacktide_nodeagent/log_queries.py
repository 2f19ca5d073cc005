"""This module answers the server's questions about tasks' output."""

import asyncio
from collections import deque
from collections.abc import Callable

from slacktide.api.v1 import agents_pb2 as pb
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Accounts
from slacktide_nodeagent.file_readers import FileReaders
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.logs import WINDOW_BYTES, Logs

_MAX_WAITING = 10_000
_FILE_SECONDS = 3.0


class LogQueries:
    """This is the queue of questions. A log is read only when its answer can be sent."""

    def __init__(
        self, logs: Logs, keeper: KeeperLink, accounts: Accounts, wake: Callable[[], None]
    ) -> None:
        self._logs = logs
        self._keeper = keeper
        self._files = FileReaders(accounts)
        self._wake = wake
        self._waiting: deque[pb.LogQuery | pb.LogData] = deque(maxlen=_MAX_WAITING)
        self._reading_files: set[asyncio.Task[None]] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def clear(self) -> None:
        self._waiting.clear()
        for task in self._reading_files:
            task.cancel()

    def take(self, query: pb.LogQuery) -> None:
        if query.file:
            self._reading_files.add(task := asyncio.create_task(self._answer_file(query)))
            task.add_done_callback(self._reading_files.discard)
            return
        if query.streaming and query.attempt:
            offsets = [query.stdout_offset, query.stderr_offset]
            self._keeper.queue(protocol.Read(str(query.attempt), offsets, WINDOW_BYTES))
        elif query.streaming:
            for attempt in query.survey:
                self._keeper.queue(protocol.Read(str(attempt), [0, 0], 0))
        self._waiting.append(query)

    def next_answer(self) -> pb.LogData:
        query = self._waiting.popleft()
        if isinstance(query, pb.LogData):
            return query
        answer = pb.LogData(query=query.query)
        if query.attempt:
            offsets = query.stdout_offset, query.stderr_offset
            out, err = self._logs.read(query.attempt, offsets, streaming=query.streaming)
            answer.stdout_skipped, answer.stdout = out
            answer.stderr_skipped, answer.stderr = err
        for attempt in query.survey:
            survey = answer.surveys.add(attempt=attempt)
            survey.may_wait = query.streaming and self._logs.may_wait_for_reader(attempt)
            for pieces in self._logs.pieces(attempt):
                survey.kept_bytes.append(sum(piece.end - piece.start for piece in pieces))
                survey.end.append(pieces[-1].end if pieces else 0)
        return answer

    async def _answer_file(self, query: pb.LogQuery) -> None:
        answer = pb.LogData(query=query.query)
        try:
            async with asyncio.timeout(_FILE_SECONDS):
                answer.stdout, answer.trouble = await self._files.end_of(query.file, query.user)
        except TimeoutError:
            answer.trouble = "its file system does not answer"
        except (Refused, OSError) as error:
            answer.trouble = str(error)
        self._waiting.append(answer)
        self._wake()
