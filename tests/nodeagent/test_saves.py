"""How the node's core saves a task before it is requeued."""

import json
import random

import pytest

from slacktide._protocol.messages import (
    AttemptReport,
    AttemptUsage,
    Ending,
    EndKind,
    HoldOrder,
    SavedState,
    SignalOrder,
)
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.attempt import HeldAttempt, Phase
from slacktide_nodeagent.core.instructions import (
    AbortSave,
    Eviction,
    Fetch,
    Save,
    SignalAttempt,
    StopAttempt,
    WarnAttempt,
)
from slacktide_nodeagent.notes import holding_of, note_of
from tests.nodeagent.test_core import Bench, launch

PROCESS, SELF = {"checkpoint": Checkpoint.PROCESS}, {"checkpoint": Checkpoint.SELF}
STATE = SavedState("key", 10, 1.0, 5.0, b"\xffneeds")
GIB = 2**30


class SavingBench(Bench):
    def __init__(self, *launches, **inheritance):
        super().__init__(**inheritance)
        self.connect()
        self.launch(*launches)

    def requeue(self, *attempts, **orders):
        return self.order(stop=list(attempts), requeue=list(attempts), **orders)

    def notice(self, seconds):
        self.node.expect(Eviction("going", self.now + seconds))
        return self.settle()

    def saved(self, attempt, state=STATE):
        self.node.saved(attempt, state, self.now)
        return self.settle()

    def fail(self, attempt):
        self.node.save_failed(attempt, "no", self.now)
        return self.settle()

    def exit(self, attempt, code=0, spoiled=False):
        del self.spawned[attempt]
        ending = Ending(self.stopping.pop(attempt, EndKind.EXITED), code)
        self.node.ended(attempt, ending, 5.0, spoiled=spoiled)
        return self.settle()

    def all(self, kind):
        return [each for each in self.seen if isinstance(each, kind)]

    def outcome(self, attempt):
        report = self.state(attempt)
        return report.ending and report.ending.kind, report.saved, report.save_failure


def stored(holding):
    return holding_of(json.loads(json.dumps(note_of(holding))))


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (lambda bench: bench.requeue(1), EndKind.STOPPED),
        (lambda bench: bench.resize(4, memory=10), EndKind.EVICTED),
        (lambda bench: bench.notice(30), EndKind.EVICTED),
        (lambda bench: (bench.node.leave(), bench.settle()), EndKind.EVICTED),
    ],
    ids=["order", "memory", "notice", "leaving"],
)
class TestEveryPlannedStop:
    def test_processes_are_frozen_saved_killed_and_only_then_reported(self, cause, kind):
        bench = SavingBench(launch(1, memory_bytes=50, **PROCESS))
        cause(bench)
        assert bench.spawned[1].frozen
        assert (len(bench.all(Save)), bench.all(StopAttempt), bench.all(WarnAttempt)) == (1, [], [])
        bench.saved(1)
        assert bench.all(StopAttempt)[0].grace_seconds == 0
        assert bench.outcome(1) == (None, None, "")
        bench.exit(1, 137)
        assert bench.outcome(1) == (kind, STATE, "")

    def test_a_folder_is_saved_after_the_signal_and_the_exit_even_with_0(self, cause, kind):
        bench = SavingBench(launch(1, memory_bytes=50, signal="USR1", grace_seconds=9, **SELF))
        cause(bench)
        [stop] = bench.all(StopAttempt)
        assert (stop.signal, stop.grace_seconds, bench.all(Save)) == ("USR1", 9, [])
        bench.exit(1, 0)
        assert bench.outcome(1) == (None, None, "")
        bench.saved(1)
        assert bench.outcome(1) == (kind, STATE, "")

    def test_a_task_with_only_a_signal_gets_it_though_frozen(self, cause, kind):
        bench = SavingBench(launch(1, memory_bytes=50, signal="USR2"))
        bench.resize(0)
        cause(bench)
        [stop] = bench.all(StopAttempt)
        assert (stop.signal, stop.grace_seconds) == ("USR2", 5)
        bench.exit(1)
        assert bench.outcome(1) == (kind, None, "")


def test_a_replacement_waits_for_the_memory_of_a_task_that_is_saving():
    bench = SavingBench(launch(1, memory_bytes=80, **PROCESS))
    bench.requeue(1, launches=[launch(2, memory_bytes=80)])
    bench.saved(1)
    assert 2 not in bench.spawned
    bench.exit(1)
    assert 2 in bench.spawned


