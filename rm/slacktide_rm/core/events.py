"""These names have moved to `slacktide._protocol.messages`."""

from slacktide._protocol.messages import Capacity, Ending, EndKind, EvictionNotice

__all__ = ["Capacity", "EndKind", "Ending", "EvictionNotice"]
