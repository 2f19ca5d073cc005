"""Tiny tasks on one node: as an array, as separate jobs, and one at a time."""

import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.speed import peers
from benchmarks.speed.peer import PAUSE_SECONDS
from benchmarks.speed.rig import TRUE, Cost, NoAgent, costed, finish, one_node, plain_array
from benchmarks.speed.table import AtLeast, AtMost, Row, ratios
from slacktide import JobState


@dataclass(frozen=True)
class Sizes:
    array: int = 5_000
    jobs: int = 1_000
    singles: int = 30


@dataclass(frozen=True)
class Round:
    array: Cost
    batch: Cost
    varied_batch: Cost
    loop: Cost
    single_seconds: float
    array_with_cgroups: Cost | None


def rows(rounds: int, sizes: Sizes, *, with_peers: bool) -> Iterator[Row]:
    names = (peers.BARE_LOOP, *peers.SCHEDULERS) if with_peers else ()
    if with_peers:
        peers.install()
    ours: list[Round] = []
    theirs: dict[str, list[peers.Times]] = {name: [] for name in names}
    for _ in range(rounds):
        for place, name in enumerate(names):
            theirs[name].append(peers.measure(name, sizes.array, sizes.singles))
            # Between the two that it is judged against.
            if place == 0:
                ours.append(_round(sizes))
        if not names:
            ours.append(_round(sizes))
    yield from _array_rows(sizes, ours, theirs)
    yield from _job_rows(sizes, ours)
    yield from _single_rows(ours, theirs)


def _round(sizes: Sizes) -> Round:
    with one_node() as cluster:
        array = plain_array(cluster, sizes.array)
        submit = cluster.client.submit
        batch = _batch(cluster, [[TRUE]] * sizes.jobs)
        with costed(cluster, sizes.jobs) as loop:
            for job in [submit([TRUE]) for _ in range(sizes.jobs)]:
                finish(job)
        singles = []
        for _ in range(sizes.singles):
            time.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            finish(submit([TRUE]))
            singles.append(time.perf_counter() - began)
        # Under another name, or it would inherit the first batch's streak.
        (unseen := cluster.folder / "true").symlink_to(TRUE)
        varied = _batch(cluster, [[str(unseen), str(number)] for number in range(sizes.jobs)])
    single = statistics.median(singles)
    return Round(array, batch, varied, loop, single, _array_with_cgroups(sizes.array))


def _array_with_cgroups(tasks: int) -> Cost | None:
    try:
        with one_node("cgroups") as cluster:
            return plain_array(cluster, tasks)
    except NoAgent as error:
        print(f"no figure with cgroups: {error}", file=sys.stderr)
        return None


def _batch(cluster, commands: list[list[str]]) -> Cost:
    with costed(cluster, len(commands)) as cost:
        ends = cluster.client.wait_all(cluster.client.submit_many(commands))
    if len({end.id for end in ends if end.state is JobState.SUCCEEDED}) != len(commands):
        raise RuntimeError("not every job of the batch succeeded")
    return cost


def _array_rows(
    sizes: Sizes, ours: list[Round], theirs: dict[str, list[peers.Times]]
) -> Iterator[Row]:
    rate = [1 / each.array.wall for each in ours]
    yield Row(f"**An array of {sizes.array:,} `{TRUE}`**", rate, "tasks/s")
    rates = {name: [sizes.array / each.array for each in times] for name, times in theirs.items()}
    if rates:
        best = max(peers.SCHEDULERS, key=lambda name: statistics.median(rates[name]))
        yield Row(f"over the fastest peer, {best}", ratios(rate, rates[best]), "times", AtLeast(2))
        over_bare = ratios(rate, rates[peers.BARE_LOOP])
        yield Row("over the bare loop", over_bare, "times", AtLeast(0.4), AtLeast(0.75))
    if contained := [1 / cost.wall for each in ours if (cost := each.array_with_cgroups)]:
        yield Row("with cgroups", contained, "tasks/s")
    for name, values in rates.items():
        yield Row("the bare loop" if name == peers.BARE_LOOP else name, values, "tasks/s")
    yield from _cpu_rows([each.array for each in ours], "task", ("RM", "agent", "keeper"))


def _job_rows(sizes: Sizes, ours: list[Round]) -> Iterator[Row]:
    def way(work: str, costs: list[Cost], target: AtLeast | None = None) -> Iterator[Row]:
        yield Row(work, [1 / cost.wall for cost in costs], "jobs/s")
        share = ratios((each.array.wall for each in ours), (cost.wall for cost in costs))
        yield Row("over the array's rate", share, "times", target)

    everyone, half = ("client", "RM", "agent", "keeper"), AtLeast(0.5)
    batch, loop = [each.batch for each in ours], [each.loop for each in ours]
    work = f"**{sizes.jobs:,} one-task jobs from one client**"
    yield from way(f"{work}, by `submit_many` and `wait_all`", batch, half)
    yield from _cpu_rows(batch, "job", everyone)
    varied = [each.varied_batch for each in ours]
    yield from way("**The same**, each with an argument of its own", varied)
    yield from way("**The same**, by a plain loop of blocking `submit` and `wait`", loop)
    yield from _cpu_rows(loop, "job", everyone)


def _single_rows(ours: list[Round], theirs: dict[str, list[peers.Times]]) -> Iterator[Row]:
    took = [1000 * each.single_seconds for each in ours]
    yield Row("**Submit and wait for one task, connected**", took, "ms")
    if not theirs:
        return
    others = {
        name: [1000 * statistics.median(each.singles) for each in theirs[name]]
        for name in peers.SCHEDULERS
    }
    yield Row("over Dask's", ratios(took, others["Dask"]), "times", AtMost(1))
    yield Row("over HyperQueue's", ratios(took, others["HyperQueue"]), "times", aim=AtMost(1))
    for name, values in others.items():
        yield Row(name, values, "ms")


def _cpu_rows(costs: list[Cost], what: str, names: tuple[str, ...]) -> Iterator[Row]:
    for name in names:
        yield Row(f"CPU per {what}: {name}", [1e6 * cost.cpu[name] for cost in costs], "µs")
