"""A study reads or generates the inputs of `simulate` or `compare`, runs, and shows the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slacktide._cli.output import print_json, print_table, remark, say, warn
from slacktide._formats.located import located
from slacktide._formats.text import printable
from slacktide._formats.units import counted, parse_duration
from slacktide.errors import InvalidInput
from slacktide_rm.config.server import load
from slacktide_simulator.engine import simulate
from slacktide_simulator.fitting import fit
from slacktide_simulator.generate import DAY, capacity_for, generate_capacity, workload_for
from slacktide_simulator.outcome import SimulationResult
from slacktide_simulator.progress import progress
from slacktide_simulator.readers.capacity import read_capacity
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.scenario import DEFAULT_MOVE_SECONDS, Scenario, pool_of
from slacktide_simulator.tables import describe, tables

GENERATED_NODES = 16
GENERATED_DAYS = 5
MARKET_NODES_PER_POOL_NODE = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class StudyRequest:
    """These are the options of either command."""

    capacity: Path | None
    workload: Path | None
    config: Path | None
    order: str | None
    placement: str | None
    on_shrink: str | None
    pool: int | None
    acquirer: str | None
    checkpoint: str | None
    move_time: str | None
    notice: str | None
    gangs: bool
    seed: int
    report: Path | None
    as_json: bool

    @property
    def choices(self) -> dict[str, str]:
        names = ("order", "placement", "on_shrink", "acquirer", "checkpoint")
        return {name: value for name in names if (value := getattr(self, name))}


def run_one(request: StudyRequest) -> None:
    scenario = _prepare(request)
    with progress(len(scenario.workload.jobs), "job") as advance:
        outcome = simulate(scenario, advance)
    if request.as_json:
        print_json({**outcome.summary(), "notes": _notes(scenario, [outcome])})
    _finish(request, scenario, [outcome])


def run_all(request: StudyRequest) -> None:
    from slacktide_simulator.parallel import simulate_all

    scenario = _prepare(request)
    alternatives = scenario.alternatives(pinned=set(request.choices))
    with progress(len(alternatives), "run") as advance:
        outcomes = simulate_all(alternatives, advance)
    if request.as_json:
        print_json([outcome.summary() for outcome in outcomes])
    _finish(request, scenario, outcomes)


def _prepare(request: StudyRequest) -> Scenario:
    if request.acquirer and not request.pool:
        raise InvalidInput("--acquirer keeps a pool: say how large with --pool N")
    _check_report(request)
    move_seconds = _seconds("--move-time", request.move_time, DEFAULT_MOVE_SECONDS)
    notice_seconds = _seconds("--notice", request.notice, 0.0)
    policy = load(request.config).policy
    seed, size = request.seed, request.pool
    market_size = size and size * MARKET_NODES_PER_POOL_NODE
    capacity = read_capacity(request.capacity) if request.capacity else None
    workload = read_workload(request.workload) if request.workload else None
    if capacity is None and workload:
        capacity = capacity_for(workload, seed, market_size)
    elif capacity is None:
        capacity = generate_capacity(market_size or GENERATED_NODES, 0, GENERATED_DAYS * DAY, seed)
    if size and size > len(capacity.nodes):
        raise InvalidInput(
            f"the market has only {counted(len(capacity.nodes), 'node')}: use a smaller --pool"
        )
    workload = fit(workload or workload_for(capacity, seed, size), capacity, gangs=request.gangs)
    pool = pool_of(size) if size else None
    scenario = Scenario(
        capacity,
        workload,
        policy,
        pool=pool,
        seed=seed,
        move_seconds=move_seconds,
        notice_seconds=notice_seconds,
    ).choose(**request.choices)
    if notice_seconds and not capacity.takes_nodes_back:
        warn(["--notice changes nothing, since no node's memory ever falls to 0."])
    for kind, path in (("capacity", request.capacity), ("workload", request.workload)):
        if path is None:
            remark(f"No --{kind} was given, so it is generated.")
    for line in (*workload.notes, f"Simulating {describe(scenario)}"):
        remark(line)
    return scenario


def _seconds(flag: str, text: str | None, default: float) -> float:
    with located(flag):
        return default if text is None else parse_duration(text)


def _check_report(request: StudyRequest) -> None:
    """Before the run, which may be long."""
    if request.report is None:
        return
    target = request.report.resolve()
    if not target.parent.is_dir():
        raise InvalidInput(f"cannot write {request.report}: its folder does not exist")
    inputs = (request.capacity, request.workload, request.config)
    if any(path and path.resolve() == target for path in inputs):
        raise InvalidInput(f"the report would overwrite {request.report}: give it another name")


def _notes(scenario: Scenario, outcomes: Sequence[SimulationResult]) -> list[str]:
    of_runs = dict.fromkeys(note for outcome in outcomes for note in outcome.notes)
    return [*scenario.workload.notes, *of_runs]


def _finish(
    request: StudyRequest, scenario: Scenario, outcomes: Sequence[SimulationResult]
) -> None:
    notes = _notes(scenario, outcomes)
    warn(notes[len(scenario.workload.notes) :])
    if not request.as_json:
        for place, columns in enumerate(tables(outcomes)):
            if place:
                say()
            print_table(columns, outcomes)
    if request.report:
        from slacktide_simulator import report

        sources = {
            kind: printable(path.name) if path else "generated"
            for kind, path in (("capacity", request.capacity), ("workload", request.workload))
        }
        page = report.render(scenario, outcomes, sources, notes)
        request.report.write_text(page, encoding="utf-8")
        remark(f"Wrote {request.report}")
