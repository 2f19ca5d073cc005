"""Times `scancel -u` of many jobs against submitting them in a batch.

Run it with `python -m benchmarks.cancelling`. Each side is a new process, as a user would start it.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.harness import LiveCluster, eventually

JOBS = 9_000
SUBMIT = f"import slacktide; slacktide.Client().submit_many([['sleep', '600']] * {JOBS})"


def cost(cluster: LiveCluster, command: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and the CPU seconds of the command and the server together."""

    def cpu() -> float:
        server, own = psutil.Process(cluster.server.pid).cpu_times(), psutil.Process().cpu_times()
        return float(server.user + server.system + own.children_user + own.children_system)

    began, used = time.monotonic(), cpu()
    subprocess.run(command, env=cluster.env, cwd=cluster.folder, check=True)
    return time.monotonic() - began, cpu() - used


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(LiveCluster(Path(folder))) as cluster:
        cluster.start(n1=2)
        scancel = f"{cluster.cli('slurm-path').stdout.strip()}/scancel"
        for _ in range(3):
            submit = cost(cluster, [sys.executable, "-c", SUBMIT])
            cancel = cost(cluster, [scancel, "-u", next(cluster.client.jobs()).user])
            eventually(lambda: not any(cluster.client.jobs(state=["pending", "running"])))
            print(
                f"submit {submit[0]:.1f} s ({submit[1]:.1f} s of CPU), "
                f"scancel {cancel[0]:.1f} s ({cancel[1]:.1f} s of CPU): "
                f"{cancel[0] / submit[0]:.2f} of the time, {cancel[1] / submit[1]:.2f} of the CPU"
            )


if __name__ == "__main__":
    main()
