"""Real faults on a real cluster: `python -m benchmarks.chaos`."""

import contextlib
import random
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.chaos_moves import NAME, STEPS, Moves
from benchmarks.markdown import table
from benchmarks.network import Host
from benchmarks.trial import Broken, trial, verdict
from benchmarks.witness import Run, Runs, Witness, out_of_step, overlapping
from slacktide import Job
from slacktide.errors import Unreachable
from tests import cgroups
from tests.harness import LiveCluster, eventually
from tests.hung_mount import hung_mount

NODES = ["n1", "n2", "n3", "n4"]
CORES = 12
LEASE_SECONDS = 5
TASKS_PER_JOB = 40
# Faults come at this mean pace on each node, and a quarter as often on the server.
CALM_SECONDS = 1.5
FAULT_TITLES = {
    "kill_server": "SIGKILL for the server",
    "kill_agent": "SIGKILL for an agent",
    "kill_keeper": "SIGKILL for a keeper",
    "hang_keeper": "SIGSTOP for a keeper",
    "kill_both": "SIGKILL for an agent and its keeper",
    "pull_plug": "every process of a node dies",
    "cut_link": "a link is cut, one way or both",
    "change_cores": "a node's cores change",
    "kill_criu": "SIGKILL for CRIU",
    "fill_store": "the store is full",
    "damage_images": "stored images are damaged",
}
_DESTROY_RESULTS = ("pull_plug", "kill_keeper", "kill_both", "hang_keeper")
_CUT_OFF = "Tasks killed between their last line and their exit"


@dataclass(frozen=True, slots=True)
class Fault:
    kind: str
    host: str
    began: float
    ended: float
    # The step of a move that it was aimed at, and met.
    step: str


