"""The placements that the configuration can name."""

from scheduler.placement import PlacementFactory
from scheduler.placement.blind import Blind
from scheduler.settings import PlacementName

PLACEMENTS: dict[PlacementName, PlacementFactory] = dict.fromkeys(PlacementName, Blind)