@pytest.mark.parametrize("terms", [PROCESS, SELF])
def test_a_cancel_does_not_wait_for_a_save_or_a_grace(terms):
    bench = SavingBench(launch(1, grace_seconds=500, **terms))
    bench.requeue(1)
    bench.order(stop=[1])
    assert bench.all(StopAttempt)[-1].grace_seconds == 0
    assert len(bench.all(AbortSave)) == len(bench.all(Save))
    bench.exit(1)
    assert bench.outcome(1) == (EndKind.STOPPED, None, "")


def test_a_cancel_ends_the_copying_of_an_exited_tasks_folder():
    bench = SavingBench(launch(1, **SELF))
    bench.requeue(1)
    bench.exit(1)
    assert AbortSave(1) in bench.order(stop=[1])
    assert bench.outcome(1) == (EndKind.STOPPED, None, "")


def test_a_task_that_cannot_be_saved_stays_until_it_is_ordered_off_again():
    bench = SavingBench(launch(1, memory_bytes=80, **PROCESS))
    bench.requeue(1, launches=[launch(2, memory_bytes=80)])
    bench.fail(1)
    assert bench.outcome(1) == (None, None, "no")
    assert bench.outcome(2)[0] is EndKind.NO_ROOM
    assert not bench.spawned[1].frozen
    bench.requeue(1)
    bench.fail(1)
    assert not bench.spawned[1].frozen
    assert bench.all(StopAttempt)[0].grace_seconds is None
    bench.exit(1, 143)
    assert bench.outcome(1) == (EndKind.STOPPED, None, "no")


def test_an_at_most_once_task_that_cannot_be_saved_stays_until_its_memory_goes():
    bench = SavingBench(launch(1, memory_bytes=80, at_most_once=True, **PROCESS))
    for _ in range(2):
        bench.requeue(1)
        bench.fail(1)
    assert not bench.stopping
    bench.resize(4, memory=10)
    bench.fail(1)
    assert bench.stopping == {1: EndKind.EVICTED}


def test_under_a_notice_a_task_that_cannot_be_saved_may_still_finish():
    bench = SavingBench(launch(1, **PROCESS))
    bench.notice(30)
    bench.fail(1)
    assert (len(bench.all(WarnAttempt)), bench.spawned[1].frozen, bench.stopping) == (1, False, {})
    bench.exit(1)
    assert bench.outcome(1) == (EndKind.EXITED, None, "")


def test_an_image_is_not_reported_if_the_task_ran_on_after_it():
    bench = SavingBench(launch(1, **PROCESS))
    bench.requeue(1)
    bench.saved(1)
    bench.exit(1, spoiled=True)
    assert bench.outcome(1) == (EndKind.STOPPED, None, "it was continued after it was saved")


def test_what_keeps_most_work_for_each_byte_is_saved_first_and_the_rest_give_up_in_time():
    bench = SavingBench(launch(1, **PROCESS), launch(2, **PROCESS), launch(3, cores=2, **PROCESS))
    bench.wait(10)
    for attempt, size in ((1, 8 * GIB), (2, 2 * GIB), (3, 3 * GIB)):
        bench.node.measured(attempt, AttemptUsage(1.0, size), bench.now)
    bench.notice(20)
    assert all(holding.frozen for holding in bench.spawned.values())
    bench.saved(3)
    assert [save.attempt for save in bench.all(Save)] == [3, 2]
    bench.report()
    assert bench.now + 20 < bench.node.wake_at < bench.now + 25
    bench.wait(bench.node.wake_at - bench.now)
    assert bench.all(AbortSave) == [AbortSave(2)]
    assert {stop.attempt: stop.grace_seconds for stop in bench.all(StopAttempt)} == {
        1: 0,
        2: 0,
        3: 0,
    }


def test_a_notice_cuts_a_long_grace_short_and_leaves_time_to_copy():
    bench = SavingBench(launch(1, grace_seconds=500, **SELF))
    bench.requeue(1)
    bench.notice(26)
    bench.wait(1)
    assert [stop.grace_seconds for stop in bench.all(StopAttempt)] == [500, 20]


def test_a_leaving_node_reports_each_save_at_once_and_waits_only_so_long():
    bench = SavingBench(launch(1, **PROCESS), launch(2, **PROCESS))
    bench.node.leave()
    bench.settle()
    bench.saved(1)
    bench.exit(1)
    assert bench.outcome(1) == (EndKind.EVICTED, STATE, "")
    bench.wait(600)
    assert 2 in bench.stopping


