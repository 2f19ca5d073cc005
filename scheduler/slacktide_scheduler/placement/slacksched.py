"""This is SlackSched (Agarwal et al., NSDI 2023), as we derived it from the paper's description.

Every shrink counts as fatal, and a node that has been quiet is expected to stay so.
"""

from typing import TypeVar

from slacktide_scheduler.forecast.shrink_rates import Floats
from slacktide_scheduler.model.nodes import Column, Node
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement.matching import Matching, Risk

Number = TypeVar("Number", float, Floats)


class SlackSched(Matching):
    def begin_pass(self, now: float) -> None:
        super().begin_pass(now)
        self._history.gaps.expire(now)

    def _risk(self, node: Node, request: Request, wait: float) -> Risk:
        gaps, quiet = self._history.gaps, self._now - self._history.changed_at.item(node.slot)
        lasting = (1 + gaps.count_longer(quiet + request.estimate)) / (1 + gaps.count_longer(quiet))
        chance = 1 - gaps.shrink_share * (1 - lasting)
        return Risk(chance, _loss(chance, request.estimate))

    def _rough_losses(self, slots: Column, request: Request, siblings: Column | int = 0) -> Floats:
        gaps, quiet = self._history.gaps, self._now - self._history.changed_at[slots]
        lasting = (1 + gaps.counts_longer(quiet + request.estimate)) / (
            1 + gaps.counts_longer(quiet)
        )
        return _loss(1 - gaps.shrink_share * (1 - lasting), request.estimate)

    def _rough_chances(self, losses: Floats, request: Request) -> Floats:
        return 1 / (1 + 2 * losses / request.estimate)


def _loss(chance: Number, seconds: float) -> Number:
    """Each failed attempt loses about half the task."""
    return (1 - chance) / chance * (seconds / 2)
