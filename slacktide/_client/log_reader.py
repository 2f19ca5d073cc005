"""Reads the output of one task, through all of its attempts."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slacktide._rpc.connection import Connection
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.results import LogChunk

# Asked to undo the last so many bytes of standard output, it says whether it could.
TakeBack = Callable[[int], bool]

_BLOCK_BYTES = 2**20
_FILE_LINES = 20
_FIRST_PAGE, _LEAST_PAGE = 250, 16
# A reader who has caught up lets tasks end for this long, or it would take their cores.
_GATHER_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Reading:
    """A reading is what all the logs of one call share."""

    connection: Connection
    job: int
    # How long an outage of the server is ridden out.
    patience: float
    # 0 follows each task from attempt to attempt.
    attempt: int = 0
    # The job's tasks wait for this reader.
    streaming: bool = False
    take_back: TakeBack | None = None

    def tasks(self, request: pb.ListTasksRequest) -> Iterator[pb.Task]:
        if request.whole_logs:
            request.page_size, request.streaming = _FIRST_PAGE, self.streaming
        for page in self.connection.pages(
            JobsStub, lambda jobs: jobs.ListTasks, request, patience=self.patience
        ):
            next_at = time.monotonic() + _GATHER_SECONDS
            yield from page.tasks
            if request.whole_logs and page.next_page_token and page.tasks:
                # The server reads a whole page, however soon it must then end it.
                request.page_size = max(2 * len(page.tasks), request.page_size // 2, _LEAST_PAGE)
                if request.stop_at_unended and not page.tasks[-1].HasField("ended_at"):
                    self._await_end(next_at - time.monotonic())

    def _await_end(self, seconds: float) -> None:
        if seconds > 0:
            request = pb.GetJobRequest(job=self.job, wait_seconds=seconds)
            self.connection.call(
                JobsStub, lambda jobs: jobs.GetJob, request, patience=self.patience
            )


class OneAttempt:
    """Passes on standard output so that it adds up to one attempt's, if that can be done.

    A task that starts over mostly writes the same again. So the new output is compared with what
    has been passed on, by a digest of each block, and only what follows is passed on.
    """

    def __init__(self) -> None:
        self.size = 0
        # What was passed on holds the output of attempts that disagree.
        self.mixed = False
        self._digests: list[bytes] = []
        self._last_block = bytearray()
        # While an attempt repeats: how many blocks have matched, and what it has of the next.
        self._matched: int | None = None
        self._held = bytearray()

    def start_over(self) -> None:
        self._matched, self._held = (0 if self.size else None), bytearray()

    def take(self, data: bytes) -> bytes:
        if self._matched is None:
            return self._pass_on(data)
        held = self._held
        held += data
        while self._matched < len(self._digests):
            if len(held) < _BLOCK_BYTES:
                return b""
            if _digest(held[:_BLOCK_BYTES]) != self._digests[self._matched]:
                return self.give_up()
            del held[:_BLOCK_BYTES]
            self._matched += 1
        if held.startswith(self._last_block):
            self._matched = None
            return self._pass_on(bytes(held[len(self._last_block) :]))
        return b"" if self._last_block.startswith(held) else self.give_up()

    def give_up(self) -> bytes:
        """The attempt differs, or has ended short. Returns what was held back."""
        if self._matched is None:
            return b""
        self.mixed, self._matched = True, None
        return self._pass_on(bytes(self._held))

    def _pass_on(self, data: bytes) -> bytes:
        self.size += len(data)
        self._last_block += data
        while len(self._last_block) >= _BLOCK_BYTES:
            self._digests.append(_digest(self._last_block[:_BLOCK_BYTES]))
            del self._last_block[:_BLOCK_BYTES]
        return data


class LogReader:
    """`fetch` gets each reply from the server, and `chunk_of` takes them in the same order."""

    def __init__(self, reading: Reading, task: pb.Task) -> None:
        self.request = pb.ReadLogRequest(
            job=reading.job,
            stage=task.stage,
            index=task.index,
            attempt=reading.attempt,
            streaming=reading.streaming,
        )
        self.fetched_all = False
        # As the last reply had it.
        self.task = task
        self._reading = reading
        self._stdout = OneAttempt()
        self._attempt = 0
        self._starts_over = False
        self._last_note = ""
        self._lost = ""
        self._unreachable = ""

    @property
    def fault(self) -> str:
        """Why the chunks so far are not the whole output of one attempt. Empty if they are."""
        if self._stdout.mixed:
            return (
                "it started over and wrote something else, so this is a mix of attempts; "
                f"`slacktide logs {self._reading.job}` reads the last one alone"
            )
        return self._lost or self._unreachable

    def fetch(self, wait_seconds: float, *, file_ends: bool = False) -> pb.ReadLogResponse:
        request, reading = self.request, self._reading
        request.wait_seconds, request.file_ends = wait_seconds, file_ends
        reply = reading.connection.call(
            JobsStub, lambda jobs: jobs.ReadLog, request, patience=reading.patience
        )
        request.cursor.CopyFrom(reply.cursor)
        self.fetched_all, self.task = reply.complete, reply.task
        return reply

    def chunk_of(self, reply: pb.ReadLogResponse) -> LogChunk | None:
        """None if the reply has no news."""
        notes = []
        attempt = reply.cursor.attempt
        if attempt != self._attempt:
            if 0 < self._attempt < attempt:
                notes.append(f"the task has started again, as attempt {attempt}")
            self._attempt, self._starts_over, self._lost = attempt, True, ""
        # Not before there is something in its place, since a node may yet decline the attempt.
        if self._starts_over and (reply.stdout or reply.complete):
            self._start_over()
        stdout = self._stdout.take(reply.stdout)
        if reply.complete:
            stdout += self._stdout.give_up()
        if reply.note and (reply.lost or reply.note != self._last_note):
            notes.append(reply.note)
        self._last_note = reply.note
        self._lost = self._lost or (reply.note if reply.lost else "")
        self._unreachable = reply.note if reply.node_is_silent else ""
        notes += map(_describe_file, reply.files)
        if not (stdout or reply.stderr or notes):
            return None
        return LogChunk(
            stage=self.request.stage,
            index=self.request.index,
            attempt=attempt,
            stdout=stdout,
            stderr=reply.stderr,
            note="\n".join(notes) or None,
        )

    def _start_over(self) -> None:
        self._starts_over, take_back = False, self._reading.take_back
        if self._stdout.size and take_back and take_back(self._stdout.size):
            self._stdout = OneAttempt()
        else:
            self._stdout.start_over()


def whole_chunks(task: pb.Task) -> Iterator[LogChunk]:
    """The output of a task that was listed with its whole log."""
    stdout, stderr = task.whole_log.stdout, task.whole_log.stderr
    if stdout or stderr:
        yield LogChunk(
            stage=task.stage,
            index=task.index,
            attempt=task.attempts,
            stdout=stdout,
            stderr=stderr,
            note=None,
        )


def _digest(block: bytearray) -> bytes:
    # Most output is shorter than a block, and is spared this import.
    import hashlib

    return hashlib.sha256(block).digest()[:16]


def _describe_file(file: pb.OutputFile) -> str:
    what = {(True, False): "standard output", (False, True): "standard error"}
    where = f"{what.get((file.stdout, file.stderr), 'output')} goes to {file.path!r} on {file.node}"
    if file.trouble:
        return f"{where}, which cannot be read: {file.trouble}"
    lines = file.end.decode(errors="replace").splitlines()[-_FILE_LINES:]
    return "\n    ".join([f"{where}, which {'ends:' if lines else 'is empty'}", *lines])
