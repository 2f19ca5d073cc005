import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide._protocol.messages import (
    AttemptUsage,
    Capacity,
    Ending,
    EndKind,
    Hello,
    Hold,
    HoldOrder,
    Launch,
    Orders,
    Welcome,
)
from slacktide_nodeagent.core.attempt import HeldAttempt, Holding, Phase
from slacktide_nodeagent.core.instructions import (
    Eviction,
    Fetch,
    ForgetAttempts,
    Reconnect,
    Release,
    RenewLease,
    Start,
    StopAttempt,
    UpdateHolding,
)
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from tests.nodeagent.launches import template

LEASE = 60
MACHINE = Hello(name="n1", capacity=Capacity(4000, 100))


def launch(attempt, cores=1, suspend=False, **fields):
    return Launch(attempt, template(cores * 1000, **fields), suspend=suspend)


class Bench:
    """A node, with the test as its RM and a keeper that does as it is told at once."""

    def __init__(self, cores=4, max_processes=100, **inheritance):
        self.node = NodeCore({"gpu": 2})
        self.now = 100.0
        self.spawned, self.stopping, self.seen, self.told = {}, {}, [], {}
        self.node.resize(cores * 1000, 100, self.now)
        self.node.adopt(
            Inheritance(keeper_id="k", max_processes=max_processes, **inheritance), self.now
        )

    def connect(self, incarnation="a", epoch=1, **orders):
        hello = self.node.hello(MACHINE, self.now)
        self.node.welcome(Welcome(incarnation, LEASE, Orders(epoch=epoch, **orders)), self.now)
        self.settle()
        return hello

    def order(self, epoch=1, **orders):
        self.node.obey(Orders(epoch=epoch, **orders), self.now)
        return self.settle()

    def launch(self, *launches):
        return self.order(launches=launches)

    def resize(self, cores, memory=100):
        self.node.resize(cores * 1000, memory, self.now)
        return self.settle()

    def end(self, attempt):
        del self.spawned[attempt]
        self.node.ended(attempt, Ending(self.stopping.pop(attempt, EndKind.EXITED)))
        return self.settle()

    def wait(self, seconds):
        self.now += seconds
        return self.settle()

    def settle(self):
        instructions = self.node.settle(self.now)
        for instruction in instructions:
            match instruction:
                case Start(launch, holding):
                    assert launch.attempt not in self.spawned
                    self.spawned[launch.attempt] = holding
                    self.node.started(launch.attempt, self.now)
                case UpdateHolding(attempt, holding):
                    self.spawned[attempt] = holding
                case StopAttempt(attempt, kind):
                    self.stopping[attempt] = kind
        self.seen += instructions
        self.node.validate()
        return instructions

    def report(self):
        report = self.node.report(self.now)
        self.told.update((entry.attempt, entry) for entry in report.attempts)
        return report

    def state(self, attempt):
        self.report()
        return self.told[attempt]

    @property
    def running(self):
        return {attempt for attempt, holding in self.spawned.items() if not holding.holds}


@pytest.fixture
def bench():
    made = Bench()
    made.connect()
    return made


def kinds(instructions):
    return [type(instruction) for instruction in instructions]


@pytest.mark.parametrize(
    ("second", "lacking"),
    [
        (launch(2, cores=2), "cores"),
        (launch(2, memory_bytes=41), "memory"),
        (launch(2, resources={"gpu": 1}), "gpu"),
        (launch(2, resources={"fpga": 1}), "fpga"),
    ],
)
def test_a_launch_that_does_not_fit_is_declined(bench, second, lacking):
    bench.launch(launch(1, cores=3, memory_bytes=60, resources={"gpu": 2}), second)
    assert bench.running == {1}
    assert bench.state(2).ending.kind is EndKind.NO_ROOM
    assert lacking in bench.state(2).ending.detail


def test_a_repeated_launch_never_runs_twice(bench):
    bench.launch(launch(1), launch(1))
    bench.end(1)
    bench.launch(launch(1))
    bench.order(forget=[1])
    bench.launch(launch(1))
    assert kinds(bench.seen).count(Start) == 1


def test_a_stop_for_an_unknown_attempt_is_confirmed_and_bars_its_launch(bench):
    bench.order(stop=[9])
    assert bench.state(9).ending.kind is EndKind.STOPPED
    assert bench.launch(launch(9)) == []


