"""Runs a pool's threads: one drives it, one reads the job's stream, and one reads each line."""

import contextlib
import functools
import logging
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from slacktide._executor import messages
from slacktide._executor.calls import Call
from slacktide._executor.messages import Kind, Message
from slacktide._executor.pool import ACKNOWLEDGE_SECONDS, Batch, Key, WorkerPool
from slacktide._executor.stream import ManagerStream
from slacktide._rpc import replies
from slacktide._rpc.connection import Connection
from slacktide._rpc.relay import WorkerLine
from slacktide._rpc.specs import stage_to_wire
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.api.v1.jobs_pb2 import CancelRequest, TaskFilter
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import NotFound, Refused, SlacktideError, Unreachable
from slacktide.spec import StageSpec

_TICK_SECONDS = 0.2
# For workers to exit by themselves at the end, and then for the server to end the job.
_FAREWELL_SECONDS = 5.0
_LAST_WORDS = 2_000

log = logging.getLogger("slacktide")


class _WorkerLine(WorkerLine):
    def __init__(self, connection: Connection, caller: pb.Caller, driver: "Driver") -> None:
        super().__init__(connection, caller)
        self.key, self.attempt = (caller.stage, caller.index), caller.attempt
        self._driver = driver

    def call(self, batch: Batch) -> None:
        self.send(lambda: self._pickled(batch))

    def _pickled(self, batch: Batch) -> bytes:
        driver = self._driver
        with batch.packing:
            if batch.content is None:
                batch.content, errors, left_out = messages.pack_batch(batch.works)
                if left_out:
                    driver.post(driver.pool.handed_back, self.key, left_out)
                for ticket, error in errors.items():
                    driver.post(driver.settle, self.key, ticket, None, None, error)
            return batch.content

    def acknowledge(self) -> None:
        self.send(messages.pack(Kind.FORGET))

    def stop(self) -> None:
        self.send(messages.pack(Kind.STOP))


