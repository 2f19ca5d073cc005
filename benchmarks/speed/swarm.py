"""Pretends to be many agents. Each has its own TLS connection, and its tasks only take time.

    python -m benchmarks.speed.swarm HOME NODES MEAN_TASK_SECONDS CLOCK_ERROR_SECONDS

It prints a line when all have joined, and one more for each connection that breaks.
"""

import gc
import heapq
import itertools
import random
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.wire import Stream, tls_context
from slacktide._host.home import NODE_FILE, load_credentials
from slacktide._protocol.messages import Launch
from slacktide._protocol.wire import read_orders
from slacktide._version import __version__
from slacktide.api.v1 import agents_pb2 as pb
from slacktide_nodeagent.cadence import in_step

CORES = 4
_CAPACITY = pb.Capacity(millicores=1000 * CORES, memory_bytes=16 * 2**30)
_EXITED = pb.Ending(kind=pb.Ending.KIND_EXITED, exit_code=0)
_HEARTBEAT_SECONDS = 1.0
_SLOWEST_HEARTBEAT_SECONDS = 5
# As gRPC's own client does, to keep the connection alive and to size its window.
_PING_SECONDS = 10.0
_JOINING_AT_ONCE = 20


class Swarm:
    def __init__(self, home: Path, mean_task_seconds: float, clock_error: float) -> None:
        self.credentials = load_credentials(home / NODE_FILE)
        self.context = tls_context(self.credentials)
        self.random = random.Random(1)
        self.mean_task_seconds = mean_task_seconds
        self.clock_error = clock_error
        self.heartbeat_seconds = _HEARTBEAT_SECONDS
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
    def __init__(self, swarm: Swarm, name: str) -> None:
        self.name = name
        self.stream = Stream(swarm.credentials, swarm.context, "/slacktide.api.v1.Agents/Connect")
        self._swarm = swarm
        self._sequence = 0
        self._clock_error = swarm.random.uniform(-swarm.clock_error, swarm.clock_error)
        hello = pb.Hello(name=name, node_id=name, keeper_id=name, capacity=_CAPACITY)
        hello.version = __version__
        self.stream.send(pb.AgentMessage(hello=hello).SerializeToString())

    def listen(self) -> None:
        for message in map(pb.ServerMessage.FromString, self.stream.receive()):
            if message.HasField("welcome"):
                self._swarm.joining.remove(self)
                phase = self._swarm.random.uniform(0, self._swarm.heartbeat_seconds)
                self._swarm.after(phase, self, self._beat)
                self._swarm.after(self._swarm.random.uniform(0, _PING_SECONDS), self, self._ping)
                self._obey(message.welcome.orders)
            else:
                self._obey(message.orders)

    def _obey(self, orders: pb.Orders) -> None:
        if orders.launches:
            self._report([self._start(launch) for launch in read_orders(orders).launches])

    def _start(self, launch: Launch) -> pb.AttemptReport:
        # With this distribution, tasks end at a steady rate from the first moment.
        seconds = self._swarm.random.expovariate(1 / self._swarm.mean_task_seconds)
        started = {"attempt": launch.attempt, "started": True, "revision": launch.revision}
        ended = pb.AttemptReport(**started, run_seconds=seconds, ending=_EXITED)
        self._swarm.after(seconds, self, lambda: self._report([ended]))
        return pb.AttemptReport(**started)

    def _beat(self) -> None:
        self._report([])
        wait = in_step(self._swarm.heartbeat_seconds, time.time() + self._clock_error)
        self._swarm.after(wait, self, self._beat)

    def _ping(self) -> None:
        self.stream.ping()
        self._swarm.after(_PING_SECONDS, self, self._ping)

    def _report(self, attempts: list[pb.AttemptReport]) -> None:
        self._sequence += 1
        report = pb.Report(sequence=self._sequence, capacity=_CAPACITY, attempts=attempts)
        self.stream.send(pb.AgentMessage(report=report).SerializeToString())


def main(home: Path, nodes: int, mean_task_seconds: float, clock_error: float) -> None:
    gc.disable()
    swarm = Swarm(home, mean_task_seconds, clock_error)
    # Joining is not measured, and takes minutes on a server that heartbeats keep busy.
    swarm.heartbeat_seconds = slow = min(1 + nodes // 500, _SLOWEST_HEARTBEAT_SECONDS)
    for number in range(nodes):
        swarm.add(f"node-{number}")
        swarm.turn(0)
        # gRPC turns away calls that queue for long. An agent would dial again, and these do not.
        while len(swarm.joining) > _JOINING_AT_ONCE:
            swarm.turn(1)
    while swarm.joining:
        swarm.turn(1)
    swarm.heartbeat_seconds = _HEARTBEAT_SECONDS
    all_at_full_pace = time.monotonic() + slow
    while time.monotonic() < all_at_full_pace:
        swarm.turn(0.1)
    print("joined", flush=True)
    while True:
        swarm.turn(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
