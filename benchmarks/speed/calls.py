"""What calls cost on a warm Executor, beside a local pool of as many workers."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass

import slacktide
from benchmarks.speed.rig import CORES, MIB, one_node
from benchmarks.speed.table import AtMost, Row, ratios
from tests.harness import MARK


@dataclass(frozen=True)
class CallSizes:
    calls: int = 5_000
    many_calls: int = 100_000
    single_calls: int = 300
    mixed_calls: int = 1_000
    large_mib: int = 100


@dataclass(frozen=True)
class _Work:
    title: str
    # Says whether the results were right.
    run: Callable[[Executor], bool]
    target: AtMost | None = None


def rows(rounds: int, sizes: CallSizes | None = None) -> Iterator[Row]:
    sizes = sizes or CallSizes()
    with (
        one_node() as cluster,
        slacktide.Executor(CORES, home=cluster.home, env={MARK: cluster.env[MARK]}) as ours,
        ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as local,
    ):
        for pool in ours, local:
            _warm(pool)
        for work in _works(sizes, local):
            turns = [(_took(work, ours), _took(work, local)) for _ in range(rounds)]
            times, local_times = zip(*turns, strict=True)
            yield Row(work.title, times, "ms")
            yield Row(
                "over `ProcessPoolExecutor`", ratios(times, local_times), "times", work.target
            )
        work = _Work("", lambda pool: _mapped(pool, abs, sizes.many_calls))
        few = _took(_Work("", lambda pool: _mapped(pool, abs, sizes.calls)), ours) / sizes.calls
        title = f"a call among {sizes.many_calls:,}, over one among {sizes.calls:,}"
        yield Row(title, [_took(work, ours) / sizes.many_calls / few], "times")


def _works(sizes: CallSizes, local: Executor) -> list[_Work]:
    calls, large, offset = sizes.calls, os.urandom(sizes.large_mib * MIB), 0

    def closure(number: int) -> int:
        return _same(number) + offset

    def submitted(pool: Executor) -> bool:
        futures = [pool.submit(abs, -number) for number in range(calls)]
        return [future.result() for future in futures] == list(range(calls))

    def singly(pool: Executor) -> bool:
        return all(pool.submit(abs, -n).result() == n for n in range(sizes.single_calls))

    return [
        _Work(f"**{calls:,} small calls on the Executor**, by `submit`", submitted, AtMost(2)),
        _Work("by `map`", lambda pool: _mapped(pool, abs, calls), AtMost(2)),
        # A local pool sends batches only when it is told to.
        _Work("by `map`, with `chunksize=100` for both", lambda p: _mapped(p, abs, calls, 100)),
        # A local pool cannot take a closure, so it gets a function that it can import.
        _Work("of a closure", lambda p: _mapped(p, _same if p is local else closure, calls)),
        _Work(f"{sizes.single_calls:,} calls, one at a time", singly),
        _Work(
            f"{sizes.mixed_calls:,} calls, of which one in 100 takes 50 ms",
            lambda pool: _mapped(pool, _now_and_then_slow, sizes.mixed_calls),
        ),
        _Work(
            f"{sizes.large_mib} MiB there and back",
            lambda pool: pool.submit(_same, large).result() == large,
        ),
    ]


def _warm(pool: Executor) -> None:
    seen: set[int] = set()
    while len(seen) < CORES:
        seen |= set(pool.map(_worker, range(2 * CORES)))


def _took(work: _Work, pool: Executor) -> float:
    began = time.perf_counter()
    if not work.run(pool):
        raise RuntimeError(f"wrong results: {work.title}")
    return 1000 * (time.perf_counter() - began)


def _mapped(pool: Executor, function: Callable[[int], int], calls: int, chunk: int = 1) -> bool:
    return list(pool.map(function, range(calls), chunksize=chunk)) == list(range(calls))


def _worker(_: int) -> int:
    time.sleep(0.02)
    return os.getpid()


def _same(value):
    return value


def _now_and_then_slow(number: int) -> int:
    if number % 100 == 50:
        time.sleep(0.05)
    return number
