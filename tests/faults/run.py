"""One seeded run: a storm of faults, and then a calm in which every job must end."""

import contextlib
import os
import tempfile
from pathlib import Path

from slacktide_scheduler.settings import Absolute, Order, PlacementName, Policy, QueueSettings
from tests.faults.agent import RESOURCES
from tests.faults.gangs import Gangs
from tests.faults.laws import CAPPED_MILLICORES, Broken, Laws
from tests.faults.machine import FULL_SIZE, GIB, Machine, Network
from tests.faults.server import Server
from tests.faults.users import Users
from tests.faults.world import World

_STORM_SECONDS = 20
_CALM_SECONDS = 600
# Commits to a disk would be most of a run's time.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_COMPANIONS = (
    ["resize", "resize"],
    ["resize", "reset a stream"],
    ["resize", "spoil a commit"],
    ["kill a keeper", "kill an agent"] * 2,
    ["partition"],
    ["break a node"],
)
# The share of runs that have checkpoints, and what makes their tasks move.
_MOVING_SHARE = 0.5
_MOVERS = ("drain", "announce an eviction", "leave", "resize", *["requeue"] * 8)
# These are aimed at each step of a move.
KILLS = ("kill the RM", "kill an agent", "kill a keeper", "kill CRIU")
STEPS = (
    *("dump", "upload", "end of the save", "commit of the checkpoint"),
    *("commit of the launch", "download", "restore", "end of the restore"),
)
_OF_MOVES = ("kill CRIU", "continue a dumped task", "fill the store", "damage an image", "requeue")


def run(seed, trace=None, gangs=False):
    """Raises if a law is broken. `trace` is called with a line for each thing that happens."""
    with (
        tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder,
        contextlib.closing(Run(World(seed, trace), Path(folder) / "journal.db", gangs)) as one,
    ):
        one.storm()
        one.calm()
        return one.laws.seen


