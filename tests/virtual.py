"""The real cores of the server and of its nodes, on a clock that tests move by hand."""

import contextlib

import msgspec

from slacktide._formats.indices import parse_selection
from slacktide._protocol.messages import Capacity, Ending, EndKind, Hello, Report
from slacktide.spec import JobSpec, StageSpec
from slacktide_jobmanager.records import StoredJob
from slacktide_jobmanager.sizes import NewLimits
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.invariants import validate
from slacktide_rm.core.records import Drain
from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.invariants import validate_decisions
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import Policy, QueueSettings
from tests.virtual_agent import Agent, Store

GIB = 2**30
ADMIN = Submitter("root", admin=True)
ONE_QUEUE = (QueueSettings(name="all"),)


def stage(name="main", cores=1, estimate=None, tasks=None, **fields):
    fields = {"command": ("work", name), "array": tasks and f"1-{tasks}", **fields}
    return StageSpec(name=name, millicores=int(cores * 1000), estimate_seconds=estimate, **fields)


def cluster_of(*cores, **settings):
    """With nodes n1, n2 and so on."""
    cluster = VirtualCluster(**settings)
    for number, count in enumerate(cores, 1):
        cluster.add_node(f"n{number}", count)
    return cluster


class VirtualCluster:
    """Every method settles the cluster, and checks its invariants after each event."""

    def __init__(self, policy=None, lease_seconds=300.0, journal=None, convoys=True, **settings):
        self.now = 1000.0
        self.policy = policy or Policy(**settings)
        self.core = Cluster(self.policy, self.now, lease_seconds=lease_seconds, convoys=convoys)
        self.journal = journal
        self.agents = {}
        self.store = Store()
        self.decisions = []
        # Tasks of program-managed jobs that were granted a place.
        self.grants = []
        # Called with the decisions of each pass, before any agent hears of them.
        self.on_pass = lambda decisions: None
        # What the journal would hold, and how long the tasks of some jobs take.
        self.jobs = {}
        self.tasks = {}
        self.durations = {}
        self._job_specs, self._stages, self._stage_specs = {}, {}, {}
        self._paused = False

    @property
    def scheduler_state(self):
        return self.core.scheduler._state

    # What nodes and operators do.

    def add_node(self, name, cores, memory=64 * GIB, **hello):
        capacity = Capacity(int(cores * 1000), memory)
        hello = Hello(name=name, node_id=name, capacity=capacity, **hello)
        self.agents[name] = Agent(hello, lambda: self.now, self.store)
        self.connect(name)
        return self.agents[name]

    def connect(self, name):
        agent = self.agents[name]
        agent.cut_off()
        agent.connection = self.core.members.join(agent.say_hello(), self.now)
        self.settle()

    def disconnect(self, name):
        agent = self.agents[name]
        self.core.members.disconnect(name, agent.connection, self.now)
        agent.cut_off()
        self.settle()

    def reboot(self, name):
        """It comes back with a new keeper, and nothing else."""
        self.disconnect(name)
        self.agents[name].reboot()
        self.connect(name)

    def leave(self, name):
        self.agents[name].leave()
        self._pass_on_news(name)
        self.settle()

    def evict(self, name, seconds):
        self.agents[name].evict(seconds)
        self._pass_on_news(name)
        self.settle()

    def resize(self, name, cores, memory=None):
        agent = self.agents[name]
        agent.resize(int(cores * 1000), memory or agent.hello.capacity.memory_bytes)
        self._pass_on_news(name)
        self.settle()

    def lag(self, name):
        """Hold up the messages to and from a node until `catch_up`. A disconnect loses them."""
        self.agents[name].lagging = True

    def catch_up(self, name):
        agent = self.agents[name]
        reports, agent.outbox, agent.lagging = agent.outbox, [], False
        for report in reports:
            self._send(name, report)
        self.settle()

    def report(self, name, **fields):
        """One that the node's core had no part in."""
        self._send(name, Report(**fields))
        self.settle()

    def drain(self, name, deadline=None):
        self.core.members.drain(name, Drain("", None if deadline is None else self.now + deadline))
        self.settle()

    def undrain(self, name):
        self.core.members.drain(name, None)
        self.settle()

    def reload(self, policy=None, **settings):
        policy = policy or Policy(**settings)
        self.core.reconfigure(policy, self.core.members.lease_seconds, self.now)
        self.policy = policy
        self.settle()

    def restart(self):
        """Start a new RM from the journal. The agents have yet to connect."""
        lease = self.core.members.lease_seconds
        snapshot = self.journal.load(self.now)
        self.core = Cluster(self.policy, self.now, lease_seconds=lease, snapshot=snapshot)
        for agent in self.agents.values():
            agent.cut_off()
        self.settle()

    # What users and their tasks do.

    def submit(
        self, *stages, user="ann", takes=None, after=(), queue=None, priority=3, job="", **fields
    ):
        """Give stages, or the fields of one. Tasks end by themselves only if `takes` is given."""
        stages = stages or (stage(**fields),)
        spec = JobSpec(stages=stages, name=job, queue=queue, priority=priority, after=after)
        submitter = user if isinstance(user, Submitter) else Submitter(user, max_priority=5)
        manager = self.core.jobs.submit(spec, submitter, self.now, ended=self._states(after))
        if takes is not None:
            self.durations[manager.record.id] = takes
        self.settle()
        return manager.record.id

    def cancel(self, job, stage="", tasks=""):
        among = parse_selection(tasks)
        count = self.core.jobs.cancel(self.manager(job), stage, among, "ann", self.now)
        self.settle()
        return count

    def retry(self, job, stage="", **limits):
        ended = [
            _copy(task)
            for (owner, _, _), task in self.tasks.items()
            if owner == job and task.state in UNSUCCESSFUL
        ]
        holder = self.core.jobs.managers.get(job) or self._stored(job)
        states = self._states(holder.record.blocked_on)
        count = self.core.jobs.retry(holder, stage, ended, NewLimits(**limits), states, self.now)
        self.settle()
        return count

    def requeue(self, job, tasks="", **how):
        among = parse_selection(tasks)
        count = self.core.controls.requeue(self.manager(job), "", among, "ann", self.now, **how)
        self.settle()
        return count

    def signal(self, job, signal, tasks=""):
        count = self.core.controls.signal(self.manager(job), "", parse_selection(tasks), signal)
        self.settle()
        return count

    def hold(self, job, held=True):
        self.core.jobs.set_held(self.manager(job), held, self.now)
        self.settle()

    def prioritise(self, job, priority, by=ADMIN):
        self.core.jobs.set_priority(self.manager(job), priority, by)
        self.settle()

    def finish(
        self, job, index=None, exit_code=0, kind=EndKind.EXITED, detail="", stage=None, member=0
    ):
        """End the oldest running attempt of the job, or that of one task."""
        name, process = next(
            (name, process)
            for name, process in self.processes(job)
            if process.running
            and process.launch.member == member
            and index in (None, process.launch.index)
            and stage in (None, process.launch.stage.name)
        )
        self.agents[name].end(process, Ending(kind, exit_code, detail))
        self._pass_on_news(name)
        self.settle()

    # What there is to see.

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

    def where(self, job):
        return [name for name, _ in self.processes(job)]

    def state(self, job):
        return str(self.jobs[job].state)

    def counts(self, job):
        return {str(state): count for state, count in self.jobs[job].counts.items()}

    def task(self, job, index=1, stage=0):
        return self.tasks[job, stage, index]

    def why(self, job, stage=0):
        return self.core.scheduler.diagnose(self.manager(job).stages[stage].request, self.now)

    def node_state(self, name):
        return str(self.core.members.state_of(self.core.members.find(name)))

    def granted(self):
        """The job of each grant so far."""
        return [d.allocation.job.id for d in self.decisions if isinstance(d, Grant)]

    # Time, and the traffic between the core and the agents.

    @contextlib.contextmanager
    def at_once(self):
        """The events inside all come before the next pass."""
        self._paused = True
        yield
        self._paused = False
        self.settle()

    def advance(self, seconds):
        until = self.now + seconds
        while self.now < until:
            ends = [self.now + left for left, _, _ in self._timed()]
            alarms = (at for a in self.agents.values() for at in a.alarms)
            ends += [at for at in alarms if at > self.now]
            at = min(until, max(self.core.wake_at, self.now + 1e-3), *ends)
            for _, process in self.processes():
                process.run_seconds += (at - self.now) * process.running
            self.now = at
            for left, name, process in self._timed():
                if left < 1e-6:
                    self.agents[name].end(process, Ending(EndKind.EXITED, 0))
            for name in self.agents:
                self._pass_on_news(name)
            self.settle()

    def settle(self):
        if self._paused:
            return
        for _ in range(1000):
            validate(self.core)
            instructions = self.core.step(self.now)
            validate(self.core)
            validate_decisions(self.scheduler_state, instructions.decisions)
            self.on_pass(instructions.decisions)
            self.decisions += instructions.decisions
            self.grants += map(_copy, instructions.grants)
            self._record(instructions.changes)
            for name, orders in instructions.orders.items():
                if orders.connection == self.agents[name].connection:
                    self.agents[name].inbox.append(orders)
            replied = [self._obey(name) for name in self.agents]
            self._check_no_task_runs_twice()
            if not any(replied) and self.core.wake_at > self.now:
                return
        raise AssertionError("the cluster does not settle")

    def _check_no_task_runs_twice(self):
        launches = [process.launch for _, process in self.processes() if process.running]
        attempts = {(x.job, x.stage.name, x.index, x.attempt - x.member) for x in launches}
        assert len({attempt[:3] for attempt in attempts}) == len(attempts)

    def _record(self, changes):
        if self.journal:
            self.journal.commit(self.journal.encode(changes, self.now))
        jobs = changes.jobs
        self._job_specs |= jobs.job_specs
        self._stage_specs |= jobs.stage_specs
        for kept, changed in (
            (self.jobs, jobs.jobs),
            (self.tasks, jobs.tasks),
            (self._stages, jobs.stages),
        ):
            kept.update((key, _copy(record)) for key, record in changed.items())

    def _stored(self, job):
        keys = sorted(key for key in self._stages if key[0] == job)
        stages = [(self._stage_specs[key], _copy(self._stages[key])) for key in keys]
        return StoredJob(_copy(self.jobs[job]), self._job_specs[job], stages)

    def _states(self, jobs):
        return {job: self.jobs[job].state for job in jobs if job in self.jobs}

    def _timed(self):
        return [
            (self.durations[process.launch.job] - process.progress, name, process)
            for name, process in self.processes()
            if process.running
            and process.launch.job in self.durations
            and not process.launch.member
        ]

    def _send(self, name, report):
        agent = self.agents[name]
        if agent.lagging:
            agent.outbox.append(report)
        elif agent.connection:
            self.core.members.report(name, agent.connection, report, self.now)
            validate(self.core)

    def _pass_on_news(self, name):
        """Returns whether there was any."""
        agent = self.agents[name]
        agent.settle()
        reports = list(iter(agent.next_report, None))
        for report in reports:
            self._send(name, report)
        return bool(reports)

    def _obey(self, name):
        agent, replied = self.agents[name], False
        while agent.inbox and not agent.lagging:
            orders = agent.inbox.pop(0)
            agent.hear(orders.message(1, "virtual"))
            if orders.dismiss:
                agent.cut_off()
            replied |= self._pass_on_news(name)
        return replied


def _copy(record):
    """By way of its stored form."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=type(record))
