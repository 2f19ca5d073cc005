"""Measures the four orders, and urgent work, on live local clusters of three nodes.

python -m benchmarks.orders [PART]...

JCT runs from submit to the last task's end, by the server's clock. Exits 1 if a target is missed.
"""

import contextlib
import getpass
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks.markdown import table
from benchmarks.parts import run_parts
from benchmarks.speed.rig import scratch_cluster
from slacktide import Client, Job
from tests.harness import LiveCluster, eventually

EXAMPLES = Path(__file__).absolute().parent.parent / "examples"
ORDERS = ("fifo", "fair", "capacity", "short-first")
USERS = ("u1", "u2", "u3", "u4")
# The users have no Unix accounts.
AGENTS = f'[agent]\nrun_as = "{getpass.getuser()}"\n'


@contextlib.contextmanager
def live(config: str, cores: int) -> Iterator[LiveCluster]:
    with scratch_cluster() as cluster:
        yield cluster.start(config + AGENTS, n1=cores, n2=cores, n3=cores)


def config_for(order: str) -> str:
    config = f'[scheduling]\norder = "{order}"\n'
    if order == "capacity":
        config += "".join(f"[queue.{user}]\n" for user in USERS) + '[[mapping]]\nqueue = "{user}"\n'
    return config


def jct(job: Job) -> float:
    status = job.wait()
    assert status.state == "succeeded", f"job {job.id} is {status.state}"
    return status.ended_at - status.submitted_at


def on_schedule(submits: Sequence[Callable[[], Job]], seconds: float) -> list[Job]:
    """Call each in turn, evenly over that time."""
    began, jobs = time.monotonic(), []
    for number, submit in enumerate(submits):
        time.sleep(max(began + seconds * number / len(submits) - time.monotonic(), 0))
        jobs.append(submit())
    return jobs


def compare_orders(
    title: str, cores: int, submit_all: Callable[[list[Client], Path], list[Job]]
) -> dict[str, list[float]]:
    """Prints a table, and returns each order's JCTs."""
    times = {}
    for order in ORDERS:
        with live(config_for(order), cores) as cluster, contextlib.ExitStack() as clients:
            users = [clients.enter_context(cluster.login(user)) for user in USERS]
            times[order] = [jct(job) for job in submit_all(users, cluster.folder)]
    fifo = fmean(times["fifo"])
    rows = [
        [f"`{order}`", f"{fmean(jcts):.1f} s", f"{fmean(jcts) / fifo:.2f}", f"{max(jcts):.1f} s"]
        for order, jcts in times.items()
    ]
    table(title, ["Order", "Mean JCT", "Of `fifo`", "Longest job"], rows)
    return times


def sleeps() -> bool:
    def submit_all(users: list[Client], folder: Path) -> list[Job]:
        def sleeper(user: Client, tasks: int, seconds: str) -> Callable[[], Job]:
            return lambda: user.submit(["sleep", seconds], array=f"1-{tasks}", cwd=folder)

        long = on_schedule([sleeper(user, 24, "5") for user in users], 0)
        turns = itertools.islice(itertools.cycle(users), 60)
        return long + on_schedule([sleeper(user, 2, "0.5") for user in turns], 30)

    times = compare_orders("Sleeps", 4, submit_all)
    ours = times["short-first"]
    against = {order: fmean(ours) / fmean(times[order]) for order in ("fifo", "capacity")}
    stretch = max(ours) / max(times["fifo"])
    print(
        f"`short-first` has {against['fifo']:.2f} of the mean JCT of `fifo`, and "
        f"{against['capacity']:.2f} of that of `capacity` (target: at most 0.3).\n"
        f"Its longest job takes {stretch:.2f} times as long as under `fifo` (at most 1.5).\n"
    )
    return max(against.values()) <= 0.3 and stretch <= 1.5