def test_a_launch_waits_for_the_attempt_that_is_stopped_to_make_room(bench):
    bench.launch(launch(1, resources={"gpu": 2}))
    bench.order(stop=[1], launches=[launch(2, resources={"gpu": 1})])
    assert bench.running == {1}
    bench.end(1)
    assert bench.running == {2}


def test_a_victim_is_frozen_before_its_replacement_starts(bench):
    bench.launch(launch(1, cores=4))
    instructions = bench.order(holds=[HoldOrder(1, 1, True)], launches=[launch(2, cores=4)])
    assert kinds(instructions) == [UpdateHolding, Start]
    assert bench.state(1).holds == {Hold.PREEMPT}


def test_a_suspended_task_keeps_its_devices(bench):
    bench.launch(launch(1, resources={"gpu": 1}))
    bench.order(holds=[HoldOrder(1, 1, True)])
    bench.launch(launch(2, resources={"gpu": 1}), launch(3, resources={"gpu": 1}))
    assert [bench.spawned[attempt].devices["gpu"] for attempt in (1, 2)] == [[0], [1]]
    assert bench.state(3).ending.kind is EndKind.NO_ROOM


def test_a_shrink_freezes_the_lowest_priority_and_then_the_youngest(bench):
    bench.launch(launch(1), launch(2), launch(3), launch(4))
    bench.order(priorities={1: 1})
    bench.resize(2)
    assert bench.running == {2, 3}
    assert bench.state(4).holds == {Hold.SHRINK}


def test_memory_that_shrinks_stops_tasks_even_if_frozen(bench):
    bench.launch(launch(1, memory_bytes=50), launch(2, memory_bytes=50))
    bench.resize(1)
    bench.resize(1, memory=60)
    assert bench.stopping == {2: EndKind.EVICTED}


def test_the_agent_lifts_a_shrink_hold_alone_only_while_disconnected(bench):
    bench.launch(launch(1), launch(2))
    bench.order(holds=[HoldOrder(2, 1, True)])
    bench.resize(0)
    bench.resize(4)
    assert bench.running == set()
    bench.node.disconnect()
    bench.settle()
    assert bench.running == {1}


def test_a_resume_that_no_longer_fits_leaves_a_shrink_hold(bench):
    bench.launch(launch(1))
    bench.order(holds=[HoldOrder(1, 1, True)])
    bench.resize(0)
    bench.order(holds=[HoldOrder(1, 2, False)])
    assert (bench.state(1).holds, bench.state(1).revision) == ({Hold.SHRINK}, 2)


def test_a_resume_may_take_the_cores_of_a_suspension_later_in_the_same_orders(bench):
    bench.launch(launch(1, cores=4, suspend=True), launch(2, cores=4))
    bench.order(holds=[HoldOrder(1, 1, False), HoldOrder(2, 1, True)])
    assert bench.running == {1}


def test_a_stale_hold_order_is_answered_but_not_applied(bench):
    bench.launch(launch(1))
    bench.order(holds=[HoldOrder(1, 2, False)])
    bench.report()
    bench.order(holds=[HoldOrder(1, 1, True)])
    [entry] = bench.report().attempts
    assert (entry.holds, entry.revision) == (set(), 2)


def test_an_attempt_starts_only_once_its_inputs_are_here(bench):
    assert kinds(bench.launch(launch(1, inputs=["http://h/a"]))) == [Fetch]
    bench.node.inputs_ready(1)
    assert kinds(bench.settle()) == [Start]


def test_a_shrink_hands_back_an_attempt_that_has_not_started(bench):
    bench.launch(launch(1, inputs=["http://h/a"]))
    assert bench.resize(0) == [Release(1)]
    assert bench.state(1).ending.kind is EndKind.NO_ROOM


def test_run_time_leaves_out_the_time_frozen(bench):
    bench.launch(launch(1))
    bench.wait(3)
    bench.resize(0)
    bench.wait(10)
    bench.resize(1)
    bench.order(holds=[HoldOrder(1, 1, False)])
    bench.wait(2)
    assert bench.state(1).run_seconds == 5


def test_the_lease_counts_from_when_the_acknowledged_report_was_sent(bench):
    bench.wait(10)
    sent, sequence = bench.now, bench.report().sequence
    bench.wait(10)
    bench.report()
    assert bench.order(acknowledged=sequence) == [RenewLease(sent + LEASE, False, "a", 1)]
    assert bench.order(acknowledged=sequence) == []