class Storm:
    """Faults of different hosts overlap freely. Each host has one at a time."""

    def __init__(self, cluster: LiveCluster, hosts: dict[str, Host], flags: Sequence[str]) -> None:
        self._cluster, self._hosts, self._flags = cluster, hosts, flags
        self.moves = Moves(cluster, {name: hosts[name] for name in NODES})
        self.faults: list[Fault] = []
        self.over = threading.Event()

    def rage(self, name: str, dice: random.Random) -> None:
        kinds: list[Callable[[str, float, random.Random], None]]
        if name == "server":
            kinds = [self.kill_server] * 4 + [self.cut_link, self.fill_store, self.damage_images]
            aimed, calm = [self.kill_server] * 2 + [self.damage_images], 4 * CALM_SECONDS
        else:
            kinds = [self.kill_agent, self.cut_link, self.change_cores] * 4
            kinds += [self.kill_keeper, self.hang_keeper, self.kill_both, self.pull_plug]
            aimed, calm = [self.kill_agent, self.kill_keeper], CALM_SECONDS
        while True:
            # Half of the calms end early, if a move comes to the chosen step.
            step, seconds = dice.choice([*STEPS, *[""] * len(STEPS)]), dice.uniform(0, 2 * calm)
            watched = NODES if name == "server" or dice.random() < 0.25 else [name]
            step = self.moves.await_step(step, watched, seconds, self.over)
            if self.over.is_set():
                return
            at_criu = step in ("dump", "restore") and watched == [name]
            strike = dice.choice(aimed + [self.kill_criu] * at_criu if step else kinds)
            began = time.time()
            outlasts_lease = dice.random() < 0.15
            seconds = LEASE_SECONDS * dice.uniform(*(0.8, 1.8) if outlasts_lease else (0, 0.3))
            strike(name, seconds, dice)
            self.faults.append(Fault(strike.__name__, name, began, time.time(), step))

    def kill_server(self, _name: str, seconds: float, _dice: random.Random) -> None:
        self._cluster.server.kill()
        self._cluster.server.wait()
        time.sleep(seconds)
        self._cluster.start_server()

    def kill_agent(self, name: str, seconds: float, _dice: random.Random) -> None:
        self._agent(name).kill()
        time.sleep(seconds)
        self.start_agent(name)

    def kill_keeper(self, name: str, _seconds: float, _dice: random.Random) -> None:
        doomed = eventually(lambda: self._keepers(name))
        self._signal(doomed, signal.SIGKILL)
        eventually(lambda: set(self._keepers(name)) - set(doomed))
        # The new keeper stops what the old one left before it serves.
        time.sleep(1)

    def hang_keeper(self, name: str, seconds: float, _dice: random.Random) -> None:
        keepers = eventually(lambda: self._keepers(name))
        self._signal(keepers, signal.SIGSTOP)
        time.sleep(2 * seconds)
        self._signal(keepers, signal.SIGCONT)

    def kill_both(self, name: str, seconds: float, _dice: random.Random) -> None:
        keepers = eventually(lambda: self._keepers(name))
        self._signal([self._agent(name), *keepers], signal.SIGKILL)
        time.sleep(seconds)
        self.start_agent(name)

    def pull_plug(self, name: str, seconds: float, _dice: random.Random) -> None:
        self._hosts[name].pull_the_plug()
        cgroups.clear(self._cluster.folder / name)
        time.sleep(seconds)
        self.start_agent(name)

    def cut_link(self, name: str, seconds: float, dice: random.Random) -> None:
        inward, outward = dice.choice([(True, True), (True, True), (True, False), (False, True)])
        self._hosts[name].cut(inward=inward, outward=outward)
        time.sleep(seconds)
        self._hosts[name].mend()

    def change_cores(self, name: str, seconds: float, dice: random.Random) -> None:
        self._cluster.set_cores(name, dice.randrange(CORES))
        time.sleep(seconds + 0.5)
        self._cluster.set_cores(name, CORES)

    def kill_criu(self, name: str, _seconds: float, _dice: random.Random) -> None:
        self._signal(self.moves.criu(name), signal.SIGKILL)

    def fill_store(self, _name: str, seconds: float, _dice: random.Random) -> None:
        self.moves.fill_store(2 * seconds)

    def damage_images(self, _name: str, _seconds: float, dice: random.Random) -> None:
        self.moves.damage_images(dice)

    def start_agent(self, name: str) -> None:
        if name in self._cluster.agents:
            self._cluster.agents[name].wait()
        self._cluster.start_agent(name, CORES, *self._flags, wait=False)
        eventually(lambda: self._agent(name) and self._keepers(name))

    @staticmethod
    def _signal(processes: Sequence[psutil.Process], number: int) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _agent(self, name: str) -> psutil.Process:
        agent = self._cluster.agents[name]
        assert agent.poll() is None, f"the agent of {name} ended by itself"
        return psutil.Process(agent.pid)

    def _keepers(self, name: str) -> list[psutil.Process]:
        found = []
        for process in self._hosts[name].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "slacktide_nodeagent.keeper" in process.cmdline():
                    found.append(process)
        return found


def submit_all(
    cluster: LiveCluster, witness: Witness, count: int, dice: random.Random
) -> dict[Job, dict[str, Any]]:
    """Jobs keep arriving through the faults. Returns each with its options."""
    jobs: dict[Job, dict[str, Any]] = {}

    def submit(**options: Any) -> None:
        while True:
            with contextlib.suppress(Unreachable):
                jobs[cluster.submit(request_id=f"chaos-{len(jobs)}", **options)] = options
                return

    for number in range(count):
        # Some last long enough to meet several faults, and some are brief enough for convoys.
        seconds = 6 if number % 20 == 7 else dice.choice([0, 0.2, 0.4, 0.7])
        if movable := Moves.job(witness, number):
            submit(**movable)
        submit(
            command=witness.command(seconds),
            array=f"1-{TASKS_PER_JOB}",
            at_most_once=number % 5 == 4,
            priority=dice.randint(1, 5),
            on_shrink=dice.choice(["suspend", "suspend", "restart"]),
        )
        time.sleep(dice.uniform(0, 1.4))
    return jobs


def submit_doomed(cluster: LiveCluster, hung: Path) -> list[Job]:
    """Jobs that name a file system which never answers. Only their time limit ends them."""
    common: dict[str, Any] = {"command": ["true"], "array": "1-8", "time_limit": "2s"}
    ways: list[dict[str, Any]] = [
        {"stdout": f"{hung}/{{task}}"},
        {"cwd": hung},
        {"command": [f"{hung}/x"]},
    ]
    return [cluster.submit(**common | way, priority=level) for way in ways for level in (1, 3, 5)]


