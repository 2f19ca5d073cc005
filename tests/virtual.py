"""The real state machine with obedient pretend agents, on a clock that tests move by hand."""

import copy
from dataclasses import dataclass

from rm.core.cluster import Cluster
from rm.core.events import AttemptReport, Capacity, Ending, EndingKind, Hello, Report
from rm.core.instructions import Launch
from rm.core.invariants import validate
from scheduler.invariants import validate_decisions
from scheduler.routing import Submitter
from scheduler.settings import Policy
from scheduler.victims import Tenant, victims
from slacktide.spec import JobSpec, StageSpec

GIB = 2**30


def stage(name="main", cores=1, estimate=None, **fields):
    fields = {"command": ("work", name), **fields}
    return StageSpec(name=name, millicores=int(cores * 1000), estimate_seconds=estimate, **fields)


@dataclass
class Process:
    launch: Launch
    priority: int
    revision: int
    preempted: bool
    shrunk: bool = False
    run_seconds: float = 0.0

    @property
    def running(self):
        return not (self.preempted or self.shrunk)

    def report(self, ending=None):
        return AttemptReport(
            self.launch.attempt,
            True,
            self.shrunk,
            self.preempted,
            self.revision,
            self.run_seconds,
            ending,
        )


@dataclass
class Agent:
    hello: Hello
    processes: dict
    connection: int | None = None

    def apply_victim_rule(self):
        running = [p for p in self.processes.values() if p.running]
        tenants = [Tenant(p.launch.attempt, p.priority, p.launch.shape.millicores) for p in running]
        hit = [self.processes[a] for a in victims(tenants, self.hello.capacity.millicores)]
        for process in hit:
            process.shrunk = True
        return hit


