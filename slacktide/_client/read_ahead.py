"""Looks after the tasks of a streamed job while its reader is busy with one of them.

Output comes task after task. The others must not take their reader for dead meanwhile, nor stand
still on cores that the one being read may need, so what they write goes to a temporary file.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import IO

from slacktide._client.log_reader import LogReader, Reading
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import SlacktideError

LOOK_SECONDS = 2.0
_HEARTBEAT_SECONDS = 60.0
_PLACED = (pb.TASK_STATE_RUNNING, pb.TASK_STATE_SUSPENDED)


class ReadAhead:
    def __init__(self, reading: Reading, picked: pb.TaskFilter) -> None:
        self._reading = reading
        self._picked = picked
        # For each task that was read ahead, its reader and where its replies are in the file.
        self._ahead: dict[tuple[str, int], tuple[LogReader, deque[tuple[int, int]]]] = {}
        self._file: IO[bytes] | None = None
        self._look_at = time.monotonic() + LOOK_SECONDS
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._file:
            self._file.close()

    def has(self, task: pb.Task) -> bool:
        return (task.stage, task.index) in self._ahead

    def take(self, task: pb.Task) -> tuple[LogReader, Iterator[pb.ReadLogResponse]]:
        """The task's reader, and the replies that it has fetched already."""
        key = task.stage, task.index
        reader, places = self._ahead.pop(key) if key in self._ahead else self._begin(task)
        return reader, self._replies(places)

    def look(self, current: LogReader) -> None:
        """Call this when `current` has nothing to read."""
        if time.monotonic() < self._look_at:
            return
        for task in self._placed():
            key = task.stage, task.index
            if task.may_wait_for_reader and key != (current.request.stage, current.request.index):
                self._ahead[key] = self._ahead.get(key) or self._begin(task)
                self._drain(*self._ahead[key])
        self._look_at = time.monotonic() + LOOK_SECONDS

    def _begin(self, task: pb.Task) -> tuple[LogReader, deque[tuple[int, int]]]:
        return LogReader(self._reading, task), deque()

    def _drain(self, reader: LogReader, places: deque[tuple[int, int]]) -> None:
        import tempfile

        self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        until = time.monotonic() + LOOK_SECONDS
        while not reader.fetched_all and time.monotonic() < until:
            reply = reader.fetch(0)
            places.append((file.seek(0, 2), file.write(reply.SerializeToString())))
            if not (reply.stdout or reply.stderr):
                return

    def _replies(self, places: deque[tuple[int, int]]) -> Iterator[pb.ReadLogResponse]:
        if not (places and (file := self._file)):
            return
        for start, size in places:
            file.seek(start)
            yield pb.ReadLogResponse.FromString(file.read(size))
        if not self._ahead:
            file.truncate(0)

    def _placed(self) -> Iterator[pb.Task]:
        request = pb.ListTasksRequest(
            job=self._reading.job,
            filter=self._picked,
            states=_PLACED,
            check_logs=True,
            streaming=True,
        )
        return self._reading.tasks(request)

    def _beat(self) -> None:
        """The caller may be blocked for hours, as by a pager that nobody scrolls."""
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(SlacktideError):
                deque(self._placed(), maxlen=0)
