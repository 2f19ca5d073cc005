"""This module says when a node's heartbeats leave."""

# The server pays more for waking up than for a heartbeat, so nodes send theirs in shared slots.
_SLOT_SECONDS = 0.05


def in_step(seconds: float, unix_now: float) -> float:
    """The wait nearest to `seconds` that ends on a slot. A wrong clock only costs the saving."""
    return round((unix_now + seconds) / _SLOT_SECONDS) * _SLOT_SECONDS - unix_now
