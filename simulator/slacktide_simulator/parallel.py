"""This module runs several scenarios at once, a process for each core."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from slacktide.errors import SlacktideError
from slacktide_simulator.engine import simulate
from slacktide_simulator.outcome import SimulationResult
from slacktide_simulator.scenario import Scenario


def simulate_all(
    scenarios: Sequence[Scenario], on_done: Callable[[], None]
) -> list[SimulationResult]:
    workers = min(len(os.sched_getaffinity(0)), len(scenarios))
    others = set(multiprocessing.active_children())
    # Ctrl-C reaches the whole process group, and is this process's to answer.
    with ProcessPoolExecutor(
        workers,
        multiprocessing.get_context("spawn"),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    ) as executor:
        try:
            runs = [executor.submit(simulate, scenario) for scenario in scenarios]
            for run in as_completed(runs):
                run.result()
                on_done()
        except BrokenProcessPool:
            raise SlacktideError("a simulation was killed: is memory short?") from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise
    return [run.result() for run in runs]