class Driver:
    """A driver joins a pool to its job and its workers' lines, and runs it on one thread."""

    def __init__(
        self,
        connection: Connection,
        stream: ManagerStream,
        worker: StageSpec,
        set_up: bytes,
        max_workers: int,
    ) -> None:
        self.job = stream.job
        self.pool = WorkerPool(self, self.job.id, max_workers, sends_ahead=not worker.at_most_once)
        self._connection, self._stream = connection, stream
        self._worker, self._set_up = worker, set_up
        self._work = queue.SimpleQueue[Callable[[], object]]()
        self._closing = self._job_has_ended = False
        self._farewell: pb.ManagerMessage | None = None
        self._process = os.getpid()
        self._warnings: set[str] = set()
        self.done = threading.Event()
        self._accepting = threading.Lock()
        self._accepted: list[Call] = []
        # Not a daemon, so that a program that never shuts down still gets its calls done.
        self.thread = threading.Thread(target=self._drive, name=f"slacktide-job-{self.job.id}")
        self.thread.start()
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def is_forked_copy(self) -> bool:
        """A forked child has none of the threads."""
        return os.getpid() != self._process

    def post(self, action: Callable[..., object], *arguments: object) -> None:
        """The only way in from another thread."""
        self._work.put(functools.partial(action, *arguments))

    def accept(self, call: Call) -> None:
        def withdraw(future: Future[object]) -> None:
            if future.cancelled():
                self.post(self.pool.withdraw, number)

        if self.is_forked_copy:
            raise RuntimeError("an Executor works only in the process that made it, not in a fork")
        number = call.number
        call.future.add_done_callback(withdraw)
        with self._accepting:
            if self.pool.broken:
                raise BrokenProcessPool(*self.pool.broken.args) from self.pool.broken.__cause__
            if self._closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._accepted.append(call)
            if len(self._accepted) == 1:
                self.post(self._take_calls)

    def close(self) -> None:
        """Ends the job once the calls so far are done."""
        self._closing = True
        self.post(self._take_calls)

    def interrupt(self) -> None:
        self.post(self._break, "it was interrupted", None)

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("warning: executor, job %d: %s", self.job.id, warning)

    def settle(
        self, key: Key, ticket: int, took: float | None, value: object, error: BaseException | None
    ) -> None:
        if future := self.pool.answered(key, ticket, took, time.monotonic()):
            future.set_exception(error) if error is not None else future.set_result(value)

    def ask(self, stage: str, workers: int) -> None:
        spec = replace(self._worker, command=(), name=stage, array=f"1-{workers}")
        self._stream.say(pb.ManagerMessage(ask=stage_to_wire(spec)))

    def cancel(self, stage: str, indices: Sequence[int]) -> None:
        """Waits for no absent server, since the pool would be deaf to Ctrl-C meanwhile."""
        tasks = TaskFilter(stage=stage, tasks=",".join(map(str, indices)))
        request = CancelRequest(job=self.job.id, filter=tasks)
        with contextlib.suppress(NotFound, Refused):
            self._connection.call(JobsStub, lambda jobs: jobs.Cancel, request, patience=0)

    def last_words(self, key: Key) -> str:
        said = b""
        # A log that was cut raises only after what there is of it.
        with contextlib.suppress(SlacktideError):
            for chunk in self.job.logs(stage=key[0], task=key[1]):
                said = (said + chunk.stderr)[-_LAST_WORDS:]
        return said.decode(errors="replace")

    def _drive(self) -> None:
        try:
            while not self._is_over():
                owes = self.pool.owes_acknowledgements
                self._take_work(ACKNOWLEDGE_SECONDS if owes else _TICK_SECONDS)
                self.pool.balance(time.monotonic())
            self._wind_up()
        except BaseException as error:
            self._break(f"the executor failed: {error}", error)
            self._take_calls()
        finally:
            self._connection.close()
            self.done.set()

    def _is_over(self) -> bool:
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting and _ended_by_ctrl_c():
            self.interrupt()
        with self._accepting:
            if is_exiting:
                self._closing = True
            is_done = self._closing and not (self._accepted or self.pool.has_calls)
        return is_done or bool(self.pool.broken)

    def _take_calls(self) -> None:
        with self._accepting:
            calls, self._accepted = self._accepted, []
        for call in calls:
            self.pool.add(call)

    def _take_work(self, patience: float = _TICK_SECONDS) -> None:
        with contextlib.suppress(queue.Empty):
            self._work.get(timeout=patience)()
        for _ in range(self._work.qsize()):
            self._work.get()()

    def _wind_up(self) -> None:
        # These were accepted as the pool broke.
        self._take_calls()
        self.pool.stop_workers()
        self._wait_while(lambda: self.pool.has_live_workers)
        self._farewell = pb.ManagerMessage(finish=pb.Finish(succeeded=not self.pool.broken))
        self._stream.say(self._farewell)
        self._wait_while(lambda: True)

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while not self._job_has_ended and time.monotonic() < deadline and condition():
            self._take_work()

    def _follow(self) -> None:
        try:
            for event in self._stream.events():
                self.post(self._hear, event)
            self.post(self._lose_job, f"job {self.job.id} has ended, and its workers too", None)
        except SlacktideError as error:
            with contextlib.suppress(SlacktideError):
                self.job.cancel()
            self.post(self._lose_job, str(error), error)

    def _hear(self, event: pb.ManagerEvent) -> None:
        match event.WhichOneof("body"):
            case "opened":
                self._catch_up()
            case "grant":
                self._use(event.grant)
            case "changed" | "ended" as kind:
                self.pool.observe(replies.task_status(getattr(event, kind)))
            case "warning":
                self.warn(event.warning)
            case "calling":
                threading.Thread(target=self._listen, args=[event.calling], daemon=True).start()

    def _catch_up(self) -> None:
        """If the server goes away again meanwhile, another `opened` follows."""
        if self._farewell:
            self._stream.say(self._farewell)
        for stage in self.pool.reattached():
            with contextlib.suppress(NotFound, Unreachable):
                for task in self.job.tasks(stage=stage):
                    self.pool.observe(task)

    def _use(self, grant: pb.Grant) -> None:
        if self.pool.wants((grant.stage, grant.index), time.monotonic()):
            launch = pb.GrantLaunch(grant=grant.id, command=self._worker.command)
            self._stream.say(pb.ManagerMessage(launch=launch))
        else:
            self._stream.say(pb.ManagerMessage(release=grant.id))

    def _listen(self, caller: pb.Caller) -> None:
        """A worker whose line breaks dials again."""
        line = _WorkerLine(self._connection, caller, self)
        line.send(self._set_up)
        try:
            for content in line.answer():
                # As one piece of work, or the driving thread would wake for each.
                self.post(_do_each, [self._read(line, each) for each in messages.unpack(content)])
                # Or a large result would stay in memory until the next one.
                del content
        except SlacktideError:
            pass
        except BaseException as error:
            # Such as no memory for a result, which the worker would only send again.
            self.post(self._break, f"cannot take a worker's answer: {error!r}", error)
        self.post(self.pool.hung_up, line)

    def _read(self, line: _WorkerLine, message: Message) -> Callable[[], object]:
        """Results are unpickled here, so that a large one holds up no other worker."""
        number, value, error = message.number, None, None
        match message.kind:
            case Kind.RETURNED:
                try:
                    value = pickle.loads(message.body)
                except BaseException as trouble:
                    error = trouble
            case Kind.READY:
                return functools.partial(self.pool.ready, line, number, time.monotonic())
            case Kind.HANDED_BACK:
                return functools.partial(self.pool.handed_back, line.key, number)
            case Kind.DIED:
                return functools.partial(self.pool.died, line, number)
            case _:
                error = messages.unpack_error(message.body)
                if not number:
                    return functools.partial(self._break, "the initializer failed", error)
        return functools.partial(self.settle, line.key, number, message.seconds, value, error)

    def _lose_job(self, why: str, cause: BaseException | None) -> None:
        self._job_has_ended = True
        if not self._farewell:
            self._break(why, cause)

    def _break(self, why: str, cause: BaseException | None) -> None:
        error = BrokenProcessPool(why)
        error.__cause__ = cause
        self.pool.fail(error)


def _do_each(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()


def _ended_by_ctrl_c() -> bool:
    """At a prompt, the last exception is not what ended the program."""
    uncaught = getattr(sys, "last_value", None)
    return isinstance(uncaught, KeyboardInterrupt) and not hasattr(sys, "ps1")