def losses_in(log: str) -> list[tuple[str, float]]:
    """The nodes that the server has given up, and when."""
    given_up = r'^time=(\S+) .* cause="(\S+) was silent for longer than its lease'
    lines = re.findall(given_up, log, re.MULTILINE)
    return [(node, datetime.fromisoformat(at).timestamp()) for at, node in lines]


def signal_deaths_in(log: str) -> defaultdict[tuple[int, int], list[float]]:
    """By job and task: when the server heard that its command had died of SIGKILL or SIGTERM."""
    died = r"^time=(\S+) .* job=(\d+) .*\btask=(\d+) .* exit_code=(?:137|143)\b"
    deaths = defaultdict(list)
    for at, job, task in re.findall(died, log, re.MULTILINE):
        deaths[int(job), int(task)].append(datetime.fromisoformat(at).timestamp())
    return deaths


def node_was_lost(
    job: Job, index: int, run: Run, rerun: Run, faults: list[Fault], losses: list[tuple[str, float]]
) -> bool:
    """Between a run's end and the next one's start: by a fault that destroys results, or by
    faults that kept the node silent beyond its lease."""
    between = [f for f in faults if f.began <= rerun.started_at and f.ended >= run.last_at]
    if any(f.host == run.node and f.kind in _DESTROY_RESULTS for f in between):
        return True
    # A story keeps only its last steps, and a server may be killed before it has logged.
    story = [step for why in job.why(task=index).explanations for step in why.story]
    silent = f"{run.node} was silent for longer than its lease"
    times = [step.at for step in story if step.cause.startswith(silent)]
    times += (at for node, at in losses if node == run.node)
    return bool(between) and any(run.last_at <= at <= rerun.started_at for at in times)


def judge(
    cluster: LiveCluster,
    jobs: dict[Job, dict[str, Any]],
    doomed: list[Job],
    runs: Runs,
    faults: list[Fault],
) -> tuple[Counter[str], Broken]:
    """What happened, and what must not have."""
    seen = Counter({_CUT_OFF: 0})
    known = {job.id for job in cluster.client.jobs()}
    losses, deaths = losses_in(log := cluster.log("server")), signal_deaths_in(log)
    broken: Broken = {
        "Acknowledged jobs lost": [job.id for job in jobs if job.id not in known],
        "Jobs made twice": sorted(known - {job.id for job in [*jobs, *doomed]}),
        "Tasks with overlapping attempts": list(overlapping(runs)),
        "Tasks that repeated or skipped a step within one run": list(out_of_step(runs)),
        "Finished tasks rerun though their node was not lost": (needless := []),
        "At-most-once tasks started twice": (twice := []),
        "Tasks with a wrong final state": (wrong := []),
    }
    for job in doomed:
        for task in job.tasks():
            seen["Tasks on a file system that hangs"] += 1
            if task.reason != "time_limit":
                wrong.append((job.id, task.index, str(task.state), task.detail))
    for job, options in jobs.items():
        once, checkpoint = options.get("at_most_once"), options.get("checkpoint")
        for task in job.tasks() if job.id in known else ():
            key = job.id, task.index
            its_runs = runs.get(key, [])
            seen[f"Tasks that ended `{task.state}`"] += 1
            seen["Attempts that ran"] += len(its_runs)
            seen["Tasks that were suspended"] += task.suspended_seconds > 0
            if checkpoint:
                seen[f"Moves by `{checkpoint}`"] += task.moves
                anew = [run for run in its_runs[1:] if run.ticks[:1] == [0]]
                seen["Times that a task with a checkpoint started over"] += len(anew)
            if once and len(its_runs) > 1:
                twice.append(key)
            finished = any(run.finished for run in its_runs)
            if not (finished if task.state == "succeeded" else once and task.state == "lost"):
                wrong.append((*key, str(task.state), task.detail))
            for run, rerun in pairwise(its_runs):
                if not run.finished:
                    continue
                # A process that has moved does not know where it is.
                places = NODES if checkpoint == "process" else [run.node]
                runs_there = (replace(run, node=node) for node in places)
                if any(
                    node_was_lost(job, task.index, r, rerun, faults, losses) for r in runs_there
                ):
                    seen["Finished tasks rerun because their result was lost with a node"] += 1
                elif any(run.last_at <= at <= rerun.started_at for at in deaths[key]):
                    seen[_CUT_OFF] += 1
                else:
                    needless.append(key)
    return seen, broken


