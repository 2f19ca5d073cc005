"""The engine drives the RM's core through a scenario. Every decision is the RM's own."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from slacktide._formats.names import MAX_NAME
from slacktide._formats.text import printable
from slacktide._formats.units import counted, format_cores, format_duration
from slacktide._protocol.messages import Launch
from slacktide.errors import InvalidInput, Refused, SlacktideError
from slacktide.spec import Checkpoint, JobSpec, JobState, StageSpec
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.cluster import Cluster
from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.model.routing import Submitter, find_leaf
from slacktide_scheduler.placement import PlacementFactory
from slacktide_simulator.agent import SimulatedAgent, World
from slacktide_simulator.clock import Turn, VirtualClock
from slacktide_simulator.market import Market
from slacktide_simulator.oracle import Oracle
from slacktide_simulator.outcome import SimulationResult
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import Step, TraceJob, TraceStage

# After so many passes with nothing decided and nothing left to happen, nothing will be.
_MAX_IDLE_PASSES = 20_000


def simulate(scenario: Scenario, on_job_end: Callable[[], None] = lambda: None) -> SimulationResult:
    began = time.process_time()
    outcome = Simulation(scenario, on_job_end).run()
    outcome.cpu_seconds = time.process_time() - began
    return outcome


class Simulation:
    def __init__(self, scenario: Scenario, on_job_end: Callable[[], None]) -> None:
        capacity, jobs = scenario.capacity, scenario.workload.jobs
        self._on_job_end = on_job_end
        self._first_arrival = jobs[0].submit
        self._checkpoint = scenario.checkpoint
        self._left = len(jobs)
        self._agents: dict[str, SimulatedAgent] = {}
        # By the RM's id: the jobs under way, and the true durations of their stages' tasks.
        self._jobs: dict[int, tuple[TraceJob, dict[str, Sequence[float]]]] = {}
        self._mishaps = Counter[str]()
        self._examples: dict[str, str] = {}
        self._clock = clock = VirtualClock(min(capacity.start, self._first_arrival))
        self._outcome = SimulationResult(scenario.choices, scenario.seed)
        self.cluster = Cluster(
            scenario.policy,
            clock.now,
            lease_seconds=math.inf,
            seed=scenario.seed,
            convoys=False,
            placement=self._oracle() if scenario.oracle else None,
        )
        self._world = World(
            self.cluster,
            clock,
            self._outcome,
            self._true_duration,
            scenario.move_seconds,
            scenario.notice_seconds,
        )
        self._market = None
        if scenario.pool:
            self._market = Market(self._world, self._agents, capacity, scenario.pool, scenario.seed)
        else:
            for name, steps in capacity.nodes.items():
                clock.at(steps[0].time, Turn.CAPACITY, functools.partial(self._join, name, steps))
        for job in jobs:
            clock.at(job.submit, Turn.ARRIVAL, functools.partial(self._submit, job))

    def run(self) -> SimulationResult:
        clock, idle_passes = self._clock, 0
        while self._left:
            next_at = clock.next_at
            then = max(min(next_at, self.cluster.wake_at), clock.now)
            if then == math.inf or idle_passes > _MAX_IDLE_PASSES:
                raise Refused(self._why_stuck())
            stalled = next_at == math.inf or then == clock.now
            clock.now = then
            clock.run_due()
            if self._market:
                self._market.release_drained()
            decided = self._step()
            idle_passes = idle_passes + 1 if stalled and not decided else 0
            if clock.now >= self._first_arrival:
                usage = self._outcome.usage
                usage.record(clock.now, self._world.millicores, self._world.used_millicores)
        return self._conclude()

    def _step(self) -> bool:
        instructions = self.cluster.step(self._clock.now)
        for decision in instructions.decisions:
            if isinstance(decision, Grant) and decision.chance is not None:
                self._world.chances[decision.allocation.id] = decision.chance
        for record in instructions.changes.jobs.jobs.values():
            if record.state.ended and record.id in self._jobs:
                self._take_result(record)
        has_answers = False
        # Ties between endings go by the node's name.
        for name, orders in sorted(instructions.orders.items()):
            if not orders.dismiss:
                self._agents[name].obey(orders)
            if orders.stop or (orders.launches and any(each.member for each in orders.launches)):
                has_answers = True
        if has_answers:
            # The RM takes in the confirmed stops, and the peers that are ready, at its next step.
            self._clock.at(self._clock.now, Turn.ENDING, lambda: None)
        return bool(instructions.decisions)

    def _oracle(self) -> PlacementFactory:
        return lambda nodes, *_: Oracle(nodes, lambda name: self._agents[name].steps)

    def _join(self, name: str, steps: Sequence[Step]) -> None:
        self._agents[name] = SimulatedAgent(self._world, name, steps)

    def _true_duration(self, launch: Launch) -> float:
        if launch.member:
            # A peer holds its node until it is stopped.
            return math.inf
        return self._jobs[launch.job][1][launch.stage.name][launch.index - 1]

    def _submit(self, job: TraceJob) -> None:
        queue = job.queue
        if queue and not find_leaf(self.cluster.scheduler.queues, queue):
            self._note("named a queue that the configuration lacks, and ran as if with none", job)
            queue = None
        try:
            submitter = Submitter(job.user, admin=True)
            spec = spec_of(job, queue, self._checkpoint)
            manager = self.cluster.jobs.submit(spec, submitter, self._clock.now)
        except SlacktideError as error:
            self._note("could not be submitted, and so no figure counts them", job, f": {error}")
            self._count_end()
        else:
            self._jobs[manager.record.id] = job, {s.name: s.durations for s in job.stages}

    def _take_result(self, record: JobRecord) -> None:
        job, _ = self._jobs.pop(record.id)
        outcome = self._outcome
        if record.state is JobState.SUCCEEDED:
            outcome.job_ids.append(job.id)
            outcome.jcts.append(self._clock.now - job.submit)
            outcome.tasks += job.tasks
            outcome.useful_core_seconds += record.useful_core_seconds
            outcome.wasted_core_seconds += record.wasted_core_seconds
            outcome.requeues += record.requeues
            outcome.moves += record.moves
            outcome.moved_core_seconds += record.moved_core_seconds
        else:
            self._note("passed a queue's time limit, and so no figure counts them", job)
        self._count_end()

    def _count_end(self) -> None:
        self._left -= 1
        self._on_job_end()

    def _note(self, mishap: str, job: TraceJob, detail: str = "") -> None:
        self._mishaps[mishap] += 1
        self._examples.setdefault(mishap, f"The first was job {job.id[:40]!r}{detail}.")

    def _conclude(self) -> SimulationResult:
        outcome = self._outcome
        outcome.notes = [
            f"{counted(count, 'job')} {mishap}. {self._examples[mishap]}"
            for mishap, count in self._mishaps.items()
        ]
        if not outcome.jcts:
            raise InvalidInput(f"no job ran to its end: {outcome.notes[-1]}")
        outcome.pool = self._market.figures() if self._market else None
        return outcome

    def _why_stuck(self) -> str:
        number, (job, _) = next(iter(self._jobs.items()))
        stages = self.cluster.jobs.managers[number].stages
        unfinished = [stage for stage in stages if stage.request.count or stage.placed]
        need = max((stage.spec.millicores for stage in unfinished), default=0)
        most = max((agent.millicores for agent in self._agents.values()), default=0)
        cause = (
            f"has a task of {counted(format_cores(need), 'core')}, and the largest node is left "
            f"with {format_cores(most)}. A node's last row holds for ever: add one that gives "
            "cores back"
            if need > most
            else "has a task that spans more nodes than are left large enough for it"
            if any(stage.spec.nodes > 1 for stage in unfinished)
            else "has a task that no node's memory, or no queue's maximum, has room for"
        )
        stuck_at = format_duration(self._outcome.usage.times[-1] - self._first_arrival)
        return (
            f"{counted(len(self._jobs), 'job')} can never finish. {stuck_at} after the first "
            f"arrival, job {job.id[:40]!r} {cause}"
        )


def spec_of(job: TraceJob, queue: str | None, checkpoint: Checkpoint | None = None) -> JobSpec:
    stages = [
        StageSpec(
            # The RM learns run times by command, and a trace does not say which are the same.
            command=(ascii(job.id[:200]), stage.name),
            name=stage.name,
            nodes=stage.nodes,
            millicores=stage.millicores,
            memory_bytes=stage.memory_bytes,
            estimate_seconds=stage.estimate_seconds,
            array=f"1-{len(stage.durations)}",
            after=stage.after,
            checkpoint=_saving(stage, checkpoint),
        )
        for stage in job.stages
    ]
    name = printable(job.name)[:MAX_NAME]
    return JobSpec(stages=stages, name=name, queue=queue, priority=job.priority)


def _saving(stage: TraceStage, by_default: Checkpoint | None) -> Checkpoint | None:
    """The processes of a gang cannot be saved."""
    saving = stage.checkpoint or by_default
    return None if saving is Checkpoint.PROCESS and stage.nodes > 1 else saving
