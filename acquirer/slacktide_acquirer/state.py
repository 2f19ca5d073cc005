"""This is all that an acquirer remembers across a restart. A new field needs a default."""

import re
from dataclasses import dataclass, field

from slacktide_acquirer.policy import Pool

FORMAT = 1


@dataclass(frozen=True, slots=True)
class ProvidedNode:
    """This is what a node offers at its best. Cores or memory of 0 are unknown."""

    millicores: int
    memory_bytes: int
    resources: dict[str, int]
    labels: dict[str, str]


@dataclass(slots=True)
class Machine:
    """A machine is the provider's side of a member of the pool."""

    requested_at: float
    # The provider has made it or listed it, and so charges for it.
    exists: bool = False
    listed: bool = False
    # When the provider confirmed that it is deleted. The RM may have yet to hear of that.
    gone_at: float | None = None
    # When it was last seen to have work. None until it joins.
    busy_at: float | None = None
    useful_core_seconds: float = 0.0

    def seconds(self, now: float) -> float:
        until = now if self.gone_at is None else self.gone_at
        return until - self.requested_at if self.exists else 0.0


@dataclass(slots=True, kw_only=True)
class AcquirerState:
    format: int = FORMAT
    # Begins the name of each of its nodes. It has a random part, so no other pool shares it.
    prefix: str
    provider: str
    # The setting that says where the provider has its machines, in words.
    place: str = ""
    # A digest of the authority of the cluster that the nodes joined.
    cluster: str = ""
    now: float = 0.0
    serial: int = 0
    # The last change of capacity that was taken in.
    sequence: int = 0
    size: int = 0
    pool: Pool = field(default_factory=Pool)
    machines: dict[str, Machine] = field(default_factory=dict)
    # Those of the latest nodes, by name, and a digest of the settings that they were made with.
    kinds: dict[str, ProvidedNode] = field(default_factory=dict)
    recipe: str = ""
    # The sums over nodes that have been released.
    node_seconds: float = 0.0
    useful_core_seconds: float = 0.0
    # What is failing at present, in words, by the step that fails.
    problems: dict[str, str] = field(default_factory=dict)

    def serial_of(self, name: str) -> int | None:
        """None if the name is not one of this pool's."""
        match = re.fullmatch(rf"{re.escape(self.prefix)}-([1-9][0-9]{{0,11}})", name)
        return int(match[1]) if match else None

    def alive(self) -> list[str]:
        """The machines that exist, or may."""
        return [name for name, machine in self.machines.items() if machine.gone_at is None]
