"""A scenario is everything that decides a simulation's outcome."""

import dataclasses
from dataclasses import dataclass

from slacktide.spec import Checkpoint, OnShrink
from slacktide_acquirer.policy import PoolSettings, Rule
from slacktide_scheduler.settings import Order, PlacementName, Policy
from slacktide_simulator.traces import CapacityTrace, Workload

ORACLE = "oracle"
DEFAULT_MOVE_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class Scenario:
    capacity: CapacityTrace
    workload: Workload
    policy: Policy = dataclasses.field(default_factory=Policy)
    # Takes the place of the policy's placement.
    oracle: bool = False
    # With a pool, the capacity is a market from which its nodes are drawn.
    pool: PoolSettings | None = None
    seed: int = 1
    # For the stages that do not say. None follows their queues.
    checkpoint: Checkpoint | None = None
    # Half is for the save, and half for the restore.
    move_seconds: float = DEFAULT_MOVE_SECONDS
    # How long before it is taken back a node hears of that.
    notice_seconds: float = 0.0

    def choose(
        self,
        *,
        order: str | None = None,
        placement: str | None = None,
        on_shrink: str | None = None,
        acquirer: str | None = None,
        checkpoint: str | None = None,
    ) -> "Scenario":
        """The same but for the settings given, spelled as in flags."""
        policy, pool = self.policy, self.pool
        if order:
            policy = dataclasses.replace(policy, order=Order(order))
        if placement and placement != ORACLE:
            policy = dataclasses.replace(policy, placement=PlacementName(placement))
        if on_shrink:
            policy = dataclasses.replace(policy, restart_on_shrink=on_shrink == OnShrink.RESTART)
        if acquirer and pool:
            pool = dataclasses.replace(pool, rule=Rule(acquirer))
        oracle = placement == ORACLE if placement else self.oracle
        saving = Checkpoint(checkpoint) if checkpoint else self.checkpoint
        return dataclasses.replace(self, policy=policy, oracle=oracle, pool=pool, checkpoint=saving)

    @property
    def choices(self) -> dict[str, str]:
        """What `choose` would take to come to this."""
        return {
            "order": self.policy.order,
            "placement": ORACLE if self.oracle else self.policy.placement,
            "on_shrink": OnShrink.RESTART if self.policy.restart_on_shrink else OnShrink.SUSPEND,
            **({"acquirer": self.pool.rule} if self.pool else {}),
            **({"checkpoint": self.checkpoint} if self.checkpoint else {}),
        }

    def alternatives(self, pinned: set[str]) -> list["Scenario"]:
        """Every placement with each answer to a shrink, then each other order and acquirer alone.

        The settings named in `pinned` stay as they are. The plainest scenario comes first.
        """
        changes: list[dict[str, str]] = [
            {"placement": placement, "on_shrink": on_shrink}
            for placement in reversed(PlacementName)
            for on_shrink in reversed(OnShrink)
        ]
        changes.append({"placement": ORACLE, "on_shrink": OnShrink.RESTART})
        changes += [{"order": order} for order in Order]
        changes += [{"acquirer": rule} for rule in Rule]
        scenarios = (
            self.choose(**{key: value for key, value in change.items() if key not in pinned})
            for change in changes
        )
        return list({tuple(each.choices.values()): each for each in scenarios}.values())


def pool_of(size: int) -> PoolSettings:
    return PoolSettings(size=size, max_nodes=2 * size)
