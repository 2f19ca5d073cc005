"""The placements that the configuration can name."""

from scheduler.placement import PlacementFactory
from scheduler.placement.blind import Blind
from scheduler.placement.levels import Levels
from scheduler.placement.slacksched import SlackSched
from scheduler.settings import PlacementName

PLACEMENTS: dict[PlacementName, PlacementFactory] = {
    PlacementName.LEVELS: Levels,
    PlacementName.SLACKSCHED: SlackSched,
    PlacementName.BLIND: Blind,
}
