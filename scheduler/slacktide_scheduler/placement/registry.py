"""These are the placements that the configuration can name."""

from slacktide_scheduler.placement import PlacementFactory
from slacktide_scheduler.placement.blind import Blind
from slacktide_scheduler.placement.levels import Levels
from slacktide_scheduler.placement.slacksched import SlackSched
from slacktide_scheduler.settings import PlacementName

PLACEMENTS: dict[PlacementName, PlacementFactory] = {
    PlacementName.LEVELS: Levels,
    PlacementName.SLACKSCHED: SlackSched,
    PlacementName.BLIND: Blind,
}
