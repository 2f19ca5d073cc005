"""An executor's pool against a model of its cluster, with events in every order."""

import concurrent.futures
import functools
import random
from collections import Counter, deque
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from slacktide._executor.calls import Call, CallFuture
from slacktide._executor.messages import ABANDONED
from slacktide._executor.pool import WorkerPool
from slacktide.errors import Unreachable
from slacktide.spec import TaskState as State


@dataclass
class Task:
    key: tuple
    state: State = State.PENDING
    attempts: int = 0
    exit_code: int | None = None
    node: str = "n1"
    launched: bool = False
    dials: int = 0
    line: "Line | None" = None
    # What it has said of its last batch, and the tickets and numbers that it has yet to run.
    held: list = field(default_factory=list)
    calls: deque = field(default_factory=deque)
    started: list = field(default_factory=list)
    last_ticket: int = 0

    def status(self):
        return SimpleNamespace(stage=self.key[0], index=self.key[1], detail="", **vars(self))


class Line:
    """Keeps order in each direction, but none with the job's stream or another line."""

    def __init__(self, task):
        self.key, self.attempt = task.key, task.attempts
        self.to_worker, self.to_pool = deque(), deque()

    def call(self, batch):
        self.to_worker.append(deque(batch.works.items()))

    def close(self):
        pass

    def acknowledge(self):
        self.to_worker.append("forget")

    def stop(self):
        self.to_worker.append("stop")


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.slots, self.most = self.random.randint(1, 4), self.random.randint(1, 6)
        self.pool, self.now, self.attached = WorkerPool(self, 1, self.most), 0.0, True
        self.tasks, self.lines, self.said, self.heard = {}, [], deque(), deque()
        self.futures, self.ends, self.runs = [], Counter(), Counter()
        self.doubtful, self.deaths, self.seconds = Counter(), 0, self.random.choice([0, 0.003, 1])
        # Each world has its own mix, so that some see long runs of one kind.
        faults = [self.crash, self.fail_to_start, self.requeue, self.suspend, self.cut_line]
        faults += [self.detach, self.abandon, self.linger, self.cancel_future, self.wait]
        faults += [self.hand_back, self.die_with_a_word]
        self.faults = [self.submit, *self.random.sample(faults, self.random.randint(1, 5))]

    def ask(self, stage, workers):
        def arrive():
            for index in range(1, workers + 1):
                self.tasks.setdefault((stage, index), Task((stage, index)))

        self.said.append(arrive)

    def cancel(self, stage, indices):
        if not self.attached:
            raise Unreachable("away")
        for index in indices:
            if (task := self.tasks.get((stage, index))) and not task.state.ended:
                self.change(task, State.CANCELLED)

    def last_words(self, key):
        return ""

    def change(self, task, state, exit_code=None):
        task.state, task.exit_code = state, exit_code
        if state not in (State.RUNNING, State.SUSPENDED):
            self.hang_up(task)
            self.doubtful.update(task.started)
            task.held, task.calls, task.started, task.dials = [], deque(), [], 0
        if task.launched or (state.ended and task.attempts):
            self.heard.append(functools.partial(self.pool.observe, task.status()))

    def hang_up(self, task):
        if line := task.line:
            while line.to_pool and self.random.random() < 0.5:
                line.to_pool.pop()
            line.to_pool.append(lambda: self.pool.hung_up(line))
            task.line = None

    def place(self, task):
        task.attempts += 1
        self.change(task, State.RUNNING if task.launched else State.ASSIGNED)
        if not task.launched:
            self.heard.append(lambda: self.grant(task))

    def grant(self, task):
        def arrive():
            if task.state is State.ASSIGNED:
                task.launched = wanted
                self.change(task, State.RUNNING if wanted else State.CANCELLED)

        wanted = self.pool.wants(task.key, self.now)
        self.said.append(arrive)

    def dial(self, task):
        task.dials += 1
        line, dial = Line(task), task.dials
        line.to_pool.append(lambda: self.pool.ready(line, dial, self.now))
        line.to_pool += task.held
        task.line = line
        self.lines.append(line)

    def serve(self, task):
        match message := task.line.to_worker.popleft():
            case "stop":
                self.change(task, State.SUCCEEDED, 0)
            case "forget":
                task.held = []
            case _ if message[0][0] > task.last_ticket:
                assert not task.calls
                task.held, task.started = [], []
                task.calls, task.last_ticket = message, message[-1][0]

    def run(self, task):
        def answer():
            if future := self.pool.answered(task.key, ticket, self.seconds, self.now):
                future.set_result(number)

        ticket, number = task.calls.popleft()
        self.runs[number] += 1
        task.started.append(number)
        self.say(task, answer)

    def say(self, task, word):
        task.held.append(word)
        if task.line:
            task.line.to_pool.append(word)

    def hand_back(self):
        for task in self.one_running(lambda task: len(task.calls) > 1):
            self.say(task, functools.partial(self.pool.handed_back, task.key, task.calls[1][0]))
            task.calls = deque([task.calls[0]])

    def die_with_a_word(self):
        for task in self.one_running(lambda task: task.line):
            line, ticket = task.line, task.calls[0][0] if task.calls else 0
            self.say(task, lambda line=line, ticket=ticket: self.pool.died(line, ticket))
            while line.to_pool:
                line.to_pool.popleft()()
            self.deaths += 1
            task.started = []
            self.change(task, State.FAILED, 134)

    def attach(self):
        def catch_up():
            for stage in self.pool.reattached():
                for task in self.tasks.values():
                    if task.key[0] == stage:
                        self.pool.observe(task.status())

        self.attached = True
        self.said.clear()
        self.heard = deque([catch_up])
        self.heard += (functools.partial(self.grant, t) for t in self.having(State.ASSIGNED))

    def having(self, *states):
        return [task for task in self.tasks.values() if task.state in states]

    def one_running(self, condition=lambda task: True):
        tasks = list(filter(condition, self.having(State.RUNNING)))
        return self.random.sample(tasks, min(len(tasks), 1))

    def submit(self, calls=0):
        for _ in range(calls or self.random.choice([1, 1, 8])):
            future, number = CallFuture(), len(self.futures)
            future.add_done_callback(lambda _, number=number: self.ends.update([number]))
            self.futures.append(future)
            self.pool.add(Call(number, future, number, "kind"))

    def cancel_future(self):
        for number, future in list(enumerate(self.futures))[-2:]:
            if not future.done() and future.cancel():
                self.pool.balance(self.now)
                self.pool.withdraw(number)

    def crash(self):
        for task in self.one_running():
            self.deaths += 1
            self.change(task, State.FAILED, self.random.choice([1, 137]))

    def fail_to_start(self):
        for task in self.having(State.RUNNING):
            if not task.dials:
                self.deaths += 1
                self.change(task, State.FAILED, 127)

    def requeue(self):
        for task in self.one_running():
            self.change(task, State.PENDING)

    def suspend(self):
        for task in self.one_running():
            self.change(task, State.SUSPENDED)

    def cut_line(self):
        for task in self.one_running():
            self.hang_up(task)

    def detach(self):
        self.attached = False
        for task in self.tasks.values():
            self.hang_up(task)

    def abandon(self):
        for task in self.one_running(lambda task: not (task.held or task.calls or self.attached)):
            self.change(task, State.FAILED, ABANDONED)

    def linger(self):
        """A worker is told to stop, and does not."""
        for line in self.lines:
            line.to_worker = deque(message for message in line.to_worker if message != "stop")

    def wait(self):
        self.now += 20

    def progress(self):
        """One thing that a sound cluster does next. False if there is none."""
        self.lines = [x for x in self.lines if x.to_pool or self.tasks[x.key].line is x]
        queues = [line.to_pool for line in self.lines] + [self.said, self.heard] * self.attached
        steps = [lambda queue=queue: queue.popleft()() for queue in queues if queue]
        steps += [self.attach] * (not self.attached)
        has_room = len(self.having(State.ASSIGNED, State.RUNNING)) < self.slots
        for task in self.having(State.PENDING, State.RUNNING, State.SUSPENDED):
            if task.state is State.PENDING and has_room:
                steps.append(functools.partial(self.place, task))
            elif task.state is State.SUSPENDED and has_room:
                steps.append(functools.partial(self.change, task, State.RUNNING))
            elif task.state is State.RUNNING and not task.line and self.attached:
                steps.append(functools.partial(self.dial, task))
            elif task.state is State.RUNNING and task.line and task.line.to_worker:
                steps.append(functools.partial(self.serve, task))
            if task.state is State.RUNNING and task.calls:
                steps.append(functools.partial(self.run, task))
        if steps:
            self.random.choice(steps)()
        self.pool.balance(self.now)
        assert self.pool.broken or len(self.unended()) <= self.most
        return bool(steps)

    def unended(self):
        return [task for task in self.tasks.values() if not task.state.ended]

    def settle(self):
        for _ in range(10):
            self.pool.balance(self.now)
            assert not all(self.progress() for _ in range(5_000)), "it never comes to rest"
            self.wait()