class VirtualCluster:
    """Every method settles the cluster, and checks its invariants after each event."""

    def __init__(self, policy=None, lease_seconds=300.0, journal=None, **settings):
        self.now = 1000.0
        self.policy = policy or Policy(**settings)
        self.core = Cluster(self.policy, self.now, lease_seconds=lease_seconds)
        self.journal = journal
        self.agents = {}
        self.decisions = []
        # What the journal would hold, and how long the tasks of some jobs take.
        self.jobs = {}
        self.tasks = {}
        self.durations = {}

    def add_node(self, name, cores, memory=64 * GIB, **hello):
        capacity = Capacity(int(cores * 1000), memory)
        self.agents[name] = Agent(Hello(name=name, node_id=name, capacity=capacity, **hello), {})
        self.connect(name)

    def connect(self, name):
        agent = self.agents[name]
        agent.hello.attempts = frozenset(agent.processes)
        agent.connection = self.core.members.join(agent.hello, self.now)
        self.settle()
        self.report(name, attempts=[process.report() for process in agent.processes.values()])

    def disconnect(self, name):
        agent = self.agents[name]
        self.core.members.disconnect(name, agent.connection, self.now)
        agent.connection = None
        self.settle()

    def resize(self, name, cores):
        agent = self.agents[name]
        agent.hello.capacity.millicores = int(cores * 1000)
        hit = agent.apply_victim_rule()
        self.report(name, capacity=agent.hello.capacity, attempts=[p.report() for p in hit])

    def report(self, name, **fields):
        self._send(name, **fields)
        self.settle()

    def submit(self, *stages, user="ann", takes=None, after=(), queue=None, priority=3, **fields):
        """Give stages, or the fields of one. Tasks end by themselves only if `takes` is given."""
        spec = JobSpec(
            stages=stages or (stage(**fields),), queue=queue, priority=priority, after=after
        )
        submitter = user if isinstance(user, Submitter) else Submitter(user, max_priority=5)
        ended = {job: record.state for job, record in self.jobs.items()}
        job = self.core.jobs.submit(spec, submitter, self.now, ended=ended).record.id
        if takes is not None:
            self.durations[job] = takes
        self.settle()
        return job

    def manager(self, job):
        return self.core.jobs.managers[job]

    def processes(self, job=None):
        """The node and process of each attempt, oldest first."""
        found = [
            (name, process)
            for name, agent in self.agents.items()
            for process in agent.processes.values()
            if job in (None, process.launch.job)
        ]
        return sorted(found, key=lambda pair: pair[1].launch.attempt)

    def running(self, job=None):
        return sum(process.running for _, process in self.processes(job))

    def counts(self, job):
        return {str(state): count for state, count in self.jobs[job].counts.items()}

    def task(self, job, index=1, stage=0):
        return self.tasks[job, stage, index]

    def finish(self, job, index=None, exit_code=0, kind=EndingKind.EXITED, detail=""):
        """End the oldest running attempt of the job, or that of one task."""
        name, process = next(
            (name, process)
            for name, process in self.processes(job)
            if process.running and index in (None, process.launch.index)
        )
        self._end(name, process, Ending(kind, exit_code, detail))
        self.settle()

    def advance(self, seconds):
        until = self.now + seconds
        while self.now < until:
            ends = [self.now + left for left, _, _ in self._timed()]
            at = min(until, max(self.core.wake_at, self.now + 1e-3), *ends)
            for _, process in self.processes():
                process.run_seconds += (at - self.now) * process.running
            self.now = at
            for left, name, process in self._timed():
                if left < 1e-6:
                    self._end(name, process, Ending(EndingKind.EXITED, 0))
            self.settle()

    def restart(self):
        """Start a new RM from the journal. The agents have yet to connect."""
        lease = self.core.members.lease_seconds
        snapshot = self.journal.load(self.now)
        self.core = Cluster(self.policy, self.now, lease_seconds=lease, snapshot=snapshot)
        for agent in self.agents.values():
            agent.connection = None
        self.settle()

    def settle(self):
        for _ in range(1000):
            validate(self.core)
            instructions = self.core.step(self.now)
            validate(self.core)
            validate_decisions(self.core.scheduler.books, instructions.decisions)
            self.decisions += instructions.decisions
            self._record(instructions.changes)
            replied = [self._obey(name, orders) for name, orders in instructions.orders.items()]
            if not any(replied) and self.core.wake_at > self.now:
                return
        raise AssertionError("the cluster does not settle")

    def _record(self, changes):
        if self.journal:
            self.journal.commit(self.journal.encode(changes, self.now))
        self.jobs |= copy.deepcopy(changes.jobs.jobs)
        self.tasks |= copy.deepcopy(changes.jobs.tasks)

    def _timed(self):
        return [
            (self.durations[process.launch.job] - process.run_seconds, name, process)
            for name, process in self.processes()
            if process.running
            and process.launch.job in self.durations
            and self.agents[name].connection
        ]

    def _end(self, name, process, ending):
        del self.agents[name].processes[process.launch.attempt]
        self._send(name, attempts=[process.report(ending)])

    def _send(self, name, **fields):
        self.core.members.report(name, self.agents[name].connection, Report(**fields), self.now)
        validate(self.core)

    def _obey(self, name, orders):
        agent = self.agents[name]
        if orders.connection != agent.connection:
            return False
        reports, touched = [], []
        for attempt in orders.stop:
            process, ending = agent.processes.pop(attempt, None), Ending(EndingKind.STOPPED)
            reports.append(
                process.report(ending) if process else AttemptReport(attempt, False, ending=ending)
            )
        for hold in orders.holds:
            process = agent.processes[hold.attempt]
            if hold.revision > process.revision:
                process.revision, process.preempted = hold.revision, hold.suspend
                process.shrunk &= hold.suspend
            touched.append(process)
        for launch in orders.launches:
            process = Process(launch, launch.priority, launch.revision, launch.suspend)
            touched.append(agent.processes.setdefault(launch.attempt, process))
        for attempt, priority in orders.priorities.items():
            if attempt in agent.processes:
                agent.processes[attempt].priority = priority
        reports += [process.report() for process in touched + agent.apply_victim_rule()]
        if reports:
            self._send(name, attempts=reports)
        return bool(reports)
