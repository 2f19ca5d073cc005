"""Measures the four orders, and urgent work, on live local clusters of three nodes.

JCT runs from submit to the last task's end, by the server's clock. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import getpass
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.harness import LiveCluster, eventually

EXAMPLES = Path(__file__).absolute().parent.parent / "examples"
ORDERS = ("fifo", "fair", "capacity", "short-first")
USERS = ("u1", "u2", "u3", "u4")
# The users have no Unix accounts.
AGENTS = f'[agent]\nrun_as = "{getpass.getuser()}"\n'


@contextlib.contextmanager
def live(config, cores):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LiveCluster(Path(folder))) as cluster,
    ):
        yield cluster.start(config + AGENTS, n1=cores, n2=cores, n3=cores)


def config_for(order):
    config = f'[scheduling]\norder = "{order}"\n'
    if order == "capacity":
        config += "".join(f"[queue.{user}]\n" for user in USERS) + '[[mapping]]\nqueue = "{user}"\n'
    return config


def jct(job):
    status = job.wait()
    assert status.state == "succeeded", f"job {job.id} is {status.state}"
    return status.ended_at - status.submitted_at


def on_schedule(submits, seconds):
    """Call each in turn, evenly over that time."""
    began, jobs = time.monotonic(), []
    for number, submit in enumerate(submits):
        time.sleep(max(began + seconds * number / len(submits) - time.monotonic(), 0))
        jobs.append(submit())
    return jobs


def compare_orders(title, cores, submit_all):
    print(f"\n{title}\n\n| Order | Mean JCT | Of `fifo` | Longest job |\n|---|---|---|---|")
    means, longest = {}, {}
    for order in ORDERS:
        with live(config_for(order), cores) as cluster, contextlib.ExitStack() as clients:
            users = [clients.enter_context(cluster.login(user)) for user in USERS]
            times = [jct(job) for job in submit_all(users, cluster.folder)]
        means[order], longest[order] = fmean(times), max(times)
        ratio = means[order] / means["fifo"]
        print(f"| `{order}` | {means[order]:.1f} s | {ratio:.2f} | {longest[order]:.1f} s |")
    return means, longest


def sleeps():
    def submit_all(users, folder):
        def sleeper(user, tasks, seconds):
            return lambda: user.submit(["sleep", seconds], array=f"1-{tasks}", cwd=folder)

        long = on_schedule([sleeper(user, 24, "5") for user in users], 0)
        turns = itertools.islice(itertools.cycle(users), 60)
        return long + on_schedule([sleeper(user, 2, "0.5") for user in turns], 30)

    title = "Four jobs of 24 five-second sleeps, then 60 of two half-second sleeps; no estimates"
    means, longest = compare_orders(title, 4, submit_all)
    against = {order: means["short-first"] / means[order] for order in ("fifo", "capacity")}
    stretch = longest["short-first"] / longest["fifo"]
    print(
        f"\n`short-first`: {against['fifo']:.2f} of `fifo` and {against['capacity']:.2f} of "
        f"`capacity` (target 0.3); its longest job {stretch:.2f} of `fifo`'s (target 1.5)"
    )
    return max(against.values()) <= 0.3 and stretch <= 1.5


def examples():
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

        def submit_all(users, folder):
            def submitter(number, kind):
                own = shutil.copytree(
                    Path(scratch, kind), folder / f"job-{number}", copy_function=os.link
                )
                env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

                def submit():
                    with contextlib.chdir(own):
                        return users[number % len(users)].submit(Path("job.toml"), env=env)

                return submit

            submits = [submitter(number, kind) for number, kind in enumerate(large + small)]
            return on_schedule(submits[: len(large)], 0) + on_schedule(submits[len(large) :], 6)

        title = "Four large WordCount and Sort jobs, then 12 small taxi, WordCount and Sort jobs"
        compare_orders(title, 1, submit_all)
    return True


def priorities():
    print("\nA job of four 2 s sleeps, in a queue with a 40% share of a full cluster\n")
    print("| Priority | JCT | Tasks suspended for it |\n|---|---|---|")
    config = '[queue.ours]\nshare = "40%"\n[queue.theirs]\nshare = "60%"\n'
    for priority in range(1, 6):
        with live(config, 4) as cluster:
            background = [
                cluster.submit(["sleep", "5"], array=f"1-{tasks}", queue=queue, estimate="5s")
                for queue, tasks in (("theirs", 29), ("ours", 19))
            ]
            eventually(lambda: sum(n.running_tasks for n in cluster.client.nodes()) == 12)
            time.sleep(1)
            urgent = cluster.submit(
                ["sleep", "2"], array="1-4", queue="ours", estimate="2s", priority=priority
            )
            seconds = jct(urgent)
            suspended = sum(job.status().suspensions for job in background)
        print(f"| {priority} | {seconds:.1f} s | {suspended} |")
    return True


def latency(samples=30):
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
    print(
        f"\nFrom the server's taking an urgent submit to its task's running, on full nodes: median "
        f"{median(delays):.0f} ms and at most {max(delays):.0f} ms of {samples} (target 100). "
        f"{status.suspensions} suspensions; 12 victims started {starts} times."
    )
    return intact and max(delays) <= 100


def main():
    parts = {part.__name__: part for part in (sleeps, examples, priorities, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    sys.stdout.reconfigure(line_buffering=True)
    met = [parts[name]() for name in parser.parse_args().only or parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
