"""These are what the shell tells the fleet, and what the fleet asks of it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slacktide_acquirer.policy import Sighting
from slacktide_acquirer.state import ProvidedNode


@dataclass(frozen=True, slots=True)
class NodeView:
    sighting: Sighting
    kind: ProvidedNode
    connected: bool = True
    useful_core_seconds: float = 0.0


class CoreChange(NamedTuple):
    node: str
    millicores: int
    seconds_ago: float


@dataclass(frozen=True, slots=True)
class PoolDemand:
    """These are the waiting tasks that more of this pool's nodes could start, and those nodes."""

    tasks: int = 0
    nodes: int = 0
    # A smaller cluster would lower a maximum that tasks are waiting under.
    held_by_fraction: bool = False


@dataclass(frozen=True, slots=True)
class ClusterView:
    """This is one look at the cluster."""

    nodes: Mapping[str, NodeView]
    demand: PoolDemand = PoolDemand()
    changes: Sequence[CoreChange] = ()
    sequence: int = 0


@dataclass(frozen=True, slots=True)
class Listing:
    """A listing names the machines that a provider has."""

    names: frozenset[str]
    # Those whose agents have ended for good, each with its last words.
    stopped: Mapping[str, str] = field(default_factory=dict)


class Verb(enum.StrEnum):
    CREATE = "create"
    DELETE = "delete"
    LIST = "list"


class ProviderCall(NamedTuple):
    verb: Verb
    node: str = ""


@dataclass(frozen=True, slots=True)
class CallFailure:
    cause: str
    # The provider may yet carry the call out.
    in_doubt: bool = False


Outcome = Listing | CallFailure | None


@dataclass(frozen=True, slots=True)
class Note:
    """A note is a line for the log."""

    event: str
    fields: Mapping[str, object]
    warning: bool = False


@dataclass(frozen=True, slots=True)
class AcquirerSteps:
    """These are the steps that the shell takes, once the state is durable."""

    calls: Sequence[ProviderCall]
    # Each with the seconds that its tasks have left.
    drain: Mapping[str, float]
    # Deleted nodes, for the RM to forget.
    forget: Sequence[str]