def busy_world(workers, most):
    """Each worker has been sent a call, and has not run it."""
    world = World(0)
    world.slots = world.most = most
    world.pool, serve = WorkerPool(world, 1, most), world.serve
    world.serve = lambda task: None
    world.submit(workers)
    while not all(future.running() for future in world.futures):
        world.progress()
    world.serve = serve
    return world


def world_with_batches(calls, **options):
    """Two workers know that calls are quick, and have been sent what they may take of these."""
    world = World(0)
    world.slots = world.most = 2
    world.pool, world.seconds = WorkerPool(world, 1, 2, **options), 0.0001
    while sum(bool(task.line) for task in world.tasks.values()) < 2:
        world.submit(8)
        while world.progress():
            pass
    first = len(world.futures)
    world.submit(calls)
    world.pool.balance(world.now)
    for task in world.tasks.values():
        while task.line.to_worker:
            world.serve(task)
    return world, world.futures[first:], list(world.tasks.values())


def test_small_calls_are_shared_out_ahead_and_only_the_first_of_each_batch_is_running():
    _, futures, tasks = world_with_batches(20)
    assert [len(task.calls) for task in tasks] == [10, 10]
    assert [n for n, future in enumerate(futures) if future.running()] == [0, 10]


def test_no_call_goes_ahead_if_it_may_run_only_once():
    *_, tasks = world_with_batches(20, sends_ahead=False)
    assert [len(task.calls) for task in tasks] == [1, 1]


