"""A real log in `slacktide simulate`, beside the same command of release 0.1.0."""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.table import AtLeast, Row

ROOT = Path(__file__).parents[2]
RELEASE, RELEASE_COMMIT = "0.1.0", "5410831"
KTH = "workloads/swf/KTH-SP2.swf"


def rows(rounds: int, log: Path | None = None) -> Iterator[Row]:
    """There is only one round, since it takes over a minute and always does the same work."""
    if log is None:
        if not (data := os.environ.get("SLACKTIDE_TEST_DATA")):
            print(f"simulator is skipped: SLACKTIDE_TEST_DATA must have {KTH}", file=sys.stderr)
            return
        log = Path(data, KTH)
    with tempfile.TemporaryDirectory(prefix="slacktide-") as release:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE_COMMIT])
        subprocess.run(["tar", "-xC", release], input=archive, check=True)
        # The release must not pay for compiling its modules.
        if _slacktide(release, "--version").split()[-1] != RELEASE:
            raise RuntimeError(f"the unpacked release is not {RELEASE}")
        _python(release, "-c", "import simulator.study")
        theirs, their_result = _simulate(release, log)
    ours, result = _simulate(str(ROOT), log)
    for figure in ("jobs", "tasks", "useful_core_seconds"):
        if not math.isclose(result[figure], their_result[figure], rel_tol=1e-6):
            raise RuntimeError(f"{figure} is {result[figure]}, and was {their_result[figure]}")
    yield Row(f"**Simulate the {result['jobs']:,} jobs of {log.stem}**", [ours], "s of CPU")
    yield Row(f"its speed over that of release {RELEASE}", [theirs / ours], "times", AtLeast(3))


def _simulate(source: str, log: Path) -> tuple[float, dict[str, float]]:
    """The CPU time of the whole command, and what it printed."""
    before = _children_cpu_seconds()
    printed = _slacktide(source, "simulate", "--workload", str(log), "--json")
    return _children_cpu_seconds() - before, json.loads(printed)


def _slacktide(source: str, *arguments: str) -> str:
    return _python(source, "-m", "slacktide", *arguments)


def _python(source: str, *arguments: str) -> str:
    command, env = [sys.executable, "-P", *arguments], {**os.environ, "PYTHONPATH": source}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
