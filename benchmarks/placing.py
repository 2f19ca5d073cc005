"""Measures what a placement costs the RM's core, and draws docs/placing.svg.

python -m benchmarks.placing [PART...]

The real state machine runs the default policy against the simulator's agents, on a virtual clock.
There is no journal and no gRPC. Times are CPU time, with the garbage collector on.
"""

import argparse
import dataclasses
import functools
import gc
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from benchmarks.markdown import table
from slacktide.spec import JobSpec, StageSpec
from slacktide_rm.command import GC_THRESHOLDS
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.records import CapacityChange, NodeRecord, Snapshot
from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.passes.run import MAX_TURNS
from slacktide_scheduler.settings import Policy
from slacktide_simulator import charts
from slacktide_simulator.agent import SimulatedAgent, World
from slacktide_simulator.clock import VirtualClock
from slacktide_simulator.generate import DAY, HOUR, generate_capacity
from slacktide_simulator.outcome import SimulationResult
from slacktide_simulator.traces import Step

PLOT = Path(__file__).parent.parent / "docs" / "placing.svg"
GIB = 2**30
SERVER_CORES = (16, 40, 40, 64)
MEMORY_PER_CORE = 4 * GIB
TRACES = 1_000
USERS = 20
# For each node. On 10,000, that leaves a million tasks or 100,000 jobs waiting at the end.
ARRAY_TASKS, DIFFERENT_JOBS = 135, 22
ARRAY_SIZE = 1_000
SIZES = (100, 300, 1_000, 3_000, 10_000)
ENDINGS_PER_PASS = 100
FILLING, STEADY = "Filling", "Steady"
COLOURS = ("#1f6fb2", "#c2571a")
# The nodes have a day's history by then.
START = DAY