def test_a_call_that_cannot_be_cancelled_for_sure_is_running_and_does_run():
    world, futures, _ = world_with_batches(20)
    assert (futures[5].cancel(), futures[5].running()) == (False, True)
    world.hand_back()
    world.settle()
    assert futures[5].result(timeout=0)


def test_calls_go_singly_for_a_while_after_a_cancel_that_came_too_late():
    world, futures, tasks = world_with_batches(2_000)
    assert not futures[5].cancel()
    while tasks[0].calls:
        world.run(tasks[0])
    sizes = []
    for _ in range(2):
        while tasks[0].line.to_pool:
            tasks[0].line.to_pool.popleft()()
        world.pool.balance(world.now)
        world.serve(tasks[0])
        sizes.append(len(tasks[0].calls))
        world.run(tasks[0])
        world.now += 1
    assert sizes[0] == 1 < sizes[1]


def test_the_batch_of_a_frozen_worker_waits_for_it_and_runs_once():
    world, futures, tasks = world_with_batches(20)
    world.run(tasks[0])
    tasks[0].line.to_pool.clear()
    world.slots = 0
    world.change(tasks[0], State.SUSPENDED)
    world.settle()
    assert tasks[0].state is State.SUSPENDED
    world.slots = 1
    world.hang_up(tasks[0])
    world.settle()
    assert all(future.result(timeout=0) for future in futures)
    assert set(world.runs.values()) == {1}


def test_a_death_that_no_call_can_be_blamed_for_fails_none_and_each_then_goes_alone():
    world, futures, tasks = world_with_batches(20)
    suspects = {number for _, number in tasks[0].calls}
    world.change(tasks[0], State.FAILED, 137)
    while world.progress():
        for task in world.tasks.values():
            assert len(task.calls) < 2 or suspects.isdisjoint(dict(task.calls).values())
    assert all(future.result(timeout=0) for future in futures)


def test_an_idle_worker_makes_way_at_once_for_a_frozen_call_on_its_node():
    world = busy_world(2, most=2)
    world.slots = 1
    world.suspend()
    while world.progress():
        pass
    assert [future.result(timeout=0) for future in world.futures] == [0, 1]


def test_a_pool_goes_on_when_its_one_good_worker_dies_after_others_could_not_start():
    world = busy_world(1, most=4)
    world.serve = world.dial = lambda task: None
    world.submit(3)
    for _ in range(100):
        world.progress()
        world.fail_to_start()
    assert world.deaths >= 3
    world.crash()
    del world.serve, world.dial
    world.settle()
    assert [future.result(timeout=0) for future in world.futures[1:]] == [1, 2, 3]


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_every_future_ends_once_and_every_worker_goes_whatever_the_order_of_events(first):
    for seed in range(first, first + 100):
        world = World(seed)
        for _ in range(200):
            world.random.choice(world.faults)() if world.random.random() < 0.3 else world.progress()
        world.settle()
        assert world.ends == Counter(range(len(world.futures))), seed
        assert not concurrent.futures.wait(world.futures, timeout=0).not_done, seed
        failed = 0
        for number, future in enumerate(world.futures):
            if future.cancelled():
                assert not world.runs[number], seed
            elif future.exception():
                assert isinstance(future.exception(), BrokenProcessPool), seed
                failed += 1
            else:
                assert future.result() == number, seed
        assert all(runs <= 1 + world.doubtful[n] for n, runs in world.runs.items()), seed
        if world.pool.broken:
            assert world.deaths >= 3, seed
        else:
            assert failed <= world.deaths, seed
            assert not world.unended(), seed
