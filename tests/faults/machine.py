"""A node's machine, with its clock and processes, and the network that it dials through."""

import itertools
import math
from dataclasses import dataclass, field

from slacktide_scheduler.passes.convoys import TINY_SECONDS
from tests.faults.agent import Agent
from tests.faults.keeper import Keeper
from tests.faults.world import Life, Pipe

GIB = 2**30
FULL_SIZE = (3000, 4 * GIB)
_FOR_EVER_SECONDS = 2.0**31


class Machine:
    def __init__(self, name, world, network, laws, lease_seconds):
        self.name, self.world, self.network, self.laws = name, world, network, laws
        self.lease_seconds = lease_seconds
        self.heartbeat_seconds = lease_seconds / 3
        self.welcome_seconds = lease_seconds * world.pick(0.3, 2)
        self.max_processes = world.pick(2, 100, 100)
        self.size = FULL_SIZE
        # Until then, every task fails here at once.
        self.broken_until = 0.0
        # Until then, a file system that half of the tasks name does not answer.
        self.hung_until = 0.0
        self.longest_task_seconds = math.inf
        # Until then, an agent that starts here may be of an older release.
        self.upgraded_at = world.pick(0.0, 0.0, 10.0)
        self.life = Life(world)
        self.processes = {}
        self.checkpoint_obstacle = ""
        # As with another CPU.
        self.restores = True
        # By attempt: what was downloaded for it, and the `self` task that wrote its folder.
        self.images, self.folders = {}, {}
        self.agent = self.keeper = None
        # Until then, it may believe in a lease that a pause of the VM has outlasted.
        self.misled_until = 0.0
        self.cut_off_until = {"up": 0.0, "down": 0.0}
        self._keepers = itertools.count(1)
        self._bequest = None
        self._clock_rate = world.pick(0.98, 1.0, 1.02)
        self._booted_at = -world.up_to(1000)
        self._start_agent()

    def clock(self):
        return (self.world.now - self._booted_at) * self._clock_rate

    def seconds_until(self, moment):
        return max(moment - self.clock(), 0) / self._clock_rate + 1e-6

    def runs_an_older_release(self):
        """An agent that does is restarted, as the present release, at the time of the upgrade."""
        left = self.upgraded_at - self.world.now
        if is_older := left > 0 and self.world.chance(0.4):
            self.life.after(left, self.kill_agent, 0.1)
        return is_older

    def local_delay(self):
        return self.world.up_to(0.05 if self.world.chance(0.05) else 0.002)

    def running(self):
        if self.life.stopped:
            return []
        return [p for p in self.processes.values() if p.running_since is not None]

    def how_it_goes(self, launch):
        """How long a task runs, and its exit code. A tiny one now and then turns out long."""
        if launch.member:
            return _FOR_EVER_SECONDS, 0
        world, usual = self.world, float(launch.stage.command[0])
        if world.now < self.broken_until:
            return 0.005, 1
        tiny = usual < TINY_SECONDS
        seconds = 1.0 if tiny and world.chance(0.03) else usual * (0.5 + world.up_to(1))
        return min(seconds, self.longest_task_seconds), int(world.chance(0.05 if tiny else 0.15))

    def seconds_of_waiting(self):
        left = self.hung_until - self.world.now
        return left if left > 0 and self.world.chance(0.5) else 0.0

    def seconds_of_copying(self):
        return self.world.up_to(self.world.pick(0.03, 0.03, 0.3, 1.5))

    def kill_criu(self):
        if self.keeper and self.keeper.life.alive:
            self.keeper.life.after(0, self.keeper.lose_criu)

    def continue_dumped_tasks(self):
        """As their owner can, with SIGCONT."""
        for process in self.processes.values():
            if process.dump and not process.cause:
                process.ran_since_dump = True
                self.laws.runs(process)

    def hang_file_system(self, seconds):
        self.hung_until = self.world.now + 2 * seconds

    def hang_keeper(self, seconds):
        if self.keeper and self.keeper.life.alive:
            self.keeper.hang(seconds)

    def find_keeper(self):
        if not (self.keeper and self.keeper.life.alive):
            self.keeper = Keeper(self, self._bequest or f"k{next(self._keepers)}")
            self._bequest = None
        return self.keeper

    def resize(self, size):
        self.size = size
        if self.agent:
            self.agent.life.after(0, self.agent.measure)

    def kill_agent(self, away_seconds):
        if self.agent:
            self.agent.die()
            self.agent = None
            self.life.after(away_seconds, self._start_agent)

    def stall_agent(self, seconds):
        if self.agent:
            self.agent.life.stop_for(seconds)

    def kill_keeper(self):
        if self.keeper and self.keeper.life.alive:
            self.laws.results_destroyed(self.keeper.exits)
            # As when it is told to end, and not killed.
            if not (self.processes or self.keeper.exits) and self.world.chance(0.5):
                self._bequest = self.keeper.id
            self.keeper.die()

    def reboot(self, away_seconds=1.0):
        self.world.note(self.name, "goes down")
        self.kill_keeper()
        self.kill_agent(away_seconds)
        self.processes.clear()
        self._bequest = None
        self._booted_at = self.world.now

    def sleep(self, seconds):
        """The lease clock counts a sleep, so it jumps ahead for those who slept."""
        if not self.life.stopped:
            self.life.stop_for(seconds)
            self.world.after(seconds, self._wake_up)

    def pause_vm(self, seconds):
        """No clock of the machine counts this."""
        if not self.life.stopped:
            self.life.stop_for(seconds)
            self.world.after(seconds, self._continue_vm, seconds)
            self.misled_until = self.world.now + seconds + 2 * self.lease_seconds
            self._put_beyond_fencing()

    def _continue_vm(self, paused_seconds):
        self._booted_at += min(paused_seconds, self.world.now - self._booted_at)
        self._wake_up()

    def _wake_up(self):
        if self.keeper and self.keeper.life.alive:
            self.keeper.wake_up()
        else:
            # The guard of a dead keeper wakes as promptly as a keeper would.
            self.processes.clear()

    def _start_agent(self):
        self.agent = Agent(self)

    def _put_beyond_fencing(self):
        for process in self.processes.values():
            process.beyond_fencing = True


