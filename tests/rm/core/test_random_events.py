"""Users, operators and faults all at once, and then a calm in which every job must end."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from slacktide._protocol.messages import Ending, EndKind
from slacktide.errors import Refused
from slacktide.spec import Checkpoint, JobSpec, TaskState
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm.core.explain import tasks as explain
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import Fraction
from tests import strategies
from tests.strategies import PICK, PRIORITIES, STAGE_FIELDS, USERS, examples, one_of, pick
from tests.virtual import GIB, VirtualCluster, stage

LEASE = 20
# Thousands of commits to a disk would be most of the test's time.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
EXTRAS = one_of(
    {},
    {},
    {"array": "1-5%2"},
    {"array": "0-9:3"},
    {"array": None, "each_input": ("/in/a", "/in/b", "/in/c")},
    {"retries": 1, "at_most_once": False},
    {"checkpoint": Checkpoint.PROCESS},
    {"checkpoint": Checkpoint.PROCESS, "array": None, "each_input": ("/in/a", "/in/b", "/in/c")},
    {"checkpoint": Checkpoint.SELF, "at_most_once": False, "checkpoint_every_seconds": 7},
    {"checkpoint": Checkpoint.SELF, "at_most_once": False, "retries": 1, "grace_seconds": 3},
)
FAILURES = one_of(EndKind.EXITED, EndKind.OUT_OF_MEMORY, EndKind.START_FAILED)
REFUSALS = one_of(None, EndKind.UNSUITABLE, EndKind.INPUT_MISSING, EndKind.CANNOT_RESTORE)


def unlimited(queue):
    children = tuple(map(unlimited, queue.children))
    return dataclasses.replace(queue, max=Fraction(1), children=children)


class RandomEvents(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(dir=IN_MEMORY))
        self.journal = Journal(Path(folder) / "journal.db")
        self.cleanup.callback(self.journal.close)
        self.cluster = None
        self.succeeded = {}

    @initialize(policy=strategies.policies(), nodes=strategies.NODES, extra=EXTRAS)
    def start(self, policy, nodes, extra):
        self.cluster = VirtualCluster(policy, LEASE, self.journal)
        for number, node in enumerate(nodes):
            obstacle = "it has no criu" if number == 1 else ""
            self.cluster.add_node(f"n{number}", checkpoint_obstacle=obstacle, **node)
        self.submit([({"tasks": 9}, extra)], 0, "ann", 2, None, 20, chained=False)

    def live_job(self, number):
        return pick(self.cluster.core.jobs.managers, number)

    def has_jobs(self):
        return bool(self.cluster.core.jobs.managers)

    def connected(self, number):
        return pick((n for n, agent in self.cluster.agents.items() if agent.connection), number)

    def some_queue(self, number):
        return pick(strategies.leaves(self.cluster.policy.queues), number)

    @rule(
        fields=st.lists(st.tuples(STAGE_FIELDS, EXTRAS), min_size=1, max_size=3),
        queue=PICK,
        user=USERS,
        priority=PRIORITIES,
        after=st.none() | st.none() | PICK,
        takes=one_of(20, 3, 100),
        chained=st.booleans(),
    )
    def submit(self, fields, queue, user, priority, after, takes, chained):
        stages = [
            stage(f"s{n}", **each | extra, after=[f"s{n - 1}"] if n and chained else [])
            for n, (each, extra) in enumerate(fields)
        ]
        after = [] if after is None else [pick(self.cluster.jobs, after)]
        queue = self.some_queue(queue)
        self.cluster.submit(
            *stages, queue=queue, user=user, priority=priority, takes=takes, after=after
        )

    @rule(fields=STAGE_FIELDS, queue=PICK, priority=one_of(5, 4))
    def submit_urgent(self, fields, queue, priority):
        self.submit([(fields, {})], queue, "bob", priority, None, 20, chained=False)

    @rule(queue=PICK, priority=PRIORITIES, fields=STAGE_FIELDS)
    def open_managed_job(self, queue, priority, fields):
        cluster = self.cluster
        spec = JobSpec(stages=(), queue=self.some_queue(queue), priority=priority)
        manager = cluster.core.jobs.submit(
            spec, Submitter("cy", (), True), cluster.now, managed=True
        )
        cluster.core.managed.ask(manager, stage(command=(), **fields), cluster.now)
        cluster.durations[manager.record.id] = 10
        cluster.settle()

    @precondition(lambda self: self.cluster.grants)
    @rule(number=PICK, launch=one_of(True, True, False))
    def use_grant(self, number, launch):
        cluster = self.cluster
        task = cluster.grants.pop(number % len(cluster.grants))
        if manager := cluster.core.jobs.managers.get(task.job):
            if launch:
                cluster.core.managed.launch(manager, task.attempt.id, ["work"])
            else:
                cluster.core.managed.release(manager, task.attempt.id, cluster.now)
            cluster.settle()

    @precondition(has_jobs)
    @rule(job=PICK, tasks=one_of("", "1", "2-4"), whole=st.booleans())
    def cancel(self, job, tasks, whole):
        job = self.live_job(job)
        self.cluster.cancel(
            job, "" if whole else self.cluster.manager(job).stages[0].spec.name, tasks
        )

    @rule(job=PICK, limits=one_of({}, {"millicores": 2000}, {"memory_bytes": 2 * GIB}))
    def retry(self, job, limits):
        with contextlib.suppress(Refused):
            self.cluster.retry(pick(self.cluster.jobs, job), **limits)

    @precondition(has_jobs)
    @rule(job=PICK, held=st.booleans(), priority=PRIORITIES)
    def hold_and_prioritise(self, job, held, priority):
        job = self.live_job(job)
        with self.cluster.at_once():
            self.cluster.hold(job, held)
            self.cluster.prioritise(job, priority)

    @precondition(lambda self: self.cluster.running())
    @rule(number=PICK, kind=FAILURES)
    def fail_a_task(self, number, kind):
        job = pick((p.launch.job for _, p in self.cluster.processes() if p.running), number)
        self.cluster.finish(job, exit_code=1, kind=kind)

    @rule(seconds=one_of(1, 4, 16, 30))
    def wait(self, seconds):
        self.cluster.advance(seconds)

    @rule(node=PICK, cores=one_of(4, 0, 1, 2, 8), memory=one_of(None, None, 2 * GIB, 16 * GIB))
    def resize(self, node, cores, memory):
        self.cluster.resize(pick(self.cluster.agents, node), cores, memory)

    @rule(node=PICK, kind=REFUSALS)
    def begin_to_refuse(self, node, kind):
        agent = self.cluster.agents[pick(self.cluster.agents, node)]
        if kind is EndKind.CANNOT_RESTORE:
            agent.refuse = lambda launch: launch.saved and Ending(kind)
        else:
            agent.refuse = lambda launch: kind and launch.index % 2 and Ending(kind)

    @rule(node=PICK, seconds=one_of(0, 2, 10), failure=one_of("", "", "no room"))
    def change_how_it_saves(self, node, seconds, failure):
        agent = self.cluster.agents[pick(self.cluster.agents, node)]
        agent.save_seconds = agent.exit_seconds = seconds
        agent.save_failure = failure

    @rule()
    def lose_the_store(self):
        self.cluster.store.blobs.clear()

    @precondition(has_jobs)
    @rule(job=PICK, by_itself=st.booleans())
    def requeue(self, job, by_itself):
        with contextlib.suppress(Refused):
            self.cluster.requeue(self.live_job(job), by_itself=by_itself)

    @rule(node=PICK, fault=one_of("disconnect", "lag", "lag", "catch_up", "reboot", "leave"))
    def upset_a_node(self, node, fault):
        if name := self.connected(node):
            getattr(self.cluster, fault)(name)

    @rule(node=PICK)
    def reconnect(self, node):
        self.cluster.connect(pick(self.cluster.agents, node))

    @rule(node=PICK, deadline=one_of(None, 0, 10), undo=st.booleans())
    def drain(self, node, deadline, undo):
        name = pick(self.cluster.agents, node)
        self.cluster.undrain(name) if undo else self.cluster.drain(name, deadline)

    @rule(policy=strategies.policies(), keep_queues=st.booleans())
    def reload(self, policy, keep_queues):
        if keep_queues:
            policy = dataclasses.replace(policy, queues=self.cluster.policy.queues)
        with contextlib.suppress(Refused):
            self.cluster.reload(policy)

    @rule(reconnect=st.booleans())
    def restart(self, reconnect):
        cluster = self.cluster
        before = {job: dict(m.record.counts) for job, m in cluster.core.jobs.managers.items()}
        cluster.restart()
        assert {job: m.record.counts for job, m in cluster.core.jobs.managers.items()} == before
        for name in cluster.agents if reconnect else ():
            cluster.connect(name)

    @invariant()
    def a_success_stands(self):
        for key, task in self.cluster.tasks.items():
            if key in self.succeeded or task.state is TaskState.SUCCEEDED:
                assert task.state is TaskState.SUCCEEDED
                assert self.succeeded.setdefault(key, task.attempt.id) == task.attempt.id

    @invariant()
    def the_records_know_what_each_checkpoint_holds(self):
        blobs = self.cluster.store.blobs
        for task in self.cluster.tasks.values():
            assert not (task.saved and task.state.ended)
            if task.saved and task.saved.key in blobs:
                assert task.progress_seconds == pytest.approx(blobs[task.saved.key], abs=0.01)

    @invariant()
    def why_always_names_the_limit(self):
        core = self.cluster.core
        for manager in core.jobs.managers.values():
            explanations = explain.unended(core, manager, "", ALL_TASKS, self.cluster.now)
            unended = sum(n for state, n in manager.record.counts.items() if not state.ended)
            assert sum(len(explanation.tasks) for explanation in explanations) == unended
            assert "starting" not in {explanation.verdict.reason for explanation in explanations}

    def teardown(self):
        with self.cleanup:
            if self.cluster:
                self.calm_down()
                self.check_every_job_ends()

    def calm_down(self):
        """Steady nodes, one of which can hold any task, and no limits or holds."""
        cluster = self.cluster
        for name, agent in list(cluster.agents.items()):
            agent.refuse = None
            cluster.connect(name)
            cluster.resize(name, 8, 64 * GIB)
            cluster.undrain(name)
        cluster.add_node("large", 16, resources={"gpu": 4}, labels={"disk": "ssd"})
        queues = tuple(map(unlimited, cluster.policy.queues))
        cluster.reload(dataclasses.replace(cluster.policy, queues=queues))
        with cluster.at_once():
            for job, manager in cluster.core.jobs.managers.items():
                cluster.hold(job, False)
                if manager.record.managed:
                    cluster.core.managed.detach(job, cluster.now + LEASE)

    def check_every_job_ends(self):
        cluster = self.cluster
        for _ in range(300):
            if not self.has_jobs():
                break
            cluster.advance(100)
        assert all(record.state.ended for record in cluster.jobs.values())
        assert not any(agent.processes or agent.ended for agent in cluster.agents.values())
        assert not any(cluster.scheduler_state.queues.root.used.values())
        assert not self.journal.load(cluster.now).jobs


TestRandomEvents = RandomEvents.TestCase
TestRandomEvents.settings = settings(max_examples=examples(12), stateful_step_count=40)
