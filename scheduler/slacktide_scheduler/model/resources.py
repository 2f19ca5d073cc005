"""Resources are cores in millicores, memory in bytes, and named ones such as `gpu`."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

CORES = "cores"
MEMORY = "memory"
# Every task takes one of its node's seats, and an exclusive task takes them all. Queues do not
# count seats, and the space keeps the name apart from those that users can give.
SEATS = "node seats"
ALL_SEATS = 2**30

Amounts = tuple[tuple[str, int], ...]
K = TypeVar("K", bound=Hashable)


def tally(counts: dict[K, int], key: K, change: int) -> None:
    """A count that comes to zero is dropped."""
    if count := counts.pop(key, 0) + change:
        counts[key] = count


class Shape(NamedTuple):
    """A shape is what one task needs. Tasks of equal shape fit the same places."""

    millicores: int
    memory_bytes: int
    # Cores, memory, and then the named resources.
    amounts: Amounts
    labels: tuple[tuple[str, str], ...]
    # Names of nodes. With no `only_nodes`, any node that is not excluded will do.
    only_nodes: frozenset[str] = frozenset()
    exclude_nodes: frozenset[str] = frozenset()
    exclusive: bool = False

    @classmethod
    def of(
        cls, millicores: int, memory_bytes: int, named: Mapping[str, int], labels: Mapping[str, str]
    ) -> "Shape":
        shape = _plain_shape(millicores, memory_bytes)
        if not (named or labels):
            return shape
        amounts = (*shape.amounts, *sorted(named.items()))
        return cls(millicores, memory_bytes, amounts, tuple(sorted(labels.items())))

    def allows(self, node: str) -> bool:
        return node not in self.exclude_nodes and (not self.only_nodes or node in self.only_nodes)

    @property
    def seats(self) -> int:
        return ALL_SEATS if self.exclusive else 1

    @property
    def on_node(self) -> Amounts:
        """All that it takes of a node."""
        return (*self.amounts, (SEATS, self.seats))

    @property
    def cores_only(self) -> Amounts:
        """What suspending frees."""
        return self.amounts[:1]

    @property
    def kept(self) -> Amounts:
        """What a suspended task keeps."""
        return self.amounts[1:]

    def times(self, count: int) -> "Shape":
        """What so many take together."""
        if count == 1:
            return self
        amounts = tuple((resource, count * amount) for resource, amount in self.amounts)
        return Shape(count * self.millicores, count * self.memory_bytes, amounts, *self[3:])

    def with_cores(self, millicores: int) -> "Shape":
        return Shape(millicores, self.memory_bytes, ((CORES, millicores), *self.kept), *self[3:])


@functools.lru_cache(maxsize=1024)
def _plain_shape(millicores: int, memory_bytes: int) -> Shape:
    return Shape(millicores, memory_bytes, ((CORES, millicores), (MEMORY, memory_bytes)), ())


class UsedAmounts(Mapping[str, int]):
    """This is a running sum of amounts. Any resource may be asked for.

    Cores and memory are attributes, since every task changes several of these sums twice.
    """

    __slots__ = ("memory_bytes", "millicores", "named")

    def __init__(self) -> None:
        self.millicores = self.memory_bytes = 0
        self.named: dict[str, int] = {}

    def __getitem__(self, resource: str) -> int:
        if resource == CORES:
            return self.millicores
        return self.memory_bytes if resource == MEMORY else self.named.get(resource, 0)

    def __iter__(self) -> Iterator[str]:
        return iter((CORES, MEMORY, *self.named))

    def __len__(self) -> int:
        return 2 + len(self.named)

    @property
    def is_empty(self) -> bool:
        return not (self.millicores or self.memory_bytes or self.named)

    def add(self, amounts: Amounts, times: int = 1) -> None:
        for resource, amount in amounts:
            if resource == CORES:
                self.millicores += times * amount
            elif resource == MEMORY:
                self.memory_bytes += times * amount
            else:
                tally(self.named, resource, times * amount)

    def dominant_share(self, whole: Mapping[str, float]) -> float:
        """The largest part of `whole` that any one resource takes."""
        share = self.millicores / total if (total := whole.get(CORES)) else 0.0
        if (total := whole.get(MEMORY)) and self.memory_bytes / total > share:
            share = self.memory_bytes / total
        for resource, amount in self.named.items():
            if (total := whole.get(resource)) and amount / total > share:
                share = amount / total
        return share