def test_a_folder_is_saved_now_and_then_while_its_task_is_frozen():
    bench = SavingBench(launch(1, checkpoint_every_seconds=10, **SELF))
    bench.report()
    assert not bench.wait(9)
    bench.wait(bench.node.wake_at - bench.now)
    assert bench.spawned[1].frozen
    bench.wait(20)
    bench.saved(1)
    assert not bench.spawned[1].frozen
    assert bench.outcome(1) == (None, STATE, "")
    bench.wait(9)
    assert len(bench.all(Save)) == 1


def test_the_folder_of_a_task_that_had_to_be_killed_does_not_replace_a_whole_one():
    bench = SavingBench(launch(1, checkpoint_every_seconds=10, **SELF))
    bench.wait(10)
    bench.saved(1)
    bench.requeue(1)
    bench.exit(1, 137, spoiled=True)
    _, saved, failure = bench.outcome(1)
    assert (saved, len(bench.all(Save))) == (STATE, 1)
    assert "half written" in failure


def test_a_checkpoint_is_fetched_before_the_start():
    order = launch(1, **SELF)
    order.saved = STATE
    bench = SavingBench(order)
    assert (bench.all(Fetch), bench.spawned) == ([Fetch(order)], {})
    bench.requeue(1)
    assert not bench.state(1).started


def test_a_signal_goes_only_to_a_task_that_has_started():
    bench = SavingBench(launch(1), launch(2, inputs=["http://127.0.0.1/never-fetched"]))
    orders = [SignalOrder(attempt, "USR1") for attempt in (1, 2, 3)]
    assert bench.order(signals=orders) == [SignalAttempt(orders[0])]


def test_the_next_agent_saves_again_what_the_last_had_begun():
    first = SavingBench(launch(1, **PROCESS), launch(2, checkpoint_every_seconds=10, **SELF))
    first.wait(10)
    first.requeue(1)
    live = [HeldAttempt(a, stored(holding), Phase.RUNNING) for a, holding in first.spawned.items()]
    bench = SavingBench(incarnation="a", live=live)
    assert [save.attempt for save in bench.all(Save)] == [1]
    assert not bench.spawned[2].frozen


@pytest.mark.parametrize("terms", [PROCESS, SELF])
def test_the_next_agent_finishes_with_a_task_that_exited_meanwhile(terms):
    first = SavingBench(launch(1, **terms))
    first.requeue(1)
    first.saved(1)
    [stop] = first.all(StopAttempt)
    exited = AttemptReport(1, True, ending=Ending(EndKind.STOPPED))
    bench = SavingBench(incarnation="a", ended=[exited], holdings={1: stored(stop.receipt)})
    assert len(bench.all(Save)) == (terms is SELF)
    bench.saved(1)
    assert bench.outcome(1) == (EndKind.STOPPED, STATE, "")


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_a_leaving_node_empties_and_no_image_is_of_a_task_that_ran_on(seed):
    chance = random.Random(seed)
    kinds = [PROCESS, {"at_most_once": True, **PROCESS}, {"checkpoint_every_seconds": 2, **SELF}]
    bench, dumped = SavingBench(), set()
    for step in range(1, 120):
        attempt = chance.choice([*bench.node._attempts.live] or [0])
        match chance.randrange(10):
            case 0 | 1:
                bench.launch(launch(step, memory_bytes=30, **chance.choice(kinds)))
            case 2:
                bench.requeue(attempt, launches=[launch(step, memory_bytes=30)])
            case 3:
                bench.resize(chance.randrange(5), chance.choice([40, 100, 100]))
            case 4:
                bench.saved(attempt)
            case 5:
                bench.fail(attempt)
            case 6 if attempt in bench.stopping and attempt in bench.spawned:
                bench.exit(attempt)
            case 7:
                bench.order(holds=[HoldOrder(attempt, step, chance.random() < 0.5)])
            case 8 if chance.random() < 0.2:
                bench.order(stop=[attempt]) if chance.random() < 0.7 else bench.notice(3)
            case _:
                bench.wait(1)
                bench.order(acknowledged=bench.report().sequence)
        for each, holding in bench.spawned.items():
            if holding.checkpoint is Checkpoint.PROCESS and holding.saved:
                dumped.add(each)
            assert holding.frozen or each not in dumped
    bench.node.leave()
    bench.settle()
    for _ in range(2):
        bench.wait(600)
        for attempt in list(bench.spawned):
            assert attempt in bench.stopping
            bench.exit(attempt)
    assert not bench.node.live
