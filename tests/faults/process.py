"""A model of a task's processes, of their image, and of the keeper's orders about that."""

from dataclasses import dataclass, field

from slacktide._protocol.messages import Ending, Launch
from slacktide_nodeagent.core.attempt import Holding


@dataclass(frozen=True)
class Image:
    task: tuple
    steps: list
    steps_done: int
    needs_seconds: float
    exit_code: int


@dataclass(eq=False)
class Dump:
    """This is the order, and comes back as the answer."""

    attempt: int
    image: Image | None = None
    failure: str = ""


@dataclass
class Resume:
    attempt: int


@dataclass(eq=False)
class Process:
    launch: Launch
    holding: Holding
    needs_seconds: float
    exit_code: int
    running_since: float | None
    earlier_seconds: float = 0.0
    # Set once it is being stopped.
    cause: Ending | None = None
    warned: bool = False
    stopped: bool = False
    # It met the case in which fencing promises nothing.
    beyond_fencing: bool = False
    # A step is a stretch of running. All copies of one process share the list of who took each.
    steps: list = field(default_factory=list)
    steps_done: int = 0
    restoring: bool = False
    dump: Dump | None = None
    ran_since_dump: bool = False
    # These three are of its stop.
    despite_hold: bool = False
    receipt: Holding | None = None
    killed: bool = False
    # For the command of a gang: the machine and process of each member.
    peers: list = field(default_factory=list)
    task: tuple = field(init=False)

    def __post_init__(self):
        self.task = (self.launch.job, self.launch.stage.name, self.launch.index)

    @property
    def gang(self):
        """The attempt of its first member, since members' ids are consecutive."""
        return self.launch.attempt - self.launch.member

    @property
    def is_bereft(self):
        """Some peer is dead or dying, so it cannot do its work."""
        return any(
            peer.cause or machine.processes.get(peer.launch.attempt) is not peer
            for machine, peer in self.peers
            if peer is not self
        )

    def run_seconds(self, now):
        since = self.running_since
        return self.earlier_seconds + (0.0 if since is None else now - since)