def test_orders_that_come_after_the_lease_are_not_obeyed(bench):
    bench.launch(launch(1))
    sequence = bench.report().sequence
    bench.now += LEASE
    assert kinds(bench.order(acknowledged=sequence, launches=[launch(2)])) == [Reconnect]


def test_a_fenced_node_stops_what_is_unwanted_before_it_thaws(bench):
    bench.launch(launch(1), launch(2))
    bench.wait(LEASE + 30)
    bench.seen.clear()
    bench.connect(stop=[1])
    assert bench.seen == [
        StopAttempt(1, EndKind.STOPPED, ""),
        RenewLease(bench.now + LEASE, True, "a", 1),
    ]
    assert (bench.state(2).holds, bench.state(2).run_seconds) == (set(), LEASE)


def test_a_welcome_that_outlasted_its_lease_thaws_nothing(bench):
    bench.node.hello(MACHINE, bench.now)
    bench.wait(LEASE)
    bench.node.welcome(Welcome("a", LEASE, Orders(epoch=1, launches=[launch(1)])), bench.now)
    assert kinds(bench.settle()) == [Reconnect]


def test_an_older_epoch_is_refused_but_a_new_incarnation_starts_again(bench):
    bench.connect(epoch=5)
    assert kinds(bench.order(epoch=4, launches=[launch(1)])) == [Reconnect]
    bench.connect(epoch=4, launches=[launch(1)])
    assert not bench.running
    bench.connect("b", epoch=1, launches=[launch(1)])
    assert bench.running == {1}


def test_a_new_incarnation_is_obeyed_only_once_the_old_attempts_are_gone(bench):
    bench.launch(launch(1))
    bench.connect("b", launches=[launch(1), launch(2)])
    assert (set(bench.stopping), bench.running, bench.node.may_connect) == ({1}, {1}, False)
    assert ForgetAttempts([1]) in bench.end(1)
    assert bench.connect("b", launches=[launch(1)]).attempts == []
    assert bench.running == {1}


def test_a_result_is_reported_on_every_stream_until_it_is_forgotten(bench):
    bench.launch(launch(1))
    bench.end(1)
    bench.report()
    assert bench.connect().attempts == [1]
    assert [entry.attempt for entry in bench.report().attempts] == [1]
    assert bench.order(forget=[1]) == [ForgetAttempts([1])]
    assert bench.connect().attempts == []


def test_thousands_of_results_are_split_over_reports(bench):
    for attempt in range(1000):
        bench.launch(launch(attempt))
        bench.node.ended(attempt, Ending(EndKind.EXITED, stdout_tail=bytes(4096)))
    sizes = []
    while bench.node.has_news:
        sizes.append(len(bench.report().attempts))
    assert sum(sizes) == 1000
    assert max(sizes) * 4096 < 2**20


def test_a_leaving_node_reports_its_evictions_together_with_its_leaving(bench):
    bench.launch(launch(1), launch(2))
    bench.node.leave()
    bench.launch(launch(3))
    bench.end(1)
    heartbeat = bench.report()
    assert (heartbeat.attempts, heartbeat.leaving) == ([], False)
    bench.end(2)
    assert bench.report().leaving
    endings = [bench.told[attempt].ending.kind for attempt in (1, 2, 3)]
    assert endings == [EndKind.EVICTED, EndKind.EVICTED, EndKind.NO_ROOM]


def test_launches_wait_their_turn_when_the_keeper_is_short_of_files():
    bench = Bench(max_processes=1)
    bench.connect(launches=[launch(1), launch(2)])
    assert (bench.running, bench.node.crowded) == ({1}, True)
    bench.end(1)
    assert bench.running == {2}


def test_frozen_tasks_that_take_every_process_do_not_block_their_replacement_for_ever():
    bench = Bench(cores=2, max_processes=2)
    bench.connect(launches=[launch(1), launch(2)])
    holds = [HoldOrder(attempt, 1, suspend=True) for attempt in (1, 2)]
    bench.order(holds=holds, launches=[launch(3, cores=2, priority=5)])
    bench.settle()
    assert bench.stopping == {2: EndKind.EVICTED}
    bench.end(2)
    assert (bench.running, bench.stopping) == ({3}, {})