def examples() -> None:
    kinds = {
        "large wordcount": ("wordcount", "wordcount.py", "24", "300000"),
        "large sort": ("sort", "sort.py", "16", "100000"),
        "wordcount": ("wordcount", "wordcount.py", "2", "50000"),
        "sort": ("sort", "sort.py", "2", "10000"),
        "taxi": ("taxi", "trips.py"),
    }
    large = ["large wordcount", "large sort"] * 2
    small = ["taxi", "wordcount", "sort"] * 4
    with tempfile.TemporaryDirectory() as scratch:
        for kind, (example, script, *sizes) in kinds.items():
            folder = shutil.copytree(EXAMPLES / example, Path(scratch, kind))
            generate = [sys.executable, script, "generate", "input", *sizes]
            subprocess.run(generate, cwd=folder, check=True)

        def submit_all(users: list[Client], folder: Path) -> list[Job]:
            def submitter(number: int, kind: str) -> Callable[[], Job]:
                own = shutil.copytree(
                    Path(scratch, kind), folder / f"job-{number}", copy_function=os.link
                )
                env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

                def submit() -> Job:
                    with contextlib.chdir(own):
                        return users[number % len(users)].submit(Path("job.toml"), env=env)

                return submit

            submits = [submitter(number, kind) for number, kind in enumerate(large + small)]
            return on_schedule(submits[: len(large)], 0) + on_schedule(submits[len(large) :], 6)

        compare_orders("The examples", 1, submit_all)


def urgent_job(priority: int) -> list[str]:
    config = '[queue.ours]\nshare = "40%"\n[queue.theirs]\nshare = "60%"\n'
    with live(config, 4) as cluster:
        background = [
            cluster.submit(["sleep", "5"], array=f"1-{tasks}", queue=queue, estimate="5s")
            for queue, tasks in (("theirs", 29), ("ours", 19))
        ]
        eventually(lambda: sum(node.running_tasks for node in cluster.client.nodes()) == 12)
        time.sleep(1)
        urgent = cluster.submit(
            ["sleep", "2"], array="1-4", queue="ours", estimate="2s", priority=priority
        )
        seconds = jct(urgent)
        suspended = sum(job.status().suspensions for job in background)
    return [str(priority), f"{seconds:.1f} s", str(suspended)]


def priorities() -> None:
    header = ["Priority", "JCT", "Tasks suspended for it"]
    table("Urgent work", header, map(urgent_job, range(1, 6)))


def latency(samples: int = 30) -> bool:
    # A victim that started over would write its first line twice.
    victim = "echo started >> victim-$SLACKTIDE_TASK; read -r < go"
    with live("", 4) as cluster:
        os.mkfifo(cluster.folder / "go")
        victims = cluster.submit(None, shell=victim, array="1-12")
        delays = []
        for _ in range(samples):
            eventually(lambda: victims.status().counts.get("running") == 12)
            time.sleep(0.2)
            urgent = cluster.submit(["date", "+%s.%N"], priority=5)
            submitted_at = urgent.wait().submitted_at
            delays.append((float(next(urgent.logs()).stdout) - submitted_at) * 1000)
        eventually(lambda: victims.status().counts.get("running") == 12)
        (cluster.folder / "go").write_text("\n" * 12)
        status = victims.wait()
        starts = sum(len(path.read_text().split()) for path in cluster.folder.glob("victim-*"))
    intact = (status.state, starts, status.suspensions) == ("succeeded", 12, samples)
    header = [
        "Urgent tasks",
        "Median",
        "Worst (target: 100 ms)",
        "Suspensions",
        "Victims restarted",
    ]
    times = f"{median(delays):.0f} ms", f"{max(delays):.0f} ms"
    row = [str(samples), *times, str(status.suspensions), str(starts - 12)]
    table("Time to preempt", header, [row])
    return intact and max(delays) <= 100


if __name__ == "__main__":
    run_parts(__doc__, sleeps, examples, priorities, latency)
