"""Pretends to be many agents. Each has its own TLS connection, and the real agent's core.

Their tasks only take time, and are measured as busy ones whose memory grows.

    python -m benchmarks.speed.swarm HOME NODES MEAN_TASK_SECONDS CLOCK_ERROR_SECONDS NETWORK_LOAD

It prints a line when all have joined, and one more for each connection that breaks.
"""

import gc
import heapq
import itertools
import math
import random
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.wire import Stream, tls_context
from slacktide._host.home import NODE_FILE, load_credentials
from slacktide._protocol import wire
from slacktide._protocol.messages import AttemptUsage, Capacity, Ending, EndKind, Hello, Report
from slacktide.api.v1 import agents_pb2 as pb
from slacktide_nodeagent.cadence import TICK_SECONDS, Heartbeats, in_step, slot_before
from slacktide_nodeagent.core.instructions import Reconnect, Start
from slacktide_nodeagent.core.node import Inheritance, NodeCore

CORES = 4
_MEMORY_BYTES = 16 * 2**30
_NETWORK_BYTES_PER_SECOND = 125_000_000
_EXITED = Ending(EndKind.EXITED, exit_code=0)
# As the keeper does.
_MEASURE_SECONDS = 1.0
# As gRPC's own client does, to keep the connection alive.
_PING_SECONDS = 10.0
_JOINING_AT_ONCE = 20


class Swarm:
    def __init__(
        self, home: Path, mean_task_seconds: float, clock_error: float, network_load: float
    ) -> None:
        self.credentials = load_credentials(home / NODE_FILE)
        self.context = tls_context(self.credentials)
        self.random = random.Random(1)
        self.mean_task_seconds = mean_task_seconds
        self.clock_error = clock_error
        # Each reading of a node's network is anywhere from nothing to this.
        self.network_load = network_load
        self.joining: set[Node] = set()
        self._nodes: dict[int, Node] = {}
        self._poller = select.epoll()
        self._timers: list[tuple[float, int, Node, Callable[[], None]]] = []
        self._order = itertools.count()

    def add(self, name: str) -> None:
        node = Node(self, name)
        self._nodes[node.stream.socket.fileno()] = node
        self.joining.add(node)
        self._poller.register(node.stream.socket, select.EPOLLIN)

    def after(self, seconds: float, node: "Node", action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), node, action))

    def turn(self, patience: float) -> None:
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            self._attempt(*heapq.heappop(self._timers)[2:])
        due = self._timers[0][0] - now if self._timers else patience
        for descriptor, _ in self._poller.poll(min(due, patience)):
            node = self._nodes[descriptor]
            self._attempt(node, node.listen)

    def _attempt(self, node: "Node", action: Callable[[], None]) -> None:
        if node.stream.socket.fileno() < 0:
            return
        try:
            action()
        except OSError as error:
            print(node.name, error, flush=True)
            node.stream.socket.close()


