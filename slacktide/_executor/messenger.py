"""The messenger stands between a worker, which only runs calls, and the executor's program."""

import contextlib
import json
import math
import os
import queue
import random
import select
import socket
import sys
import threading
import time
from collections import deque
from dataclasses import replace

from slacktide._executor import messages
from slacktide._executor.messages import LENGTH_BYTES, Kind
from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection
from slacktide._rpc.job_variables import SERVER_VARIABLE, TOKEN_VARIABLE
from slacktide._rpc.relay import MAX_PIECE_BYTES, WorkerLine
from slacktide.api.v1.managers_pb2 import Caller
from slacktide.errors import Refused, SlacktideError, Unreachable

# With nothing to hand in, a worker does not hold its cores for a program that may be dead.
_ALONE_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 60.0
_PAUSE_SECONDS = 0.5
# For the program to hear that the worker has died.
_LAST_WORD_SECONDS = 2.0
# While a batch runs, small answers gather for this long, to travel together.
_GATHERING_SECONDS = 0.003
_FEW_BYTES = 2**15


class Messenger:
    """One thread listens to the program, and one to the worker."""

    def __init__(self, worker: socket.socket, take_turns: int, give_turns: int) -> None:
        self._worker, self._take_turns, self._give_turns = worker, take_turns, give_turns
        self._set_ups = queue.SimpleQueue[bytes]()
        self._is_set_up = False
        self._dials = 0
        self._last_ticket = 0
        self._batch_begun = os.eventfd(0)
        # For what follows, and so that the order of what is said is the order of events.
        self._lock = threading.Lock()
        self._line: WorkerLine | None = None
        # What was said of the last batch, until the program has it all.
        self._held: list[bytes | bytearray] = []
        # The tickets that the worker has yet to answer, and when to hand back those that wait.
        self._tickets = deque[int]()
        self._overdue_at = math.inf
        self._has_died = False

    def follow_program(self, connection: Connection, caller: Caller) -> int:
        """Returns the worker's exit code."""
        began, alone_since = time.monotonic(), None
        while True:
            line = WorkerLine(connection, caller)
            self._dials += 1
            try:
                for content in line.dial():
                    alone_since = None
                    if not self._serve(line, content):
                        return 0
                    # Or large arguments would stay in memory here too.
                    del content
                if self._has_died:
                    return 0
            except Refused:
                alone_since = alone_since or time.monotonic()
                is_idle = not (self._held or self._tickets)
                if is_idle and time.monotonic() - alone_since > _ALONE_SECONDS:
                    print("the executor's program has gone", file=sys.stderr)
                    return messages.ABANDONED
            except Unreachable:
                if not self._is_set_up and time.monotonic() - began > _FIRST_CONTACT_SECONDS:
                    raise
            time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS))

    def follow_worker(self) -> None:
        """Ends this process when the worker has ended."""
        try:
            with contextlib.suppress(ConnectionError):
                self._pass_on_answers()
            with self._lock:
                self._has_died = True
                self._say(messages.pack(Kind.DIED, self._tickets[0] if self._tickets else 0))
            if self._line:
                time.sleep(_LAST_WORD_SECONDS)
        finally:
            os._exit(0)

    def tell_worker(self, content: bytes) -> None:
        # The other thread sees to a worker that has died.
        with contextlib.suppress(ConnectionError):
            self._worker.sendall(len(content).to_bytes(LENGTH_BYTES))
            self._worker.sendall(content)

    def _serve(self, line: WorkerLine, content: bytes) -> bool:
        match (received := list(messages.unpack(content)))[0].kind:
            case Kind.STOP:
                return False
            case Kind.SET_UP:
                self._set_up(line, content)
            case Kind.FORGET:
                with self._lock:
                    if not self._has_died:
                        self._held = []
            case _:
                self._begin([each.number for each in received if each.kind is Kind.CALL], content)
        return True

    def _set_up(self, line: WorkerLine, content: bytes) -> None:
        if not self._is_set_up:
            self.tell_worker(content)
            if next(messages.unpack(answer := self._set_ups.get())).kind is Kind.RAISED:
                line.send(answer)
                return
            self._is_set_up = True
        with self._lock:
            self._line = line
            for said in messages.pack(Kind.READY, self._dials), *self._held:
                line.send(said)

    def _begin(self, tickets: list[int], content: bytes) -> None:
        with self._lock:
            if self._has_died or tickets[0] <= self._last_ticket:
                return
            self._held, self._tickets, self._last_ticket = [], deque(tickets), tickets[-1]
            self._overdue_at = math.inf
            if waiting := len(tickets) - 1:
                os.write(self._give_turns, bytes(waiting))
                self._overdue_at = time.monotonic() + messages.OVERDUE_SECONDS
                os.eventfd_write(self._batch_begun, 1)
        self.tell_worker(content)

    def _pass_on_answers(self) -> None:
        received = bytearray()
        while True:
            self._wait_for_worker()
            if not (more := self._worker.recv(MAX_PIECE_BYTES)):
                return
            received += more
            count, end = messages.count_whole(received)
            if count:
                # A large answer is not copied.
                received, answers = received[end:], received
                del answers[end:]
                goes_on = self._pass_on(answers, count)
                del answers
                if goes_on and end < _FEW_BYTES:
                    time.sleep(_GATHERING_SECONDS)

    def _wait_for_worker(self) -> None:
        while True:
            with self._lock:
                if (patience := self._overdue_at - time.monotonic()) <= 0:
                    self._hand_back()
                    continue
            sources = [self._worker.fileno(), self._batch_begun]
            ready = select.select(sources, [], [], patience if patience < math.inf else None)[0]
            if self._batch_begun in ready:
                os.eventfd_read(self._batch_begun)
            elif ready:
                return

    def _pass_on(self, answers: bytearray, count: int) -> bool:
        """Returns whether more are to come."""
        if not self._is_set_up:
            self._set_ups.put(bytes(answers))
            return False
        with self._lock:
            for _ in range(count):
                self._tickets.popleft()
            if not self._tickets:
                self._overdue_at = math.inf
            self._say(answers)
            return bool(self._tickets)

    def _hand_back(self) -> None:
        self._overdue_at = math.inf
        with contextlib.suppress(BlockingIOError):
            tickets = [self._tickets.pop() for _ in os.read(self._take_turns, len(self._tickets))]
            self._say(messages.pack(Kind.HANDED_BACK, tickets[-1]))

    def _say(self, content: bytes | bytearray) -> None:
        self._held.append(content)
        if self._line:
            self._line.send(content)


def main(worker: socket.socket, take_turns: int, give_turns: int) -> None:
    messenger = Messenger(worker, take_turns, give_turns)
    threading.Thread(target=messenger.follow_worker, daemon=True).start()
    env = os.environ
    caller = Caller(
        job=int(env["SLACKTIDE_JOB"]),
        stage=env["SLACKTIDE_STAGE"],
        index=int(env["SLACKTIDE_TASK"]),
        attempt=int(env["SLACKTIDE_ATTEMPT"]),
    )
    token = f"{caller.job}.{env[TOKEN_VARIABLE]}"
    known = Credentials(token=token, **json.loads(env[messages.CLUSTER_VARIABLE]))
    # The address that nodes are given comes first. The program's own may be a tunnel's.
    addresses = [*replace(known, server=env[SERVER_VARIABLE]).addresses, *known.addresses]
    connection = Connection(replace(known, server=",".join(dict.fromkeys(addresses))))
    try:
        exit_code = messenger.follow_program(connection, caller)
    except SlacktideError as error:
        print(error, file=sys.stderr)
        exit_code = 1
    messenger.tell_worker(messages.pack(Kind.STOP, exit_code))
