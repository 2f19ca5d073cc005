"""This module keeps the nodes, with their resources in numpy columns."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from slacktide_scheduler.model.resources import ALL_SEATS, CORES, MEMORY, SEATS, Shape
from slacktide_scheduler.model.shortcuts import shortcuts_for
from slacktide_scheduler.model.work import Allocation

Mask = NDArray[np.bool_]
Column = NDArray[np.int64]

_MAX_COUNTED_SHAPES = 1_000
_MAX_KEPT_MASKS = 64


def has_any(mask: Mask) -> bool:
    """`mask.any()`, without the microseconds that numpy takes to set up a reduction."""
    return 1 in mask.tobytes()


def _keep(masks: dict[Shape, Mask], shape: Shape, mask: Mask) -> None:
    if len(masks) >= _MAX_KEPT_MASKS:
        masks.clear()
    mask.setflags(write=False)
    masks[shape] = mask


@dataclass(slots=True, eq=False, repr=False)
class Node:
    name: str
    # Its row in every column. A node that is removed leaves its row to a later one.
    slot: int
    rack: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    allocations: dict[int, Allocation] = field(default_factory=dict)
    suspended: dict[int, Allocation] = field(default_factory=dict)
    # Copies of its entries in the table's columns, which are slower to read.
    open: bool = False
    millicores: int = 0
    checkpoints: bool = False


class NodeTable:
    """This table has a row, called a slot, for each node. A mask picks some of the rows."""

    def __init__(self) -> None:
        self.by_name: dict[str, Node] = {}
        self.by_slot: list[Node | None] = []
        self.shortcuts = shortcuts_for(0)
        # By resource. What is free may be negative until an agent has answered a shrink.
        self.capacity: dict[str, Column] = {}
        self.free: dict[str, Column] = {}
        self.peak: dict[str, Column] = {}
        self._capacity_sums: dict[str, int] = {}
        self.present: Mask = np.zeros(0, np.bool_)
        self.connected: Mask = np.zeros(0, np.bool_)
        # Connected, and not draining.
        self.open: Mask = np.zeros(0, np.bool_)
        # It can save and restore processes.
        self.checkpoints: Mask = np.zeros(0, np.bool_)
        self.network_load = np.zeros(0)
        self.bytes_per_second = np.zeros(0)
        # It rises whenever `totals` may give a new answer.
        self.totals_version = 0
        # `could_ever_fit` may hold for more nodes, or no longer for these. The backlog clears both.
        self.peaks_rose = False
        self.peaks_fell: set[Node] = set()
        # Their capacity or state has changed. The reservations clear it.
        self.changed: set[Node] = set()
        # An open node with the most free cores, and how many. None if it must be looked for.
        self._roomiest: tuple[int, int] | None = None
        # The answers of `fits_now` and `fits_when_empty`, for as long as they hold.
        self._fitting_now: dict[Shape, Mask] = {}
        self._fitting_when_empty: dict[Shape, Mask] = {}
        self._large_enough: dict[Shape, int] = {}
        self._counted_version = 0
        self._vacant: list[int] = []
        self._labelled: dict[tuple[str, str], set[int]] = {}
        self._label_masks: dict[tuple[str, str], Mask] = {}
        self._mask_of_names = functools.lru_cache(_MAX_COUNTED_SHAPES)(self.named)
        self._exclusive_tasks = 0
        for resource in (CORES, MEMORY, SEATS):
            self._add_resource(resource)
        self._view_free()

    def __len__(self) -> int:
        """The number of rows, vacant ones included."""
        return len(self.by_slot)

    def add(self, name: str) -> Node:
        if not self._vacant:
            self._grow()
        node = Node(name, self._vacant.pop())
        self.by_name[name] = self.by_slot[node.slot] = node
        self.present[node.slot] = self.peaks_rose = True
        self.shortcuts = shortcuts_for(len(self.by_name))
        self._mask_of_names.cache_clear()
        self.resize(node, SEATS, ALL_SEATS)
        return node

    def remove(self, node: Node) -> None:
        assert not node.allocations
        self.set_state(node, connected=False, draining=False)
        self.describe(node, "", {}, {})
        self.set_checkpoints(node, False)
        for resource, peak in self.peak.items():
            self.resize(node, resource, 0)
            peak[node.slot] = 0
        self.present[node.slot] = False
        self.peaks_fell.add(node)
        del self.by_name[node.name]
        self.shortcuts = shortcuts_for(len(self.by_name))
        self.by_slot[node.slot] = None
        self._vacant.append(node.slot)

    def describe(
        self, node: Node, rack: str, labels: Mapping[str, str], named: Mapping[str, int]
    ) -> None:
        if labels != node.labels:
            self._relabel(node, labels)
        node.rack = rack
        for resource in (self.capacity.keys() | named.keys()) - {CORES, MEMORY, SEATS}:
            amount = named.get(resource, 0)
            self.resize(node, resource, amount)
            if amount < self.peak[resource].item(node.slot):
                self.peaks_fell.add(node)
            self.peak[resource][node.slot] = amount

    def resize(self, node: Node, resource: str, amount: int) -> None:
        if resource not in self.capacity:
            self._add_resource(resource)
        change = amount - self.capacity[resource].item(node.slot)
        self.free[resource][node.slot] = self.free[resource].item(node.slot) + change
        self._capacity_sums[resource] += change
        self.capacity[resource][node.slot] = amount
        if resource == CORES:
            node.millicores = amount
        self.raise_peak(node, resource, amount)
        self._note_change(node)

    def raise_peak(self, node: Node, resource: str, amount: int) -> None:
        if amount > self.peak[resource].item(node.slot):
            self.peak[resource][node.slot] = amount
            self.peaks_rose = True

    def set_state(self, node: Node, *, connected: bool, draining: bool) -> None:
        self.connected[node.slot] = connected
        self.open[node.slot] = node.open = connected and not draining
        self._note_change(node)

    def set_checkpoints(self, node: Node, works: bool) -> None:
        self.checkpoints[node.slot] = node.checkpoints = works

    def take(self, node: Node, shape: Shape, times: int = 1) -> None:
        millicores, memory_bytes, amounts, _, _, _, exclusive = shape
        slot = node.slot
        if self._fitting_now:
            self._fitting_now.clear()
        self._free_cores[slot] -= times * millicores
        self._free_memory[slot] -= times * memory_bytes
        if exclusive:
            self._exclusive_tasks += times
        self._free_seats[slot] -= times * ALL_SEATS if exclusive else times
        if len(amounts) > 2:
            for resource, amount in amounts[2:]:
                if resource not in self.free:
                    self._add_resource(resource)
                self.free[resource][slot] -= times * amount
        if not node.open:
            self.totals_version += 1
        elif (roomiest := self._roomiest) and (
            roomiest[0] == slot or self._free_cores[slot] > roomiest[1]
        ):
            self._follow_free_cores(slot)

    def free_cores(self, node: Node) -> int:
        return self._free_cores[node.slot]

    def used_cores(self, node: Node) -> int:
        return node.millicores - self._free_cores[node.slot]

    def totals(self) -> dict[str, float]:
        """The capacity that the cluster has now. A closed node counts for what runs on it."""
        closed = (self.present > self.open).nonzero()[0]
        totals = {name: float(whole) for name, whole in self._capacity_sums.items()}
        del totals[SEATS]
        for resource in totals if len(closed) else ():
            whole = self._capacity_sums[resource]
            totals[resource] = float(whole - sum(self.free[resource].take(closed).tolist()))
        return totals

    def most_free_cores(self) -> int:
        """The most millicores that are free on any open node."""
        if self._roomiest is None:
            if not self.by_slot:
                return 0
            offered = self.free[CORES]
            if not self.open.item(slot := int(offered.argmax())):
                offered = offered * self.open
                slot = int(offered.argmax())
            self._roomiest = slot, offered.item(slot)
        most = self._roomiest[1]
        return most if most > 0 else 0

    def places(self, slots: Column, shape: Shape) -> Column:
        """How many tasks of a shape that fits there each of these nodes has room for."""
        places: Column = self.free[CORES][slots] // shape.millicores
        for resource, amount in shape.kept:
            if amount:
                np.minimum(places, self.free[resource][slots] // amount, out=places)
        return places

    def fits_now(self, shape: Shape) -> Mask:
        """The mask is shared, so it cannot be changed."""
        if (mask := self._fitting_now.get(shape)) is None:
            mask = self._covering(self.free, shape, self.open)
            if shape.exclusive or self._exclusive_tasks:
                mask &= self.free[SEATS] >= shape.seats
            _keep(self._fitting_now, shape, mask)
        return mask

    def fits_when_empty(self, shape: Shape) -> Mask:
        """The mask is shared, so it cannot be changed."""
        if (mask := self._fitting_when_empty.get(shape)) is None:
            mask = self._covering(self.capacity, shape, self.open)
            _keep(self._fitting_when_empty, shape, mask)
        return mask

    def least_charged(self, shape: Shape) -> Shape:
        """What a task would count for in its queue: an exclusive one, for the smallest node."""
        if shape.exclusive and has_any(suitable := self.fits_when_empty(shape)):
            return shape.with_cores(int(self.capacity[CORES][suitable].min()))
        return shape

    def count_large_enough(self, shape: Shape) -> int:
        """The nodes in `fits_when_empty`, to within one in a hundred of all nodes."""
        if self.totals_version - self._counted_version > len(self.by_name) // 100:
            self._counted_version = self.totals_version
            self._large_enough.clear()
        if shape not in self._large_enough:
            if len(self._large_enough) >= _MAX_COUNTED_SHAPES:
                self._large_enough.clear()
            self._large_enough[shape] = int(np.count_nonzero(self.fits_when_empty(shape)))
        return self._large_enough[shape]

    def could_ever_fit(self, shape: Shape) -> Mask:
        return self._covering(self.peak, shape, self.present)

    def could_ever_hold(self, node: Node, shape: Shape) -> bool:
        for resource, amount in shape.amounts:
            if resource not in self.peak or self.peak[resource].item(node.slot) < amount:
                return False
        if (shape.only_nodes or shape.exclude_nodes) and not shape.allows(node.name):
            return False
        return not shape.labels or node.labels.items() >= set(shape.labels)

    def could_resume(self, allocation: Allocation) -> bool:
        """Whether it could resume if all else on its node ended."""
        node = allocation.node
        return node.millicores >= allocation.shape.millicores and self.connected.item(node.slot)

    def scarcest(
        self, columns: dict[str, Column], shape: Shape, among: Mask
    ) -> tuple[str, int, int]:
        """For a shape that fits nowhere: what runs out, the amount wanted, the most there is."""
        for resource, amount in shape.on_node:
            column = columns.get(resource, np.zeros(len(self), np.int64))
            if not (enough := among & (column >= amount)).any():
                return resource, amount, int(column.max(initial=0, where=among))
            among = enough
        raise AssertionError("the shape fits")

    def mask_of(self, slots: Iterable[int]) -> Mask:
        mask = np.zeros(len(self), np.bool_)
        mask[list(slots)] = True
        return mask

    def named(self, names: Iterable[str]) -> Mask:
        return self.mask_of(self.by_name[name].slot for name in names if name in self.by_name)

    def at(self, slot: int) -> Node:
        node = self.by_slot[slot]
        assert node is not None
        return node

    def at_each(self, slots: Column) -> list[Node]:
        return [node for slot in slots.tolist() if (node := self.by_slot[slot])]

    def among(self, mask: Mask) -> list[Node]:
        return self.at_each(mask.nonzero()[0])

    def _covering(self, columns: dict[str, Column], shape: Shape, start: Mask) -> Mask:
        mask = columns[CORES] >= shape.millicores
        mask &= start
        for resource, amount in shape.kept:
            mask &= columns[resource] >= amount if resource in columns else False
        for label in shape.labels:
            mask &= self._mask_of_label(label)
        if shape.only_nodes:
            mask &= self._mask_of_names(shape.only_nodes)
        if shape.exclude_nodes:
            mask &= ~self._mask_of_names(shape.exclude_nodes)
        return mask

    def _mask_of_label(self, label: tuple[str, str]) -> Mask | bool:
        if label in self._labelled and label not in self._label_masks:
            self._label_masks[label] = self.mask_of(self._labelled[label])
        return self._label_masks.get(label, False)

    def _relabel(self, node: Node, labels: Mapping[str, str]) -> None:
        for label in node.labels.items():
            self._labelled[label].discard(node.slot)
            if not self._labelled[label]:
                del self._labelled[label]
        for label in labels.items():
            self._labelled.setdefault(label, set()).add(node.slot)
        self.peaks_rose = True
        if node.labels:
            self.peaks_fell.add(node)
        node.labels = dict(labels)
        self._label_masks.clear()
        self._large_enough.clear()
        self._forget_fits()

    def _forget_fits(self) -> None:
        self._fitting_now.clear()
        self._fitting_when_empty.clear()

    def _note_change(self, node: Node) -> None:
        self._forget_fits()
        self._follow_free_cores(node.slot)
        self.totals_version += 1
        self.changed.add(node)

    def _follow_free_cores(self, slot: int) -> None:
        if self._roomiest:
            offered = self._free_cores[slot] * self.open.item(slot)
            if offered >= self._roomiest[1]:
                self._roomiest = slot, offered
            elif slot == self._roomiest[0]:
                self._roomiest = None

    def _add_resource(self, resource: str) -> None:
        for columns in (self.capacity, self.free, self.peak):
            columns[resource] = np.zeros(len(self), np.int64)
        self._capacity_sums[resource] = 0

    def _view_free(self) -> None:
        """Through a column's memory, one node is read and changed several times faster."""
        self._free_cores, self._free_memory = self.free[CORES].data, self.free[MEMORY].data
        self._free_seats = self.free[SEATS].data

    def _grow(self) -> None:
        rows = len(self)
        extra = max(4, rows // 4)
        self.by_slot += [None] * extra
        self._label_masks.clear()
        self._vacant += reversed(range(rows, rows + extra))
        for columns in (self.capacity, self.free, self.peak):
            for resource, column in columns.items():
                columns[resource] = np.pad(column, (0, extra))
        self._view_free()
        self.present = np.pad(self.present, (0, extra))
        self.connected = np.pad(self.connected, (0, extra))
        self.open = np.pad(self.open, (0, extra))
        self.checkpoints = np.pad(self.checkpoints, (0, extra))
        self.network_load = np.pad(self.network_load, (0, extra))
        self.bytes_per_second = np.pad(self.bytes_per_second, (0, extra))
