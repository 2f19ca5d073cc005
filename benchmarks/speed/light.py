"""What should cost next to nothing: a command's start, a huge array's submit, and standing idle."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.rig import (
    TRUE,
    cpu_seconds,
    daemons,
    finish,
    one_node,
    resident_mib,
    scratch_cluster,
)
from benchmarks.speed.table import AtMost, Row, ratios
from tests.harness import LiveCluster

HEAVY_MODULES = ("grpc", "numpy", "structlog", "docker")
_SLACKTIDE = Path(sys.executable).with_name("slacktide")
_MILLION = "1-1000000"
_SUBMITS_PER_ROUND = 10


def run_rows(pairs: int) -> Iterator[Row]:
    commands = [_SLACKTIDE, "run", "--", "true"], [sys.executable, "-c", "import grpc"]
    with one_node() as cluster:
        turns = [[_took(cluster, command) for command in commands] for _ in range(1 + pairs)]
    ours, floor = zip(*turns[1:], strict=True)
    yield Row("**`slacktide run -- true` as a new process**", ours, "ms")
    work = 'over `python -c "import grpc"`'
    yield Row(work, ratios(ours, floor), "times", AtMost(2.5), AtMost(2))
    heavy = len(imported_by("--help").intersection(HEAVY_MODULES))
    work = f"**`slacktide --help`**: imports among {', '.join(HEAVY_MODULES)}"
    yield Row(work, [heavy], "", AtMost(0))


def imported_by(*arguments: str) -> set[str]:
    command = [sys.executable, "-X", "importtime", _SLACKTIDE, *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def million_rows(rounds: int) -> Iterator[Row]:
    large, small, grown = zip(*(_million_round() for _ in range(rounds)), strict=True)
    yield Row("**Submit an array of 1,000,000**", large, "ms")
    yield Row("over the submit of one task", ratios(large, small), "times", AtMost(2))
    yield Row("growth of the RM", grown, "MiB", AtMost(5))


def idle_rows(seconds: float) -> Iterator[Row]:
    with one_node("auto") as cluster:
        finish(cluster.client.submit([TRUE]))
        pids = daemons(cluster)
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        cpu = {
            name: 100 * (cpu_seconds(pid) - before[name]) / seconds for name, pid in pids.items()
        }
        memory = {name: resident_mib(pid) for name, pid in pids.items()}
    yield Row("**Idle**: memory of the RM", [memory["RM"]], "MiB", AtMost(100))
    yield Row("memory of agent and keeper", [memory["agent"] + memory["keeper"]], "MiB", AtMost(80))
    yield Row("CPU of the RM", [cpu["RM"]], "% of a core", AtMost(1))
    yield Row("CPU of agent and keeper", [cpu["agent"] + cpu["keeper"]], "% of a core", AtMost(1))


def _took(cluster: LiveCluster, command: list[str | Path]) -> float:
    began = time.perf_counter()
    subprocess.run(command, env=cluster.env, cwd=cluster.folder, check=True)
    return 1000 * (time.perf_counter() - began)


def _million_round() -> tuple[float, float, float]:
    """With no node, so that nothing but the submit is measured."""
    with scratch_cluster() as cluster:
        client = cluster.start().client

        def took(array: str | None) -> float:
            began = time.perf_counter()
            client.submit([TRUE], array=array)
            return 1000 * (time.perf_counter() - began)

        took(None)
        before = resident_mib(cluster.server.pid)
        took(_MILLION)
        grown = resident_mib(cluster.server.pid) - before
        turns = [(took(_MILLION), took(None)) for _ in range(_SUBMITS_PER_ROUND)]
    large, small = map(statistics.median, zip(*turns, strict=True))
    return large, small, grown
