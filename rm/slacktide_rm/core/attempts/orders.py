"""This module keeps track of what nodes have yet to be told about their attempts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from slacktide._protocol.messages import Hold, HoldOrder, Orders, Template
from slacktide_rm.core.attempts import launches

if TYPE_CHECKING:
    from slacktide_rm.core.attempts.live import LiveAttempt


class DueOrders:
    """These are the attempts whose nodes get orders at the end of this step."""

    def __init__(self) -> None:
        # Those whose nodes must be told how they now stand.
        self.changed: dict[LiveAttempt, None] = {}
        self.reprioritised: dict[LiveAttempt, None] = {}
        self.recalled: dict[LiveAttempt, None] = {}

    def nodes(self) -> Iterable[str]:
        """In an order that is the same in every run."""
        lives = (*self.changed, *self.reprioritised, *self.recalled)
        return {live.attempt.node: None for live in lives}

    def write(self, orders: Mapping[str, Orders], address_of: launches.AddressOf) -> None:
        """Orders follow from how each attempt stands now, so several changes make one order.

        Nodes that are away get none. They are told everything when they are back.
        """
        templates: dict[tuple[object, ...], Template] = {}
        for live in self.changed:
            attempt = live.attempt
            if not (node := orders.get(attempt.node)) or not live.may_launch:
                continue
            if attempt.stop:
                node.stop.append(attempt.id)
                if live.saves_first:
                    node.requeue.append(attempt.id)
            elif not live.sent:
                live.sent = True
                key = live.stage, id(live.task.command), live.allocation.shape
                if key not in templates:
                    templates[key] = launches.template_of(live)
                node.launches.append(launches.launch_of(live, templates[key], address_of))
            else:
                suspend = Hold.PREEMPT in attempt.holds
                node.holds.append(HoldOrder(attempt.id, attempt.revision, suspend))
        for live in self.reprioritised:
            if node := orders.get(live.attempt.node):
                node.priorities[live.attempt.id] = live.manager.record.priority
                if live.stage.record.retimed and not live.is_peer:
                    limit = live.stage.spec.time_limit_seconds
                    node.time_limits[live.attempt.id] = limit or float("inf")
        for live in self.recalled:
            if node := orders.get(live.attempt.node):
                node.recall.append(live.attempt.id)
        self.recalled.clear()
        self.changed.clear()
        self.reprioritised.clear()
