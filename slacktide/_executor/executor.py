"""Defines `Executor`, the public face of a pool of workers."""

import concurrent.futures
import functools
import itertools
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any, ParamSpec, TypeVar, Unpack

import cloudpickle

from slacktide._client.client import connect
from slacktide._executor import messages
from slacktide._executor.calls import Call, CallFuture, kind_of
from slacktide._executor.driver import Driver
from slacktide._executor.messages import Kind
from slacktide._executor.stream import ManagerStream
from slacktide._formats.names import suggestion
from slacktide._rpc.specs import job_to_wire
from slacktide._submit.options import PathLike, WorkerOptions
from slacktide._submit.prepare import prepare
from slacktide.api.v1.jobs_pb2 import SubmitRequest
from slacktide.errors import InvalidInput

_DEFAULT_WORKERS = 64
# Each costs the program two threads.
_MAX_WORKERS = 2_000

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """An executor runs functions on the cluster, as `ProcessPoolExecutor` does on one machine.

    Each worker is a task of one job, with the size that the options give. `python` is the
    interpreter on the nodes, by default the path of this one.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        python: PathLike | None = None,
        home: PathLike | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        max_workers = _DEFAULT_WORKERS if max_workers is None else max_workers
        if not 1 <= max_workers <= _MAX_WORKERS:
            raise InvalidInput(f"max_workers must be from 1 to {_MAX_WORKERS:,}")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        known = WorkerOptions.__annotations__
        for name in options.keys() - known:
            raise InvalidInput(f"an Executor has no option {name!r}{suggestion(name, known)}")
        command = [python or sys.executable, "-P", "-m", "slacktide._executor.worker"]
        submission = prepare([*command, messages.DIALECT], {"name": "executor", **options})
        path = [os.path.abspath(folder) for folder in sys.path]
        set_up = messages.pack(Kind.SET_UP, 0, (path, cloudpickle.dumps((initializer, initargs))))

        connection = connect(home)
        cluster = asdict(connection.credentials)
        del cluster["token"]
        env = {**submission.spec.env, messages.CLUSTER_VARIABLE: json.dumps(cluster)}
        spec = job_to_wire(replace(submission.spec, stages=(), env=env))
        try:
            request = SubmitRequest(spec=spec, request_id=submission.request_id)
            stream = ManagerStream(connection, request)
        except BaseException:
            connection.close()
            raise
        self._driver = Driver(connection, stream, submission.spec.stages[0], set_up, max_workers)
        for warning in submission.warnings:
            self._driver.post(self._driver.warn, warning)
        weakref.finalize(self, self._driver.close)
        self._numbers = itertools.count(1)

    @property
    def job_id(self) -> int:
        """For `slacktide status`, `why` and `logs`."""
        return self._driver.job.id

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: CallFuture[T] = CallFuture()
        self._driver.accept(Call(next(self._numbers), future, (fn, args, kwargs), kind_of(fn)))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **later: Any,
    ) -> Iterator[T]:
        """A larger `chunksize` makes one call of so many. Small calls travel together anyway."""
        if chunksize < 1:
            raise InvalidInput("chunksize must be at least 1")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **later)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(functools.partial(_each, fn), chunks, timeout=timeout, **later)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        driver = self._driver
        driver.close()
        if cancel_futures:
            driver.post(driver.pool.cancel_waiting)
        if wait and threading.current_thread() is not driver.thread and not driver.is_forked_copy:
            try:
                driver.done.wait()
            except KeyboardInterrupt:
                self._abort()
                raise

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # Ctrl-C reaches the workers of a local pool too.
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._abort()
        self.shutdown()

    def _abort(self) -> None:
        if not self._driver.is_forked_copy:
            self._driver.interrupt()
            self._driver.done.wait()


def _each(fn: Callable[..., T], rows: list[tuple[Any, ...]]) -> list[T]:
    return [fn(*row) for row in rows]
