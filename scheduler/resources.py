"""Amounts of resources: cores in millicores, memory in bytes, and named ones such as `gpu`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

CORES = "cores"
MEMORY = "memory"

Amounts = tuple[tuple[str, int], ...]
K = TypeVar("K", bound=Hashable)


def tally(counts: Counter[K], key: K, change: int) -> None:
    """A count that comes to zero is dropped."""
    if count := counts.pop(key, 0) + change:
        counts[key] = count


class Shape(NamedTuple):
    """What one task needs. Tasks of equal shape fit the same places."""

    # Cores come first.
    amounts: Amounts
    labels: tuple[tuple[str, str], ...]

    @classmethod
    def of(
        cls, millicores: int, memory_bytes: int, named: Mapping[str, int], labels: Mapping[str, str]
    ) -> "Shape":
        amounts = ((CORES, millicores), (MEMORY, memory_bytes), *sorted(named.items()))
        return cls(amounts, tuple(sorted(labels.items())))

    @property
    def millicores(self) -> int:
        return self.amounts[0][1]

    @property
    def memory_bytes(self) -> int:
        return self.amounts[1][1]

    @property
    def cores_only(self) -> Amounts:
        """What suspending frees."""
        return self.amounts[:1]

    @property
    def kept(self) -> Amounts:
        """What a suspended task keeps."""
        return self.amounts[1:]


class Usage(defaultdict[str, int]):
    """A running sum of amounts."""

    def __init__(self) -> None:
        super().__init__(int)

    def add(self, amounts: Amounts, times: int = 1) -> None:
        for resource, amount in amounts:
            self[resource] += times * amount

    def dominant_share(self, whole: Mapping[str, float]) -> float:
        """The largest part of `whole` that any one resource takes."""
        share = 0.0
        for resource, amount in self.items():
            if (total := whole.get(resource)) and amount / total > share:
                share = amount / total
        return share
