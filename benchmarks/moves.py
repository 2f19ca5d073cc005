"""What a live move costs: `python -m benchmarks.moves`. It needs root and CRIU."""

import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import click

from benchmarks.markdown import table
from benchmarks.network import enclose
from benchmarks.speed.rig import MIB, TRUE, scratch_cluster
from tests.harness import LiveCluster, eventually

# By the way that the image takes: how many times a bare dump and restore its move may take.
TARGETS = {"a shared folder": 2, "the server": 3}
SUBMIT_TARGET = 2
_SUBMITS_PER_SECOND = 50
# It fills its memory with bytes that do not compress, and then notes the time of each step.
_TASK = """
import os, sys, time
memory = bytearray(os.urandom(2**20)) * int(sys.argv[2])
steps = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
while True:
    os.write(steps, b"%.4f\\n" % time.time())
    time.sleep(0.01)
"""


class Steps:
    """This is a task's own record of when it ran."""

    def __init__(self, path: Path, mib: int) -> None:
        self._path = path
        path.write_text("")
        self.command = [sys.executable, "-I", "-S", "-c", _TASK, str(path), str(mib)]

    def await_first(self) -> None:
        eventually(lambda: self._path.stat().st_size)

    def seconds_to_go_on(self, began: float, has_moved: Callable[[], object]) -> float:
        """From `began` to its first step after its longest pause."""
        while not has_moved():
            time.sleep(0.2)
        size = self._path.stat().st_size
        eventually(lambda: self._path.stat().st_size > size)
        times = [began, *(at for at in map(float, self._path.read_text().split()) if at > began)]
        _, at = max((at - before, at) for before, at in pairwise(times))
        return at - began


def bare_move(folder: Path, mib: int, cache: str) -> float:
    steps, image = Steps(folder / "bare-steps", mib), folder / "bare-image"
    image.mkdir()
    nowhere = subprocess.DEVNULL
    task = subprocess.Popen(
        steps.command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
    )
    steps.await_first()

    def criu(*arguments: str) -> None:
        options = f"--images-dir={image}", "--unprivileged", "--manage-cgroups=ignore"
        # There it keeps what it has learnt of the kernel, as it would on any host.
        env = os.environ | {"XDG_RUNTIME_DIR": cache}
        subprocess.run(["criu", *arguments, *options], env=env, check=True, timeout=60)

    began = time.time()
    criu("dump", f"--tree={task.pid}")
    task.wait()
    criu("restore", "--restore-detached")
    seconds = steps.seconds_to_go_on(began, lambda: True)
    os.kill(task.pid, signal.SIGKILL)
    shutil.rmtree(image)
    return seconds


class Mover:
    """This is a cluster of two nodes, with one task that goes back and forth."""

    def __init__(self, cluster: LiveCluster, mib: int, *, shared: bool) -> None:
        self._cluster, self._steps = cluster, Steps(cluster.folder / "steps", mib)
        (store := cluster.folder / "shared").mkdir()
        cluster.start(f'checkpoint_store = "{store}"' if shared else "", n1=1, n2=1)
        memory = (mib + 256) * MIB
        self._job = cluster.submit(self._steps.command, checkpoint="process", memory=memory)
        self._steps.await_first()

    def move(self) -> float:
        [before], client = self._job.tasks(), self._cluster.client

        def has_moved() -> bool:
            [task] = self._job.tasks()
            if task.attempts > before.attempts + 1 or time.time() > began + 60:
                sys.exit(f"the task does not move: {self._job.why()}")
            return task.moves > before.moves

        began = time.time()
        client.drain(before.node, deadline=0)
        seconds = self._steps.seconds_to_go_on(began, has_moved)
        client.undrain(before.node)
        return seconds

    def await_calm(self) -> None:
        eventually(lambda: not any(self._cluster.folder.rglob("checkpoint-*")))
        os.sync()

    @contextlib.contextmanager
    def submits(self) -> Iterator[list[tuple[float, float]]]:
        """When each began, and its seconds. They wait for the task, so none takes a core."""
        found: list[tuple[float, float]] = []
        going = True

        def submit() -> None:
            while going:
                began = time.time()
                self._cluster.client.submit([TRUE], after=[self._job.id])
                found.append((began, took := time.time() - began))
                time.sleep(max(1 / _SUBMITS_PER_SECOND - took, 0))

        with ThreadPoolExecutor(1) as threads:
            submitting = threads.submit(submit)
            try:
                yield found
            finally:
                going = False
            submitting.result()


def _p99_ms(seconds: list[float]) -> float:
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[98]


@click.command()
@click.option("--mib", default=1024, show_default=True, help="The memory that the task fills.")
@click.option("--rounds", default=3, show_default=True)
def main(mib: int, rounds: int) -> None:
    """Move a task by draining its node, beside a bare CRIU. Exit 1 if a target is missed."""
    enclose()
    bare: list[float] = []
    moves, busy, idle = (defaultdict[str, list[float]](list) for _ in range(3))
    with (
        scratch_cluster() as first,
        scratch_cluster() as second,
        tempfile.TemporaryDirectory(dir="/dev/shm") as cache,
    ):
        bare_move(first.folder, 0, cache)
        movers = Mover(first, mib, shared=True), Mover(second, mib, shared=False)
        for _ in range(rounds):
            bare.append(bare_move(first.folder, mib, cache))
            for way, mover in zip(TARGETS, movers, strict=True):
                mover.await_calm()
                with mover.submits() as submits:
                    began = time.time()
                    moves[way].append(seconds := mover.move())
                busy[way] += (took for at, took in submits if at < began + seconds)
                mover.await_calm()
                with mover.submits() as submits:
                    time.sleep(min(seconds, 5))
                idle[way] += (took for _, took in submits)

    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"

    rows, missed = [["Bare `criu dump` and `criu restore`", spread(bare), "", ""]], False
    for way, target in TARGETS.items():
        slower = statistics.median(moves[way]) / statistics.median(bare)
        during, before = _p99_ms(busy[way]), _p99_ms(idle[way])
        missed |= slower > target or during / before > SUBMIT_TARGET
        rows += [
            [f"**A move through {way}**", spread(moves[way]), f"{slower:.2f}", f"{target}"],
            [f"p99 of {len(idle[way]):,} submits to the idle server", f"{before:.1f} ms", "", ""],
            [
                f"p99 of {len(busy[way]):,} submits during the move",
                *(f"{during:.1f} ms", f"{during / before:.2f}", f"{SUBMIT_TARGET}"),
            ],
        ]
    remark = f"The task had {mib:,} MiB. The load average was {os.getloadavg()[0]:.1f}."
    table("A live move", ["What", "Time", "Ratio", "At most"], rows, remark)
    sys.exit(missed)


if __name__ == "__main__":
    main()
