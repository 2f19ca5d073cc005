"""What Slacktide promises, judged by what really ran and what the journal really holds."""

from collections import Counter, defaultdict
from typing import NamedTuple

from slacktide._version import __version__
from slacktide.spec import Checkpoint, JobSpec, TaskState
from slacktide_rm.store.bulk import recorded_key

# The maximum of the queue `capped`.
CAPPED_MILLICORES = 2000


class Broken(AssertionError):
    pass


class TaskFact(NamedTuple):
    task: tuple
    state: TaskState
    attempt: int
    node: str
    failures: int
    # The key of its checkpoint, and whether its attempt was launched with one.
    saved: str
    goes_on: bool
    # The ids of its other members, and whether only some members are held while none is ending.
    peers: tuple
    partly_frozen: bool


class Laws:
    """A task is (job, stage name, index). A user's `retry` begins a new round of it."""

    def __init__(self, world):
        # By the job's request id.
        self.specs = {}
        self.acknowledged = {}
        self.retried = set()
        # How often some things happened, to show that a run was not an idle one.
        self.seen = Counter()
        # The store's files, by key.
        self.stored = {}
        self._world = world
        self._names = {}
        self._ended_jobs = set()
        self._durable = {}
        self._rounds = Counter()
        self._round_of = {}
        self._starts, self._failures = Counter(), Counter()
        self._successes = defaultdict(set)
        self._assigned = defaultdict(set)
        self._gang_attempts = defaultdict(set)
        self._results_lost, self._given_up = set(), set()
        self._lacking = set()

    def ordered(self, orders, version):
        self.seen["older agents"] += version != __version__
        require(version == __version__ or not orders.launches, "older agent got a launch")
        for launch in (launch for launch in orders.launches if launch.follows):
            once = "at-most-once" in launch.stage.command
            require(not once, "at-most-once task waits in a convoy", launch.attempt)
            fetches = any("://" in source for source in launch.inputs)
            require(not fetches, "task with inputs to fetch waits in a convoy", launch.attempt)
            self.seen["followers with inputs"] += bool(launch.inputs)
            self.seen["followers with resources"] += bool(launch.stage.resources)
            self.seen["followers with max_failures"] += bool(launch.stage.max_failures)
            self.seen["throttled followers"] += bool(self._throttle(launch.job, launch.stage.name))

    @staticmethod
    def check_places(started, followers):
        """All that ran when a report was sent must count against its queue once it arrives."""
        for live in followers:
            attempt = live.attempt.id
            require(attempt not in started, "attempt runs that is not counted", attempt)

    def started(self, process, saved_task):
        """`saved_task` is the task whose checkpoint it was given, if any."""
        task, launch = process.task, process.launch
        attempt, checkpoint = launch.attempt, process.holding.checkpoint
        if launch.member:
            return
        self._check_origin(process, saved_task)
        self.seen["starts"] += 1
        self.seen["followers"] += bool(process.launch.follows)
        self._starts[self._round(process)] += not (
            launch.saved and checkpoint is Checkpoint.PROCESS
        )
        if "at-most-once" in process.launch.stage.command:
            require(
                self._starts[self._round(process)] == 1, "at-most-once task started twice", task
            )
        self._check_turn(task)
        if process.beyond_fencing:
            return
        fact = self._durable.get(task)
        recorded = fact and fact.state is TaskState.SUCCEEDED
        # A gang has succeeded only once its peers have confirmed that they were there to the end.
        at_hand = not launch.hosts and self._successes[task] - self._results_lost
        require(not (recorded or at_hand), "finished task ran again", task, f"as {attempt}")

    @staticmethod
    def runs(process):
        """No other copy of it, nor the process that it is a copy of, may have got further."""
        fresh = process.steps_done == len(process.steps)
        require(fresh, "a step is repeated", process.task, f"as {process.launch.attempt}")
        process.steps.append(process.launch.attempt)
        process.steps_done += 1

    @staticmethod
    def copied(folder):
        require(not folder.killed, "half-written folder saved", folder.task)

    def check_store(self):
        for fact in self._durable.values():
            self._check_stored(fact)

    def lacked_its_input(self, launch):
        """The task fails if no other node is there to try it."""
        self.seen["missing inputs"] += 1
        self._lacking.add((launch.job, launch.stage.name, launch.index))

    def exceeded_a_limit(self, process):
        self._failures[self._round(process)] += 1

    def exited(self, process):
        if process.is_bereft:
            return
        if process.cause.exit_code:
            self._failures[self._round(process)] += 1
        else:
            self._successes[process.task].add(process.launch.attempt)

    def results_destroyed(self, attempts):
        self._results_lost.update(attempts)

    def check_running(self, processes):
        processes = [process for process in processes if not process.beyond_fencing]
        self.check_fenced(processes)
        self.check_convoys(processes)
        singletons = {p.task[0] for p in processes if self._spec(p.task).singleton}
        require(len(singletons) < 2, "two singletons run at once", *singletons)
        self.check_throttles(processes)
        self.check_maximum(processes)
        tasks = [task for task, _ in {(process.task, process.gang) for process in processes}]
        if len(set(tasks)) < len(tasks):
            raise Broken(f"two attempts run at once: task {Counter(tasks).most_common(1)[0][0]}")

    def check_throttles(self, processes):
        for stage, running in Counter(task[:2] for task in {p.task for p in processes}).items():
            require(running <= (self._throttle(*stage) or running), "array passes its %N", stage)

    def check_maximum(self, processes):
        capped = (p for p in processes if self._spec(p.task).queue == "capped")
        millicores = sum(process.holding.millicores for process in capped)
        require(millicores <= CAPPED_MILLICORES, "queue runs past its maximum")

    @staticmethod
    def check_resources(processes, offered):
        """These are one machine's. A frozen task keeps what it has."""
        for name, count in offered.items():
            held = sum(process.launch.stage.resources.get(name, 0) for process in processes)
            require(held <= count, "node hands out more than it has", name)

    @staticmethod
    def check_convoys(processes):
        places = [process.launch.follows or process.launch.attempt for process in processes]
        require(len(set(places)) == len(places), "a convoy takes two places", *places)

    def check_fenced(self, processes):
        """It is only luck if nothing else has taken the place of such an attempt yet."""
        for process in processes:
            attempt = process.launch.attempt
            require(attempt not in self._given_up, "attempt runs that the RM gave up", attempt)

    @staticmethod
    def facts_of(changes):
        """A copy, since the core goes on changing its records during the commit."""
        jobs = {job.id: (job.request_id, job.state.ended) for job in changes.jobs.jobs.values()}
        tasks = [
            TaskFact(name, t.state, a.id, a.node, t.failures, recorded_key(t), a.goes_on, *gang)
            for t in changes.jobs.tasks.values()
            for a, name in [(t.attempt, (t.job, f"s{t.stage}", t.index))]
            for gang in [(tuple(peer.id for peer in a.peers), _is_partly_frozen(a))]
        ]
        return jobs, tasks, [c.node for c in changes.capacity if c.millicores is None]

    def step_of(self, facts):
        """Which step of a move the commit of these is, if any."""
        for fact in facts[1]:
            if fact.saved and (earlier := self._durable.get(fact.task)):
                if fact.saved != earlier.saved:
                    return "commit of the checkpoint"
                if fact.attempt != earlier.attempt:
                    return "commit of the launch"
        return ""

    def committed(self, facts):
        jobs, tasks, lost_nodes = facts
        for job, (name, ended) in jobs.items():
            if ended:
                self._ended_jobs.add(job)
            require(self._names.setdefault(job, name) == name, "job id used twice", job)
        require(len(set(self._names.values())) == len(self._names), "one submit made two jobs")
        for fact in tasks:
            self._take(fact)
        for node in lost_nodes:
            self._world.note("journal", node, "is lost")
            self.seen["lost nodes"] += 1
            self._results_lost |= self._assigned.pop(node, set())

    def check_journal(self, reader):
        for name, job in self.acknowledged.items():
            record = reader.job(job)
            require(record and record.request_id == name, "acknowledged job lost", job)
            # A checkpoint that cannot be used is a requeue of its own.
            if all(s.nodes > 1 and not s.checkpoint for s in self.specs[name].stages):
                once = record.requeues <= len(self._gang_attempts[job])
                require(once, "gang is requeued twice for one attempt", job)

    def _spec(self, task):
        """An RM that launches too early may have told the journal nothing of the job."""
        return self.specs.get(self._names.get(task[0]), JobSpec(stages=()))

    def _throttle(self, job, name):
        """A launch does not carry its stage's array."""
        arrays = (stage.array or "" for stage in self._spec((job,)).stages if stage.name == name)
        return int(next(arrays, "").partition("%")[2] or 0)

    def _check_origin(self, process, saved_task):
        """A task goes on from its own checkpoint, or else the journal shows that it starts over."""
        launch, fact = process.launch, self._durable.get(process.task)
        if launch.saved:
            self.seen[f"moves by {process.holding.checkpoint}"] += 1
            self.seen["at-most-once moves"] += "at-most-once" in launch.stage.command
            require(saved_task in (process.task, None), "another's checkpoint", process.task)
        else:
            require(not launch.earlier_run_seconds, "lost work is counted", process.task)
        if fact and fact.attempt == launch.attempt:
            require(launch.saved or not fact.goes_on, "task starts over in secret", process.task)

    def _check_stored(self, fact):
        if fact.saved and not fact.state.ended:
            file = self.stored.get(fact.saved)
            require(file and file.content, "recorded checkpoint is not in the store", fact.task)

    def _check_turn(self, task):
        job, name, index = task
        spec = self._spec(task)
        # A job that is retried just as it ends is never seen to have ended.
        over = self._ended_jobs | self.retried
        require(over.issuperset(spec.after_any), "task ran before a job that it awaits", task)
        self.seen["singletons"] += spec.singleton
        for partner in (p for s in spec.stages if s.name == name for p in s.after_each):
            self.seen["pairs"] += 1
            fact = self._durable.get((job, partner, index))
            require(fact and fact.state is TaskState.SUCCEEDED, "task ran before its partner", task)

    def _take(self, fact):
        task, earlier = fact.task, self._durable.get(fact.task)
        if fact == earlier:
            return
        self._world.note("journal", task, "is", fact.state, "as", fact.attempt, "on", fact.node)
        self._check_stored(fact)
        self.seen[str(fact.state)] += 1
        stage = self._spec(task).stages[int(task[1][1:])]
        if earlier and earlier.state.ended:
            if task[0] not in self.retried:
                self.seen["pardons"] += 1
                excused = earlier.state is TaskState.FAILED and not stage.at_most_once
                require(excused, "ended task came back unasked", task)
            require(earlier.state is not TaskState.SUCCEEDED, "success taken back", task)
            self._rounds[task] += 1
        if earlier and earlier.attempt != fact.attempt:
            self._given_up.update([earlier.attempt, *earlier.peers])
        if fact.state.ended or fact.state is TaskState.PENDING:
            self._given_up.update([fact.attempt, *fact.peers])
        if fact.peers:
            self.seen[f"{fact.state} gangs"] += 1
            self._gang_attempts[task[0]].add(fact.attempt)
            require(not fact.partly_frozen, "gang is partly frozen", task)
        self._durable[task] = fact
        self._round_of.setdefault(fact.attempt, self._rounds[task])
        self._assigned[fact.node].add(fact.attempt)
        charged = fact.failures + (fact.state is TaskState.FAILED and task not in self._lacking)
        own = self._failures[task, self._rounds[task]]
        require(charged <= own, "retry used without a failure", task)
        if fact.state is TaskState.FAILED:
            require(fact.failures == stage.retries, "failed with retries left", task)
        elif fact.state is TaskState.LOST:
            require(stage.at_most_once, "task lost that may run again", task)
        elif fact.state is TaskState.SUCCEEDED:
            require(fact.attempt in self._successes[task], "success that never happened", task)

    def _round(self, process):
        task = process.task
        return task, self._round_of.get(process.gang, self._rounds[task])


def _is_partly_frozen(attempt):
    is_ending = any(member.stop or member.verdict for member in attempt.members)
    return not is_ending and len({bool(member.holds) for member in attempt.members}) > 1


def require(holds, law, *about):
    if not holds:
        raise Broken(" ".join([f"{law}:", *map(str, about)]))