def test_no_task_starts_until_the_rm_knows_that_an_eviction_is_off(bench):
    bench.node.expect(Eviction("eviction notice", bench.now + 5))
    notice = bench.report()
    bench.node.expect(None)
    withdrawal = bench.report()
    bench.order(acknowledged=notice.sequence, launches=[launch(1)])
    bench.order(acknowledged=withdrawal.sequence, launches=[launch(2)])
    assert (bench.running, bench.state(1).ending.kind) == ({2}, EndKind.NO_ROOM)


def test_adopted_tasks_give_way_to_a_shrink_that_came_while_no_agent_ran():
    live = [HeldAttempt(n, Holding(1000, 0, {}, 3, 0), Phase.RUNNING) for n in (1, 2)]
    bench = Bench(cores=1, live=live, incarnation="a", lease_until=200, fenced=False)
    [update] = bench.settle()
    assert (update.attempt, update.holding.holds) == (2, {Hold.SHRINK})


def test_a_new_keeper_is_announced_with_results_but_without_the_old_ones_tasks(bench):
    bench.launch(launch(1), launch(2))
    bench.end(1)
    bench.node.keeper_lost()
    assert not bench.node.may_connect
    bench.node.adopt(Inheritance(keeper_id="k2", max_processes=9), bench.now)
    hello = bench.connect()
    assert (hello.keeper_id, hello.incarnation, hello.attempts) == ("k2", "a", [1])


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_whatever_happens_no_more_runs_than_fits_and_every_attempt_ends(seed):
    rng, bench, cores = random.Random(seed), Bench(), 4
    bench.connect()
    for step in range(1, 80):
        some = rng.randint(1, step)
        match rng.randrange(10):
            case 0 | 1 | 2:
                needs = {"memory_bytes": rng.randint(0, 40), "priority": rng.randint(1, 5)}
                gpus = {"gpu": rng.randint(0, 2)}
                bench.launch(
                    launch(step, rng.randint(1, 3), rng.random() < 0.1, resources=gpus, **needs)
                )
            case 3:
                bench.resize(cores := rng.randint(0, 6), rng.choice([50, 100, 100]))
            case 4:
                bench.order(holds=[HoldOrder(some, rng.randint(0, step), rng.random() < 0.5)])
            case 5:
                bench.order(stop=[some], forget=[rng.randint(1, step)])
            case 6 if bench.spawned:
                bench.end(rng.choice(list(bench.spawned)))
            case 7:
                bench.node.disconnect()
                bench.wait(rng.choice([1, LEASE]))
            case _:
                bench.connect()
        staying = bench.running - bench.stopping.keys()
        assert sum(bench.spawned[attempt].millicores for attempt in staying) <= cores * 1000
        units = [unit for holding in bench.spawned.values() for unit in holding.devices["gpu"]]
        assert sorted(units) in ([], [0], [1], [0, 1])
    bench.node.leave()
    bench.settle()
    for attempt in list(bench.stopping):
        bench.end(attempt)
    assert not bench.spawned
    assert bench.report().leaving


def test_usage_is_reported_ever_less_often_and_always_at_the_end(bench):
    bench.launch(launch(1))
    bench.report()
    told = []
    for second in range(1, 51):
        bench.wait(1)
        bench.node.measured(1, AttemptUsage(second, 7), bench.now)
        assert bench.node.news_due > bench.now + 1
        told += (entry.usage.cpu_seconds for entry in bench.report().attempts)
    assert told == [1, 6, 11, 17, 26, 39]
    bench.node.ended(1, Ending(EndKind.EXITED), 50, AttemptUsage(50.5, 9))
    assert bench.state(1).usage == AttemptUsage(50.5, 9)


def test_a_start_waits_for_more_news_and_an_end_does_not(bench):
    bench.report()
    bench.launch(launch(1))
    assert bench.now < bench.node.news_due == bench.node.wake_at < bench.now + 0.2
    bench.end(1)
    assert bench.node.news_due <= bench.now
    [entry] = bench.report().attempts
    assert entry.started
    assert entry.ending


def test_a_node_with_an_outdated_keeper_keeps_its_tasks_and_declines_new_ones():
    bench = Bench()
    bench.connect()
    bench.launch(launch(1))
    bench.node.keeper_is_outdated = True
    bench.launch(launch(2))
    assert list(bench.spawned) == [1]
    assert not bench.stopping
    assert bench.node.holds_results