@dataclass(eq=False)
class Stream:
    name: str
    up: Pipe | None = None
    down: Pipe | None = None
    # For the laws: what the agent was running when it sent each report.
    started: dict = field(default_factory=dict)


class Network:
    def __init__(self, world, server, lease_seconds):
        self.late_share = self.repeat_share = 0.0
        self._world, self._server, self._lease_seconds = world, server, lease_seconds
        self._streams = itertools.count(1)
        self.store = server.store

    def reaches_server(self, machine):
        return self._server.life.alive and self._world.now >= max(machine.cut_off_until.values())

    def dial(self, machine, agent):
        def blocked(direction):
            return lambda: self._world.now < machine.cut_off_until[direction]

        server = self._server
        if not self.reaches_server(machine):
            return None
        stream = Stream(f"{machine.name}/{next(self._streams)}")
        stream.up = Pipe(server.life, lambda m: server.hear(stream, m), self._delay, blocked("up"))
        stream.down = Pipe(
            agent.life, lambda m: agent.hear(stream, m), self._delay, blocked("down")
        )
        server.accept(stream, self.send)
        return stream

    def send(self, pipe, message):
        """`agents.proto` promises that repeating any order or report is harmless."""
        pipe.send(message)
        if message.WhichOneof("body") != "welcome" and self._world.chance(self.repeat_share):
            pipe.send(message)

    def _delay(self):
        late = self._world.chance(self.late_share)
        return self._world.up_to(1.5 * self._lease_seconds if late else 0.02)