class Node:
    """This stands in for `Agent`, the shell around the core, and for the keeper."""

    def __init__(self, swarm: Swarm, name: str) -> None:
        self.name = name
        self.stream = Stream(swarm.credentials, swarm.context, "/slacktide.api.v1.Agents/Connect")
        self._swarm = swarm
        self._clock_error = swarm.random.uniform(-swarm.clock_error, swarm.clock_error)
        self._core, self._heartbeats, now = NodeCore({}), Heartbeats(), time.monotonic()
        self._started_at: dict[int, float] = {}
        self._starts = 0
        self._wake_at = math.inf
        # On a slot, as each of the agent's ticks is.
        self._first_tick = now + in_step(TICK_SECONDS, time.time() + self._clock_error)
        self._capacity = _capacity(0.0)
        self._core.adopt(Inheritance(keeper_id=name, max_processes=CORES), now)
        self._core.resize(1000 * CORES, _MEMORY_BYTES, now)
        machine = Hello(name=name, node_id=name, capacity=self._capacity)
        self.stream.send(wire.write_hello(self._core.hello(machine, now)).SerializeToString())

    def listen(self) -> None:
        swarm = self._swarm
        for message in map(pb.ServerMessage.FromString, self.stream.receive()):
            if message.HasField("welcome"):
                swarm.joining.remove(self)
                self._heartbeats.suit(message.welcome.lease_seconds)
                self._core.welcome(wire.read_welcome(message.welcome), time.monotonic())
                swarm.after(swarm.random.uniform(0, _MEASURE_SECONDS), self, self._measure)
                swarm.after(swarm.random.uniform(0, _PING_SECONDS), self, self._ping)
            else:
                self._core.obey(wire.read_orders(message.orders), time.monotonic())
            self._settle(must_report=message.HasField("welcome"))

    def _settle(self, *, must_report: bool = False) -> None:
        core, now = self._core, time.monotonic()
        for instruction in core.settle(now):
            if isinstance(instruction, Start):
                self._start(instruction.launch.attempt, now)
            elif isinstance(instruction, Reconnect):
                raise ConnectionError(instruction.reason)
        news_due = slot_before(core.news_due, now, time.time() + self._clock_error)
        if must_report or now >= news_due:
            news_due = math.inf
            self._heartbeats.sent(report := self._describe(core.report(now)), now)
            self.stream.send(wire.write_report(report).SerializeToString())
        # Of the agent's ticks, only those that may find a heartbeat due are worth simulating.
        ticks = math.ceil((max(self._heartbeats.earliest, now) - self._first_tick) / TICK_SECONDS)
        if (at := min(news_due, self._first_tick + ticks * TICK_SECONDS)) < self._wake_at:
            self._wake_at = at
            self._swarm.after(at - time.monotonic(), self, lambda: self._wake(at))

    def _wake(self, at: float) -> None:
        if at == self._wake_at:
            self._wake_at = math.inf
            self._settle(must_report=self._heartbeats.is_due(time.monotonic(), self._describe))

    def _describe(self, report: Report) -> Report:
        report.capacity = self._capacity
        return report

    def _start(self, attempt: int, now: float) -> None:
        # With this distribution, tasks end at a steady rate from the first moment. The first ones
        # are also as old as those of a cluster that has long been full, since young ones say more.
        draw, rate = self._swarm.random.expovariate, 1 / self._swarm.mean_task_seconds
        self._starts += 1
        self._started_at[attempt] = now - (draw(rate) if self._starts <= CORES else 0)
        self._core.started(attempt, self._started_at[attempt])
        self._swarm.after(draw(rate), self, lambda: self._end(attempt))

    def _end(self, attempt: int) -> None:
        seconds = time.monotonic() - self._started_at.pop(attempt)
        self._core.ended(attempt, _EXITED, seconds, _usage(seconds))
        self._settle()

    def _measure(self) -> None:
        now = time.monotonic()
        for attempt, started_at in self._started_at.items():
            self._core.measured(attempt, _usage(now - started_at), now)
        load = self._swarm.random.uniform(0, self._swarm.network_load)
        self._capacity = _capacity(round(load, 2))
        self._swarm.after(_MEASURE_SECONDS, self, self._measure)
        self._settle()

    def _ping(self) -> None:
        self.stream.ping()
        self._swarm.after(_PING_SECONDS, self, self._ping)


def _capacity(network_load: float) -> Capacity:
    return Capacity(1000 * CORES, _MEMORY_BYTES, network_load, _NETWORK_BYTES_PER_SECOND)


def _usage(seconds: float) -> AttemptUsage:
    return AttemptUsage(0.97 * seconds, 2**24 + int(seconds * 2**16))


def main(
    home: Path, nodes: int, mean_task_seconds: float, clock_error: float, network_load: float
) -> None:
    gc.disable()
    swarm = Swarm(home, mean_task_seconds, clock_error, network_load)
    for number in range(nodes):
        swarm.add(f"node-{number}")
        swarm.turn(0)
        # gRPC turns away calls that queue for long. An agent would dial again, and these do not.
        while len(swarm.joining) > _JOINING_AT_ONCE:
            swarm.turn(1)
    while swarm.joining:
        swarm.turn(1)
    print("joined", flush=True)
    while True:
        swarm.turn(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *map(float, sys.argv[3:]))