class Run:
    def __init__(self, world, path, gangs=False):
        self.laws = Laws(world)
        self._world, self._lease = world, world.pick(4.0, 4.0, 6.0, 12.0)
        policy = Policy(
            queues=(
                *(QueueSettings(name="a"), QueueSettings(name="b")),
                QueueSettings(name="capped", max=Absolute(millicores=CAPPED_MILLICORES)),
            ),
            order=world.pick(Order.SHORT_FIRST, *Order),
            placement=world.pick(*PlacementName),
            default_estimate_seconds=4,
            reclaim_after_seconds=1,
            reserve_after_seconds=world.pick(3, 60),
        )
        self._server = Server(world, self.laws, path, policy, self._lease)
        self._network = Network(world, self._server, self._lease)
        self._users = Users(world, self._server, self.laws)
        self._machines = [
            Machine(f"n{number + 1}", world, self._network, self.laws, self._lease)
            for number in range(world.pick(2, 3, 3, 4) if gangs else world.pick(1, 2, 2, 2, 3))
        ]
        self._gangs = gangs and Gangs(world, self.laws, self._machines)
        # A few kinds in each run, so that each gets to strike often and in every order.
        kinds = [kind for kind in FAULTS if kind not in _OF_MOVES]
        self._faults = world.random.sample(kinds, world.pick(1, 2, 4, len(kinds)))
        self._faults += world.pick(*_COMPANIONS)
        if gangs:
            self._users.widest = len(self._machines)
            self._faults += ["resize", *world.pick([], ["starve a member"])]
        self._temptation = world.pick(0.0, 0.03, 0.1, 0.25)
        self._steps = ()
        self._moving = world.chance(_MOVING_SHARE)
        if self._moving:
            self._users.saving_share = world.pick(0.5, 1.0)
            self._faults += world.random.sample(_OF_MOVES, 2)
            self._temptation /= 8
            # With few steps in a run, most moves get as far as those.
            self._steps = world.random.sample(STEPS, min(world.pick(1, 2, 8), len(STEPS)))
            for machine in self._machines:
                machine.checkpoint_obstacle = "there is no CRIU" * world.chance(0.1)
                machine.restores = world.chance(0.9)

    def close(self):
        self._server.close()

    def storm(self):
        world, users = self._world, self._users
        self._network.late_share = world.pick(0.0, 0.02, 0.1)
        self._network.repeat_share = world.pick(0.0, 0.1)
        world.tempt = self._tempt
        world.pick(users.submit, users.submit, users.submit_tiny)()
        of_moves = ((users.submit_long, 3), (self._cause_moves, 30)) if self._moving else ()
        if self._moving:
            users.submit_long()
        for action, most in (
            *((users.submit, 6), (self._strike, 4 if self._moving else 12), *of_moves),
            *((users.cancel, 2), (users.retry, 3), (users.prioritise, 1)),
            *((users.submit_tiny, 1), (users.hold_any, 1)),
        ):
            for _ in range(world.random.randint(most // 3, most)):
                world.after(world.up_to(_STORM_SECONDS), action)
        self._run_until(_STORM_SECONDS + 0.1)

    def calm(self):
        world = self._world
        world.note("world", "calms down")
        self._faults, self._server.doom = [], None
        self._network.late_share = self._network.repeat_share = 0.0
        for machine in self._machines:
            machine.resize(FULL_SIZE)
            machine.longest_task_seconds, machine.broken_until = 0.5, 0.0
        while unfinished := self._unfinished():
            if world.now > _STORM_SECONDS + _CALM_SECONDS:
                raise Broken(f"the calm does not end everything: {unfinished}")
            for machine in self._machines:
                member = self._server.core.members.by_name.get(machine.name)
                if member and member.record.drain:
                    self._users.drain(machine.name, None)
            for manager in list(self._server.core.jobs.managers.values()):
                if manager.record.held:
                    self._users.hold(manager, False)
            self._run_until(world.now + 1)
        self.laws.check_journal(self._server.reader)
        members = self._server.core.members.by_name.values()
        self.laws.seen["quarantines"] += sum(bool(member.record.quarantine) for member in members)

    def _run_until(self, moment):
        while self._world.now < moment:
            self._world.run_next()
            if self._gangs:
                self._gangs.watch()
            self.laws.check_running([p for machine in self._machines for p in machine.running()])
            for machine in self._machines:
                self.laws.check_resources(machine.processes.values(), RESOURCES)

    def _unfinished(self):
        server = self._server
        if not server.life.alive or len(self.laws.acknowledged) < len(self.laws.specs):
            return "a submit has no answer"
        if jobs := list(server.core.jobs.managers):
            return f"jobs {jobs} go on"
        for machine in self._machines:
            agent = machine.agent
            if not (agent and agent.node.connected):
                return f"{machine.name} is away"
            if machine.processes or machine.keeper.exits or agent.node.live:
                return f"{machine.name} still has attempts"
            if agent.node.holds_results:
                return f"{machine.name} still has results"
            if machine.images or agent.checkpoints.under_way:
                return f"{machine.name} still has images"
        if server.store.files:
            return "the store still has checkpoints"
        if not all(job.state.ended for job in server.reader.jobs("", (), None, 100)):
            return "the journal has a job that has not ended"
        return any(server.core.scheduler.queues.root.used.values()) and "resources are in use"

    def _cause_moves(self):
        self._strike(kinds=_MOVERS)
        self._world.after(3, self._users.drain, self._world.pick(*self._machines).name, None)

    def _tempt(self, machine, step=""):
        users, world = self._users, self._world
        if step in self._steps and self._faults and world.chance(0.9 / len(self._steps)):
            kinds = world.pick(KILLS, KILLS, KILLS, _OF_MOVES, _MOVERS, self._faults)
            # The node at the move's other end is struck too.
            machine = machine if world.chance(0.8) else None
            world.after(world.up_to(world.pick(0.002, 0.02)), self._strike, machine, kinds, step)
        if self._faults and self._server.core.attempts.followers and self._world.chance(0.05):
            meddle = self._world.pick(users.cancel, users.hold_any, users.prioritise, users.submit)
            self._world.after(self._world.up_to(0.02), meddle)
        if self._world.chance(self._temptation):
            self._world.after(
                self._world.up_to(self._world.pick(0.002, 0.04)), self._strike, machine
            )

    def _strike(self, machine=None, kinds=(), step=""):
        if not self._faults:
            return
        world = self._world
        name, machine = world.pick(*kinds or self._faults), machine or world.pick(*self._machines)
        seconds = self._lease * world.up_to(world.pick(0.02, 0.3, 2.5))
        world.note("FAULT", name, f"({machine.name}, {seconds:.2f} s)")
        self.laws.seen[name] += 1
        if step and name in KILLS:
            self.laws.seen[f"{name} at the {step}"] += 1
        (FAULTS | _OF_GANGS)[name](self, machine, seconds)

    def _kill_rm(self, _, seconds):
        self._server.crash(seconds)

    def _spoil_commit(self, _, seconds):
        self._server.doom = self._world.pick("before", "during", "after", "disk full"), seconds

    def _set_date(self, _, seconds):
        """Only a starting RM reads the date."""
        self._server.wall_clock_offset += self._world.pick(-1, 1) * self._world.pick(5, 4e4, 4e5)
        self._server.crash(seconds)

    def _partition(self, machine, seconds):
        for direction in self._world.pick(["up"], ["down"], ["up", "down"]):
            machine.cut_off_until[direction] = self._world.now + seconds

    def _reset_stream(self, machine, seconds):
        """Each end learns of it in its own time."""
        if stream := machine.agent and machine.agent.stream:
            first, second = self._world.random.sample([stream.up, stream.down], 2)
            first.cut()
            self._world.after(seconds, second.cut)

    def _resize(self, machine, _):
        pick = self._world.pick
        machine.resize((pick(0, 1000, 2000, 3000, 3000), pick(2, 4, 4, 4) * GIB))

    def _break_node(self, machine, seconds):
        if not machine.broken_until:
            self._users.submit_array()
        machine.broken_until = self._world.now + 3 * seconds

    def _fill_store(self, _, seconds):
        self._server.store.full_until = self._world.now + seconds

    def _leave(self, machine, _):
        if agent := machine.agent:
            agent.life.after(0, agent.leave)

    def _announce_eviction(self, machine, seconds):
        if agent := machine.agent:
            agent.life.after(0, agent.expect_eviction, seconds)


FAULTS = {
    "kill the RM": Run._kill_rm,
    "spoil a commit": Run._spoil_commit,
    "set the date": Run._set_date,
    "kill an agent": lambda _, machine, seconds: machine.kill_agent(seconds),
    "stall an agent": lambda _, machine, seconds: machine.stall_agent(seconds),
    "kill a keeper": lambda _, machine, __: machine.kill_keeper(),
    "hang a keeper": lambda _, machine, seconds: machine.hang_keeper(seconds),
    "hang a file system": lambda _, machine, seconds: machine.hang_file_system(seconds),
    "reboot": lambda _, machine, seconds: machine.reboot(seconds),
    "sleep": lambda _, machine, seconds: machine.sleep(seconds),
    "pause a VM": lambda _, machine, seconds: machine.pause_vm(seconds),
    "partition": Run._partition,
    "reset a stream": Run._reset_stream,
    "resize": Run._resize,
    "break a node": Run._break_node,
    "leave": Run._leave,
    "announce an eviction": Run._announce_eviction,
    "drain": lambda run, machine, seconds: run._users.drain(machine.name, seconds),
    "requeue": lambda run, *_: run._users.requeue(),
    "kill CRIU": lambda _, machine, __: machine.kill_criu(),
    "continue a dumped task": lambda _, machine, __: machine.continue_dumped_tasks(),
    "fill the store": Run._fill_store,
    "damage an image": lambda run, *_: run._server.store.damage(),
}
_OF_GANGS = {"starve a member": lambda run, machine, _: run._gangs.starve_a_member(machine)}