def arrays(nodes: int, rng: random.Random) -> Iterator[StageSpec]:
    for number in range(ARRAY_TASKS * nodes // ARRAY_SIZE):
        cores = rng.choice((1, 2, 4, 8))
        yield StageSpec(
            command=(str(number),),
            millicores=1000 * cores,
            memory_bytes=rng.choice((1, 2, 4)) * cores * GIB,
            estimate_seconds=rng.uniform(600, 2 * HOUR),
            array=f"1-{ARRAY_SIZE}",
        )


def different_jobs(nodes: int, rng: random.Random) -> Iterator[StageSpec]:
    """Of one task each, and no two with the same memory or estimate."""
    for number in range(DIFFERENT_JOBS * nodes):
        cores = rng.randint(2, 16) / 2
        yield StageSpec(
            command=(str(number),),
            millicores=int(1000 * cores),
            memory_bytes=int(rng.uniform(1, 4) * cores * GIB),
            estimate_seconds=rng.uniform(600, 2 * HOUR),
        )


Workload = Callable[[int, random.Random], Iterator[StageSpec]]
WORKLOADS: dict[str, Workload] = {"Arrays": arrays, "Different jobs": different_jobs}


@functools.cache
def generated(seed: int) -> list[Step]:
    cores = SERVER_CORES[seed % len(SERVER_CORES)]
    (steps,) = generate_capacity(1, 0, START + 8 * HOUR, seed, cores).nodes.values()
    return [Step(step.time, step.millicores, cores * MEMORY_PER_CORE) for step in steps]


@functools.cache
def trace(number: int) -> list[Step]:
    """Each generated trace serves several nodes, some minutes apart."""
    lap, seed = divmod(number, TRACES)
    return [Step(at + 307.0 * lap, cores, memory) for at, cores, memory in generated(seed)]


def history(nodes: int) -> Snapshot:
    snapshot = Snapshot()
    for number in range(nodes):
        name, past = f"n{number}", [step for step in trace(number) if step.time <= START]
        snapshot.capacity += [CapacityChange(step.time, name, step.millicores) for step in past]
        record = NodeRecord(name, name, millicores=past[-1].millicores, lease_seconds=300)
        snapshot.nodes.append(record)
    snapshot.capacity.sort(key=lambda change: change.at)
    return snapshot


@dataclass
class Cost:
    placements: int = 0
    # In `Scheduler.plan` and `Scheduler.release`.
    scheduler_seconds: float = 0.0
    # Of each `Cluster.step`.
    steps: list[float] = field(default_factory=list)
    # At the end.
    waiting: int = 0
    frozen: int = 0
    used: float = 0.0

    @property
    def scheduler_rate(self) -> float:
        return self.placements / self.scheduler_seconds

    @property
    def step_rate(self) -> float:
        return self.placements / sum(self.steps)


class Bench:
    def __init__(self, nodes: int) -> None:
        self.clock, self.rng, self.cost = VirtualClock(START), random.Random(1), Cost()
        snapshot = history(nodes)
        began = time.thread_time()
        self.cluster = Cluster(Policy(), START, snapshot=snapshot, convoys=False)
        self.cluster.scheduler.refresh_forecast(START)
        self.restore_seconds, self.changes = time.thread_time() - began, len(snapshot.capacity)
        self.world = World(
            self.cluster,
            self.clock,
            SimulationResult({}, 0),
            self._duration,
            move_seconds=0,
            notice_seconds=0,
        )
        self.agents = {f"n{n}": SimulatedAgent(self.world, f"n{n}", trace(n)) for n in range(nodes)}
        self.filling = True
        scheduler = self.cluster.scheduler
        scheduler.plan, scheduler.release = map(self._timed, (scheduler.plan, scheduler.release))
        self.step()

    def submit(self, stages: Iterable[StageSpec]) -> None:
        for stage in stages:
            user = Submitter(f"user-{self.rng.randrange(USERS)}")
            self.cluster.jobs.submit(JobSpec(stages=[stage]), user, self.clock.now)

    def step(self) -> int:
        began = time.thread_time()
        instructions = self.cluster.step(self.clock.now)
        self.cost.steps.append(time.thread_time() - began)
        for name, orders in sorted(instructions.orders.items()):
            self.agents[name].obey(orders)
        placed = sum(isinstance(decision, Grant) for decision in instructions.decisions)
        self.cost.placements += placed
        return placed

    def fill(self) -> Cost:
        """Until a pass places nothing."""
        self.cost = Cost()
        while self.step():
            pass
        self.filling = False
        return self._conclude()

    def turn_over(self, endings_per_pass: int, seconds: float = 0.0, placements: int = 0) -> Cost:
        """Tasks end and nodes shrink and grow, and a pass follows each so many endings."""
        self.cost, attempts = Cost(), self.cluster.attempts.by_id
        end = self.clock.now + seconds
        while self.clock.now < end or self.cost.placements < placements:
            until = len(attempts) - endings_per_pass
            while len(attempts) > until:
                self.clock.now = self.clock.next_at
                self.clock.run_due()
            while self.step() >= MAX_TURNS and self.cluster.wake_at <= self.clock.now:
                pass
        return self._conclude()

    def _conclude(self) -> Cost:
        jobs = self.cluster.scheduler.queues.root.jobs.values()
        self.cost.waiting = sum(request.count for job in jobs for request in job.requests)
        self.cost.frozen = sum(each.suspended for job in jobs for each in job.allocations.values())
        self.cost.used = self.world.used_millicores / self.world.millicores
        return self.cost

    def _duration(self, launch) -> float:
        """The first tasks are taken to be part done, or none would end for a long time."""
        seconds = launch.stage.estimate_seconds * self.rng.lognormvariate(0, 0.15)
        return seconds * self.rng.random() if self.filling else seconds

    def _timed(self, method: Callable) -> Callable:
        def timed(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            self.cost.scheduler_seconds += time.thread_time() - began
            return result

        return timed


def measure(workload: str, nodes: int) -> dict[str, Cost]:
    gc.set_threshold(*GC_THRESHOLDS)
    bench = Bench(nodes)
    bench.submit(WORKLOADS[workload](nodes, bench.rng))
    filling = bench.fill()
    endings = min(ENDINGS_PER_PASS, nodes // 10)
    # First let shrinks leave tasks frozen, and waits come to reservations.
    bench.turn_over(10 * endings, seconds=240)
    return {
        FILLING: filling,
        # For a whole step of ageing, so that every waiting job's rank rises once.
        STEADY: bench.turn_over(endings, seconds=Policy().age_after_seconds),
        "Steady, a pass for each ending": bench.turn_over(1, placements=300),
        "Steady, in passes ten times as large": bench.turn_over(10 * endings, seconds=100),
    }


@functools.cache
def measure_every_size() -> dict[tuple[str, int], dict[str, Cost]]:
    """Each in a new process, and one at a time, since cores share their caches."""
    cases = [(workload, nodes) for nodes in reversed(SIZES) for workload in WORKLOADS]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return dict(zip(cases, pool.starmap(measure, cases, chunksize=1), strict=True))


def rates(nodes: int, workloads: dict[str, dict[str, Cost]]) -> None:
    rows = [
        [
            *(workload, phase, f"{cost.scheduler_rate:,.0f}", f"{cost.step_rate:,.0f}"),
            *(f"{max(cost.steps) * 1000:,.0f}", f"{cost.waiting:,}", f"{cost.frozen:,}"),
            f"{cost.used:.1%}",
        ]
        for workload, phases in workloads.items()
        for phase, cost in phases.items()
    ]
    header = ["Work", "Phase", "Scheduler", "`Cluster.step`", "Longest step (ms)"]
    header += ["Tasks waiting", "Frozen", "Cores in use"]
    table(f"Placements a second on {nodes:,} nodes", header, rows)


def speed() -> None:
    rates(SIZES[-1], {name: measure_every_size()[name, SIZES[-1]] for name in WORKLOADS})


def growth() -> None:
    costs, series, rows = measure_every_size(), [], []
    for workload, colour in zip(WORKLOADS, COLOURS, strict=True):
        for phase, style in ((STEADY, "line"), (FILLING, "dashed")):
            points = [(n, 1e6 / costs[workload, n][phase].scheduler_rate) for n in SIZES]
            series.append((f"{workload}, {phase.lower()}", charts.Series(points, colour, style)))
            rows.append([workload, phase, *(f"{cost:,.0f}" for _, cost in points)])
    table("Microseconds a placement", ["Work", "Phase", *(f"{n:,} nodes" for n in SIZES)], rows)
    plot(dict(series))


def plot(series: dict[str, charts.Series]) -> None:
    def axis(title: str, marks: Sequence[int]) -> charts.Axis:
        return charts.Axis(title, marks[0], marks[-1], [(n, f"{n:,}") for n in marks], True)

    x = dataclasses.replace(axis("Nodes", SIZES), high=SIZES[-1] * 3.5)
    y = axis("Microseconds a placement", (10, 30, 100, 300, 1_000, 3_000))
    title = "The scheduler's cost of a placement, by the number of nodes"
    svg = ElementTree.fromstring(charts.line_chart(title, x, y, list(series.values())))
    ends = [line.attrib["points"].split()[-1].split(",") for line in svg.findall("{*}polyline")]
    down = 0.0
    for (across, end), name in sorted(zip(ends, series, strict=True), key=lambda e: float(e[0][1])):
        # Lines that end close together get their labels one below the other.
        down = max(float(end) + 4, down + 15)
        place = {"x": across, "y": f"{down:.1f}", "dx": "8", "fill": series[name].colour}
        ElementTree.SubElement(svg, "text", place).text = name
    ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
    PLOT.write_text(ElementTree.tostring(svg, encoding="unicode") + "\n")


def small() -> None:
    """Each figure is the median of many passes."""

    def passes(bench: Bench, event: Callable[[], object]) -> list[str]:
        costs = []
        for _ in range(300):
            event()
            bench.cost = Cost()
            bench.step()
            costs.append((bench.cost.scheduler_seconds, bench.cost.steps[0]))
        return [f"{median(each) * 1e6:,.0f}" for each in zip(*costs, strict=True)]

    def one_more(bench: Bench) -> None:
        bench.clock.now += 0.01
        bench.clock.run_due()
        bench.submit([StageSpec(command=("true",), estimate_seconds=0.001)])

    rows = []
    for nodes in (1, SIZES[-1]):
        bench = Bench(nodes)
        place = passes(bench, functools.partial(one_more, bench))
        rows.append([f"{nodes:,}", "Places one task", *place])
        rows.append([f"{nodes:,}", "Has nothing to do", *passes(bench, lambda: None)])
    table("Microseconds a pass", ["Nodes", "A pass that", "Scheduler", "`Cluster.step`"], rows)
    print(
        f"Restoring {nodes:,} nodes and their {bench.changes:,} changes of cores takes "
        f"{bench.restore_seconds:.1f} s.\n"
    )


def beyond() -> None:
    rates(50_000, {"Arrays": measure("Arrays", 50_000)})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Peak memory, with the simulated agents: {peak:.1f} GiB.\n")


def main() -> None:
    usual = {part.__name__: part for part in (small, speed, growth)}
    parts = {**usual, "beyond": beyond}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or usual
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(parts)}")
    gc.set_threshold(*GC_THRESHOLDS)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
