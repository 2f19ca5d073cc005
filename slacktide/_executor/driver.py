"""The threads around a pool: one drives it, one reads the job's stream, and one each line."""

import contextlib
import functools
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from slacktide import _replies
from slacktide._connection import Connection
from slacktide._executor import messages
from slacktide._executor.messages import Kind, Message
from slacktide._executor.pool import Call, Key, Pool
from slacktide._executor.stream import ManagerStream
from slacktide._relay import Line
from slacktide._wire import job_to_wire
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.errors import NotFound, Refused, SlacktideError, Unreachable
from slacktide.spec import JobSpec, StageSpec

_TICK_SECONDS = 0.2
# For workers to exit by themselves at the end, and then for the server to end the job.
_FAREWELL_SECONDS = 5.0
_LAST_WORDS = 2_000


class _WorkerLine(Line):
    def __init__(self, connection: Connection, caller: pb.Caller, driver: "Driver") -> None:
        super().__init__(connection, caller)
        self._driver = driver

    def settle(self, number: int, value: object, error: BaseException | None) -> None:
        key = self.caller.stage, self.caller.index
        self._driver.post(self._driver.settle, key, number, value, error)

    def call(self, call: Call) -> None:
        self.send(lambda: self._pickled(call))

    def _pickled(self, call: Call) -> bytes | None:
        try:
            if not isinstance(call.work, bytes):
                call.work = messages.pack(Kind.CALL, call.number, call.work)
        except Exception as error:
            self.settle(call.number, None, error)
            return None
        return call.work

    def acknowledge(self) -> None:
        self.send(messages.pack(Kind.FORGET))

    def stop(self) -> None:
        self.send(messages.pack(Kind.STOP))


class Driver:
    def __init__(
        self,
        connection: Connection,
        stream: ManagerStream,
        worker: StageSpec,
        set_up: bytes,
        max_workers: int,
    ) -> None:
        self.job = stream.job
        self.pool = Pool(self, self.job.id, max_workers)
        self._connection, self._stream = connection, stream
        self._worker, self._set_up = worker, set_up
        self._work = queue.SimpleQueue[Callable[[], object]]()
        self._closing = self._job_has_ended = False
        self._farewell: pb.ManagerMessage | None = None
        self.done = threading.Event()
        self._accepting = threading.Lock()
        self._accepted: list[Call] = []
        # Not a daemon, so that a program that never shuts down still gets its calls done.
        self.thread = threading.Thread(target=self._drive, name=f"slacktide-job-{self.job.id}")
        self.thread.start()
        threading.Thread(target=self._follow, daemon=True).start()

    def post(self, action: Callable[..., object], *arguments: object) -> None:
        """The only way in from another thread."""
        self._work.put(functools.partial(action, *arguments))

    def accept(self, call: Call) -> None:
        def withdraw(future: Future[object]) -> None:
            if future.cancelled():
                self.post(self.pool.withdraw, number)

        number = call.number
        call.future.add_done_callback(withdraw)
        with self._accepting:
            if self.pool.broken:
                raise BrokenProcessPool(*self.pool.broken.args) from self.pool.broken.__cause__
            if self._closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._accepted.append(call)
        self.post(self._take_calls)

    def close(self) -> None:
        """Once the calls so far are done."""
        self._closing = True
        self.post(self._take_calls)

    def settle(self, key: Key, number: int, value: object, error: BaseException | None) -> None:
        if future := self.pool.answered(key, number, time.monotonic()):
            future.set_exception(error) if error is not None else future.set_result(value)

    def ask(self, stage: str, workers: int) -> None:
        spec = replace(self._worker, command=(), name=stage, array=f"1-{workers}")
        self._stream.say(pb.ManagerMessage(ask=job_to_wire(JobSpec(stages=[spec])).stages[0]))

    def cancel(self, stage: str, indices: Sequence[int]) -> None:
        with contextlib.suppress(NotFound, Refused):
            self.job.cancel(stage=stage, task=indices)

    def last_words(self, key: Key) -> str:
        with contextlib.suppress(SlacktideError):
            said = b"".join(chunk.stderr for chunk in self.job.logs(stage=key[0], task=key[1]))
            return said[-_LAST_WORDS:].decode(errors="replace")
        return ""

    def _drive(self) -> None:
        try:
            while not self._is_over():
                self._take_work()
                self.pool.balance(time.monotonic())
            self._wind_up()
        except BaseException as error:
            self._break(f"the executor failed: {error}", error)
            self._take_calls()
        finally:
            self._connection.close()
            self.done.set()

    def _is_over(self) -> bool:
        with self._accepting:
            self._closing = self._closing or not threading.main_thread().is_alive()
            is_done = self._closing and not (self._accepted or self.pool.has_calls)
        return is_done or bool(self.pool.broken)

    def _take_calls(self) -> None:
        with self._accepting:
            calls, self._accepted = self._accepted, []
        for call in calls:
            self.pool.add(call)

    def _take_work(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._work.get(timeout=_TICK_SECONDS)()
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
                self.pool.observe(_replies.task_status(getattr(event, kind)))
            case "calling":
                threading.Thread(target=self._listen, args=[event.calling], daemon=True).start()

    def _catch_up(self) -> None:
        """If the server goes away again meanwhile, another `opened` follows."""
        if self._farewell:
            self._stream.say(self._farewell)
        for stage in self.pool.repeat_asks():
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
        with contextlib.suppress(SlacktideError):
            for message in map(messages.unpack, line.answer()):
                self._pass_on(line, message)

    def _pass_on(self, line: _WorkerLine, message: Message) -> None:
        """Results are unpickled here, so that a large one holds up no other worker."""
        key, number = (line.caller.stage, line.caller.index), message.number
        if message.kind is Kind.READY:
            self.post(self.pool.ready, key, line.caller.attempt, line, time.monotonic())
        elif message.kind is Kind.RETURNED:
            try:
                line.settle(number, pickle.loads(message.body), None)
            except Exception as error:
                line.settle(number, None, error)
        elif number:
            line.settle(number, None, messages.unpack_error(message.body))
        else:
            self.post(self._break, "the initializer failed", messages.unpack_error(message.body))

    def _lose_job(self, why: str, cause: BaseException | None) -> None:
        self._job_has_ended = True
        if not self._farewell:
            self._break(why, cause)

    def _break(self, why: str, cause: BaseException | None) -> None:
        error = BrokenProcessPool(why)
        error.__cause__ = cause
        self.pool.fail(error)
