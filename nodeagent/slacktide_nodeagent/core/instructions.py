"""These are the instructions that the core gives its shell, which carries them out in order."""

from dataclasses import dataclass

from slacktide._protocol.messages import EndKind, Launch, SignalOrder
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.attempt import Holding


@dataclass(frozen=True, slots=True)
class Eviction:
    """This is the news that the node's machine is about to be taken away."""

    reason: str
    # When the tasks that are still there are stopped.
    stop_at: float


@dataclass(frozen=True, slots=True)
class Fetch:
    """Get its checkpoint, files, image and inputs. Call `NodeCore.inputs_ready` or `ended`."""

    launch: Launch


@dataclass(frozen=True, slots=True)
class Start:
    """Run the command, then call `NodeCore.started`, and in the end `NodeCore.ended`."""

    launch: Launch
    holding: Holding


@dataclass(frozen=True, slots=True)
class LineUp:
    """Have the keeper start it by itself, in its turn, in the place of `launch.follows`.

    The place passes on only from an attempt that exited with no hold, warning or stop, under a good
    lease and with the agent there. Its `NodeCore.ended` names its successor.
    """

    launch: Launch
    holding: Holding


@dataclass(frozen=True, slots=True)
class RecallFollowers:
    """Call `NodeCore.ended`, with NO_ROOM, for those of these followers that still wait."""

    attempts: list[int]
    detail: str


@dataclass(frozen=True, slots=True)
class UpdateHolding:
    """Store the holding of a started attempt, and freeze or thaw it as that says."""

    attempt: int
    holding: Holding


@dataclass(frozen=True, slots=True)
class StopAttempt:
    """End every process of a started attempt, then call `NodeCore.ended`."""

    attempt: int
    kind: EndKind
    detail: str
    # Empty means TERM.
    signal: str = ""
    # With one, even a frozen task is thawed to get the signal. None means the node's `kill_grace`.
    # A second order changes nothing, unless its grace ends sooner.
    grace_seconds: float | None = None
    # For `Inheritance.holdings`, if the task ends unspoiled.
    receipt: Holding | None = None


@dataclass(frozen=True, slots=True)
class Save:
    """Put a checkpoint in the store, then call `NodeCore.saved` or `save_failed`.

    The task is frozen or has exited, and is left so.
    """

    attempt: int
    checkpoint: Checkpoint
    run_seconds: float


@dataclass(frozen=True, slots=True)
class AbortSave:
    """Drop the save that is under way, with no answer."""

    attempt: int


@dataclass(frozen=True, slots=True)
class SetTimeLimit:
    """Give an attempt that the keeper has another time limit, or none."""

    attempt: int
    seconds: float | None


@dataclass(frozen=True, slots=True)
class SignalAttempt:
    """Send a signal to a started attempt."""

    order: SignalOrder


@dataclass(frozen=True, slots=True)
class WarnAttempt:
    """Signal a started attempt, and stop it when its time is up or as soon as it is frozen."""

    attempt: int
    eviction: Eviction


@dataclass(frozen=True, slots=True)
class Release:
    """Give up the downloads, save, inputs and folders of an attempt that is over."""

    attempt: int


@dataclass(frozen=True, slots=True)
class ForgetAttempts:
    attempts: list[int]


@dataclass(frozen=True, slots=True)
class RenewLease:
    """Extend the keeper's lease. Only a `reconciled` one thaws a node whose lease has ended."""

    until: float
    reconciled: bool
    incarnation: str
    epoch: int


@dataclass(frozen=True, slots=True)
class Reconnect:
    """Close the stream, and open another when `NodeCore.may_connect`."""

    reason: str


Instruction = (
    Fetch
    | Start
    | LineUp
    | RecallFollowers
    | UpdateHolding
    | SetTimeLimit
    | StopAttempt
    | Save
    | AbortSave
    | SignalAttempt
    | WarnAttempt
    | Release
    | ForgetAttempts
    | RenewLease
    | Reconnect
)