def strays(cluster: LiveCluster, hosts: dict[str, Host]) -> list[object]:
    """Tasks' processes once every job has ended, and any process once the daemons have."""

    def left(*but: str) -> list[object]:
        found: list[object] = []
        for process in (process for host in hosts.values() for process in host.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not set(but) & set(command := process.cmdline()):
                    found.append((process.pid, command[:6]))
        return found

    def lingering(*but: str) -> list[object]:
        with contextlib.suppress(AssertionError):
            eventually(lambda: not left(*but), 15)
        return left(*but)

    for name in NODES:
        cluster.wait_for_node(name)
    of_keepers = "slacktide_nodeagent.keeper", "slacktide-guard", "slacktide-starter"
    of_tasks = lingering("slacktide", "slacktide_rm.store.port_process", *of_keepers)
    for agent in cluster.agents.values():
        agent.send_signal(signal.SIGQUIT)
    for agent in cluster.agents.values():
        agent.wait(60)
    cluster.server.terminate()
    return of_tasks + lingering()


def _have_ended(cluster: LiveCluster, but: str = "") -> bool:
    time.sleep(0.5)
    with contextlib.suppress(Unreachable):
        return all(job.name == but for job in cluster.client.jobs(state=["pending", "running"]))
    return False


def report(seen: Counter[str], faults: list[Fault], broken: Broken, remark: str) -> None:
    kinds = Counter(fault.kind for fault in faults)
    steps = Counter(fault.step for fault in faults)
    counts = [
        ("Faults", len(faults)),
        *((f"of which: {title}", kinds[kind]) for kind, title in FAULT_TITLES.items()),
        *((f"Of those, struck at a move's {step}", steps[step]) for step in STEPS),
        *sorted(seen.items()),
    ]
    rows = [*((what, f"{count:,}") for what, count in counts), *verdict(broken)]
    table("Chaos", ["What", "Count"], rows, remark)


@trial
@click.option("--tasks", default=10_000, show_default=True)
@click.argument("flags", metavar="[-- AGENT FLAGS]", nargs=-1)
def main(folder: Path, tasks: int, seed: int, flags: Sequence[str]) -> Broken:
    """Run tasks while killing a cluster's parts, cutting its links and changing its cores.

    It needs root, iproute2, nftables, /dev/fuse and CRIU.
    """
    hosts = {name: Host(number) for number, name in enumerate(["server", *NODES])}
    cluster, witness = LiveCluster(folder, hosts["server"].address), Witness(folder)
    storm, began = Storm(cluster, hosts, flags), time.monotonic()
    with (
        contextlib.closing(cluster),
        storm.moves.store_on_its_own_disk(),
        hung_mount(folder / "hung") as hung,
        ThreadPoolExecutor(len(hosts) + 1) as threads,
    ):
        cluster.launchers = {name: hung.launcher + host.launcher for name, host in hosts.items()}
        cluster.start(f'node_lease = "{LEASE_SECONDS}s"')
        for name in NODES:
            storm.start_agent(name)
            cluster.wait_for_node(name)
        doomed = submit_doomed(cluster, hung.folder)
        raging = [threads.submit(storm.rage, n, random.Random(f"{seed} {n}")) for n in hosts]
        raging.append(threads.submit(storm.moves.keep_draining, storm.over, random.Random(seed)))
        try:
            jobs = submit_all(cluster, witness, tasks // TASKS_PER_JOB, random.Random(seed))
            eventually(lambda: any(map(Future.done, raging)) or _have_ended(cluster, NAME), 900)
        finally:
            storm.over.set()
        for thread in raging:
            thread.result()
        eventually(lambda: _have_ended(cluster), 120)
        seen, broken = judge(cluster, jobs, doomed, witness.runs(), storm.faults)
        broken["Images left behind"] = storm.moves.images_left()
        broken["Stray processes"] = strays(cluster, hosts)
    took = time.monotonic() - began
    count = sum(int(options["array"].partition("-")[2]) for options in jobs.values())
    remark = f"The {count:,} tasks, in {len(jobs)} jobs, took {took:.0f} s."
    report(seen, storm.faults, broken, remark)
    return broken


if __name__ == "__main__":
    main()
