"""Delay scheduling runs a task where its input is, or waits a little for such a place."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from slacktide_scheduler.model.nodes import Mask, Node, NodeTable
from slacktide_scheduler.model.work import NORMAL_PRIORITY, InputWait, Request
from slacktide_scheduler.settings import Policy

# How many of a request's tasks are searched for one whose input suits a free node.
WINDOW = 256
# Even a saturated link leaves a new transfer some of its bandwidth.
_LEAST_BANDWIDTH_SHARE = 0.05


class InputKey(NamedTuple):
    source: str
    # Whose cache entry it is, or empty for a file in a data folder.
    user: str


@dataclass(slots=True)
class Match:
    """A match is a task, or with no index any task, and the nodes on which it should start."""

    index: int | None
    nodes: Mask
    local: bool = False
    # The nodes were chosen for the input's sake, so placement must not wait for another.
    narrowed: bool = False


class Locality:
    """This is an index of which nodes have which inputs."""

    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        # The size of the input on each node that has it.
        self._holders: dict[InputKey, dict[Node, int]] = {}
        self._held: dict[Node, set[InputKey]] = {}
        # A job may be waiting, so a fall in the network's load is worth a pass.
        self.has_delayed = False

    def add(self, node: Node, key: InputKey, size: int) -> None:
        self._holders.setdefault(key, {})[node] = size
        self._held.setdefault(node, set()).add(key)

    def remove(self, node: Node, key: InputKey) -> None:
        if key in self._held.get(node, ()):
            self._held[node].remove(key)
            del self._holders[key][node]
            if not self._holders[key]:
                del self._holders[key]

    def forget(self, node: Node) -> None:
        for key in list(self._held.get(node, ())):
            self.remove(node, key)
        self._held.pop(node, None)

    def network_load(self) -> float:
        connected = self._nodes.connected
        return float(self._nodes.network_load.mean(where=connected)) if connected.any() else 0.0

    def match(
        self, request: Request, room: Mask, policy: Policy, now: float
    ) -> Match | InputWait | None:
        """Pair a task with some of the nodes in `room`. None if they declined every task."""
        tasks: Iterable[tuple[int | None, str]]
        if request.inputs is not None:
            tasks = islice(request.inputs.items(), WINDOW + len(request.saved))
        elif request.shared_input is not None:
            tasks = [(None, request.shared_input)]
        else:
            return Match(None, room)
        usable = self._nodes.fits_when_empty(request.shape)
        usable = usable & ~self._nodes.named(request.refusals.get(None, ()))
        unheld: Match | None = None
        remote: tuple[Match, dict[Node, int]] | None = None
        for index, source in tasks:
            if index in request.saved:
                continue
            refusals = request.refusals.get(index)
            allowed = room & ~self._nodes.named(refusals) if refusals else room
            if refusals and not allowed.any():
                continue
            holders = self._usable_holders(source, request.job.user, usable)
            if near := [node.slot for node in holders if allowed[node.slot]]:
                return Match(index, self._nodes.mask_of(near), local=True, narrowed=True)
            if holders:
                remote = remote or (Match(index, allowed), holders)
            else:
                unheld = unheld or Match(index, allowed, narrowed=bool(refusals))
                if not self._holders:
                    break
        # An input that no node has must travel whoever waits, so such tasks use the free nodes.
        if unheld or not remote:
            return unheld
        match, holders = remote
        return self._wait(request, holders, policy, now) or self._in_rack(match, holders)

    def take_for(self, request: Request, node: Node, most: int) -> Sequence[int | None]:
        """Take tasks that are as well off on `node` as anywhere, those that are local there first.

        As in a `Match`, no index means any task.
        """
        user = request.job.user
        if request.inputs is None:
            source = request.shared_input
            return [] if source and self._is_on(node, source, user) is False else [None] * most
        local, unheld = [], []
        for index, source in islice(request.inputs.items(), WINDOW + most):
            if node.name not in request.refusals.get(index, ()):
                if is_here := self._is_on(node, source, user):
                    local.append(index)
                elif is_here is None:
                    unheld.append(index)
        taken = [*local, *unheld][:most]
        for index in taken:
            del request.inputs[index]
        return taken

    def _is_on(self, node: Node, source: str, user: str) -> bool | None:
        """None if no node has it."""
        if not self._holders:
            return None
        own, anyones = (self._holders.get(InputKey(source, owner), ()) for owner in (user, ""))
        return node in own or node in anyones if own or anyones else None

    def _usable_holders(self, source: str, user: str, usable: Mask) -> dict[Node, int]:
        return {
            node: size
            for owner in (user, "")
            for node, size in self._holders.get(InputKey(source, owner), {}).items()
            if usable[node.slot]
        }

    def _wait(
        self, request: Request, holders: dict[Node, int], policy: Policy, now: float
    ) -> InputWait | None:
        load = self.network_load()
        if not policy.order.waits_for_inputs or load < policy.locality_load:
            return None
        if request.job.priority > NORMAL_PRIORITY or request.job.starved:
            return None
        node, size = next(iter(holders.items()))
        longest = policy.locality_wait_seconds * load
        if bandwidth := float(self._nodes.bytes_per_second[node.slot]):
            longest = min(longest, size / (bandwidth * max(1 - load, _LEAST_BANDWIDTH_SHARE)))
        since = request.input_wait.since if request.input_wait else now
        if now >= since + longest:
            return None
        self.has_delayed = True
        names = tuple(holder.name for holder in islice(holders, 5))
        return InputWait(since, since + longest, load, names)

    def _in_rack(self, match: Match, holders: Iterable[Node]) -> Match:
        racks = {node.rack for node in holders if node.rack}
        mates = [node.slot for node in self._nodes.among(match.nodes) if node.rack in racks]
        nodes = self._nodes.mask_of(mates) if mates else match.nodes
        return Match(match.index, nodes, narrowed=True)
