"""A model of a parallel program, which dies with any of its members, and the laws of gangs."""

from collections import defaultdict

from slacktide._protocol.messages import Ending, EndKind
from tests.faults.laws import require


class Gangs:
    """It looks at the machines after each event, so it notices a death however that came."""

    def __init__(self, world, laws, machines):
        self._world, self._laws, self._machines = world, laws, machines
        # By the id of the first member: the machine and process of each member that has started.
        self._started = defaultdict(dict)
        self._doomed = set()

    def watch(self):
        for machine in self._machines:
            for process in machine.processes.values():
                launch = process.launch
                if launch.hosts and launch.member not in self._started[process.gang]:
                    self._note_start(machine, process)
                if launch.hosts and not launch.member and process not in self._doomed:
                    self._fail_if_bereft(machine, process)

    def starve_a_member(self, machine):
        peers = [process for process in machine.running() if process.launch.member]
        if peers and machine.keeper.life.alive:
            peer = self._world.pick(*peers)
            self._laws.exceeded_a_limit(peer)
            machine.keeper.life.after(
                0, machine.keeper.cut_short, peer, Ending(EndKind.OUT_OF_MEMORY, 137)
            )

    def _note_start(self, machine, process):
        launch, members = process.launch, self._started[process.gang]
        members[launch.member] = machine, process
        require(launch.hosts[launch.member][0] == machine.name, "member on another node")
        for _, other in members.values():
            require(other.launch.hosts == launch.hosts, "members disagree on their nodes")
        if not launch.member:
            self._laws.seen["gangs"] += 1
            self._laws.seen["moves of gangs"] += bool(launch.saved)
            is_whole = len(members) == launch.stage.nodes
            require(is_whole, "command started before its peers", process.task)
            process.peers = list(members.values())

    def _fail_if_bereft(self, machine, first):
        """It notices before the RM does, or later, or never. Its script may even exit with 0."""
        if first.is_bereft:
            self._doomed.add(first)
            seconds = self._world.up_to(self._world.pick(0.002, 0.002, 0.1, 1000))
            ending = Ending(EndKind.EXITED, self._world.pick(1, 1, 0))
            machine.keeper.life.after(seconds, self._notice, machine.keeper, first, ending)

    def _notice(self, keeper, first, ending):
        if first.running_since is not None and keeper.cut_short(first, ending):
            self._laws.seen["commands that died with a peer"] += 1
