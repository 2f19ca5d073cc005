"""The attempts of a run read as one log. Nodes and the store are stood in for by strings."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.spec import StageSpec, TaskState
from slacktide_jobmanager.records import Attempt, EarlierAttempt, Task
from slacktide_rm.services.logs import next_reply

STAGE = StageSpec(command=("true",))


class Run:
    def __init__(self, read_bytes=1000):
        self.task = Task(1, 0, 1, TaskState.PENDING, [])
        self.logs, self.gone = {}, set()
        self.runtime = SimpleNamespace(now=lambda: 0.0)
        self.request = pb.ReadLogRequest()
        self._read_bytes = read_bytes

    def start(self, *, goes_on=True, after_loss=False):
        task = self.task
        if last := task.attempt:
            sizes = (0, 0) if after_loss else map(len, self.logs[last.id])
            earlier = EarlierAttempt(task.attempts, last.id, "n", *sizes, last.goes_on, after_loss)
            task.earlier += (earlier,)
        task.attempts += 1
        task.attempt = Attempt(task.attempts, "n", 1000, 1, 0.0, started_at=0.0)
        task.attempt.goes_on, task.state = goes_on and bool(last), TaskState.RUNNING
        self.logs[task.attempts] = [b"", b""]

    def write(self, out, err=b""):
        log = self.logs[self.task.attempts]
        log[:] = log[0] + out, log[1] + err

    def end(self, state):
        attempt, self.task.state = self.task.attempt, state
        out, err = self.logs[attempt.id]
        attempt.stdout_bytes, attempt.stdout_tail = len(out), out[-4:]
        attempt.stderr_bytes, attempt.stderr_tail = len(err), err[-4:]

    def may_come(self, log):
        return False

    async def read(self, log, offsets, streaming):
        if log.attempt in self.gone:
            return None
        streams = zip(self.logs[log.attempt], offsets, strict=True)
        out, err = (data[at : at + self._read_bytes] for data, at in streams)
        return agents_pb2.LogData(stdout=out, stderr=err)

    def fetch(self):
        reply = asyncio.run(next_reply(self, self.request, STAGE, self.task))
        self.request.cursor.CopyFrom(reply.cursor)
        return reply

    def rest(self):
        replies = [self.fetch()]
        while not replies[-1].complete:
            replies.append(self.fetch())
        return replies


@pytest.mark.parametrize("seed", range(20))
def test_a_reader_at_any_pace_gets_each_byte_once(seed):
    rng = random.Random(seed)
    run, replies = Run(read_bytes=rng.choice([3, 50])), []
    for moves_left in reversed(range(rng.randint(1, 14))):
        run.start()
        for _ in range(rng.randrange(3)):
            run.write(rng.randbytes(rng.randrange(20)), rng.randbytes(rng.choice([0, 9])))
            replies += (run.fetch() for _ in range(rng.randrange(2)))
        run.end(TaskState.PENDING if moves_left else TaskState.SUCCEEDED)
        replies += (run.fetch() for _ in range(rng.randrange(2)))
    replies += run.rest()
    out, err = map(b"".join, zip(*run.logs.values(), strict=True))
    assert b"".join(reply.stdout for reply in replies) == out
    assert b"".join(reply.stderr for reply in replies) == err
    assert {(reply.cursor.attempt, reply.note) for reply in replies} == {(1, "")}
    assert replies[-1].task.log_bytes == len(out + err)


def test_a_line_that_a_move_cut_in_two_comes_in_one_reply():
    (run := Run()).start()
    run.write(b"first ha")
    run.start()
    run.write(b"lf\n")
    assert run.fetch().stdout == b"first half\n"


def test_a_task_that_starts_over_begins_a_new_log_and_each_attempt_can_be_read_alone():
    run = Run()
    for text, goes_on in ((b"a", False), (b"b", True), (b"c", False), (b"d", True)):
        run.start(goes_on=goes_on)
        run.write(text)
    assert ((reply := run.fetch()).cursor.attempt, reply.stdout) == (3, b"cd")
    run.request.attempt = 2
    assert [reply.stdout for reply in run.rest()] == [b"b"]


def test_an_attempt_that_vanished_is_said_to_be_lost_once_and_hides_nothing_of_the_next():
    (run := Run()).start()
    run.write(b"saved ")
    run.start()
    run.write(b"seen by a follower ")
    assert run.fetch().stdout == b"saved seen by a follower "
    run.gone.add(2)
    run.start(after_loss=True)
    run.write(b"and the rest")
    reply = run.fetch()
    assert (reply.stdout, reply.note) == (b"and the rest", "its output was lost with n")
    assert not run.fetch().lost
    run.request.ClearField("cursor")
    assert ((reply := run.fetch()).stdout, reply.lost) == (b"saved and the rest", True)
