"""The output of many brief tasks: as `run` prints it, and as `logs` does afterwards."""

import subprocess
import time
from collections.abc import Iterator

from benchmarks.speed.rig import finish, one_node, plain_array
from benchmarks.speed.table import AtLeast, AtMost, Row, ratios
from tests.harness import SLACKTIDE, LiveCluster


def rows(rounds: int, run_tasks: int = 2_000, log_tasks: int = 10_000) -> Iterator[Row]:
    rates, plain_rates = zip(*(_run_round(run_tasks) for _ in range(rounds)), strict=True)
    yield Row(f"**`run --array 1-{run_tasks} -- echo hi` as a new process**", rates, "tasks/s")
    yield Row("over the plain array's rate", ratios(rates, plain_rates), "times", AtLeast(0.6))
    with one_node() as cluster:
        job = cluster.client.submit(["printenv", "SLACKTIDE_TASK"], array=f"1-{log_tasks}")
        finish(job)
        turns = [_logs_round(cluster, job.id, log_tasks) for _ in range(rounds)]
    logs, status = zip(*turns, strict=True)
    yield Row(f"**`logs` of {log_tasks:,} tasks of one line**", logs, "s")
    yield Row("over `status --all`", ratios(logs, status), "times", AtMost(3))


def _run_round(tasks: int) -> tuple[float, float]:
    """On a new cluster, since one that knows a program gives it longer convoys."""
    with one_node() as cluster:
        plain = plain_array(cluster, tasks)
        seconds, said = _timed(cluster, "run", "--array", f"1-{tasks}", "--", "echo", "hi")
    if said != b"hi\n" * tasks:
        raise RuntimeError("run printed something else")
    return tasks / seconds, 1 / plain.wall


def _logs_round(cluster: LiveCluster, job: int, tasks: int) -> tuple[float, float]:
    logs, said = _timed(cluster, "logs", str(job))
    status, table = _timed(cluster, "status", str(job), "--all")
    if said != b"".join(b"%d\n" % index for index in range(1, tasks + 1)):
        raise RuntimeError("logs printed something else")
    if table.count(b"succeeded") < tasks:
        raise RuntimeError("status left tasks out")
    return logs, status


def _timed(cluster: LiveCluster, *arguments: str) -> tuple[float, bytes]:
    command, began = [*SLACKTIDE, *arguments], time.perf_counter()
    done = subprocess.run(
        command, env=cluster.env, cwd=cluster.folder, capture_output=True, check=True
    )
    return time.perf_counter() - began, done.stdout
