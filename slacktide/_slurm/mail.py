"""Turns --mail-type and --mail-user into a job's `notify` and `notify_to`."""

from slacktide._formats.text import quoted
from slacktide._slurm.options import Given, listed

_EVENTS = {
    "NONE": (),
    "BEGIN": ("begin",),
    "END": ("end",),
    "ALL": ("begin", "end"),
    # Each of these is a way to fail.
    **dict.fromkeys(("FAIL", "TIME_LIMIT", "INVALID_DEPEND"), ("fail",)),
}


def read(given: Given, warnings: list[str]) -> tuple[list[str], list[str]]:
    """Nothing here keeps a script from running."""
    kinds = [kind.strip().upper() for kind in listed(given.get("mail-type", ""))]
    if other := [kind for kind in kinds if kind not in _EVENTS]:
        warnings.append(f"no effect on Slacktide: --mail-type {quoted(','.join(other))}")
    events = sorted({event for kind in kinds for event in _EVENTS.get(kind, ())})
    addresses = [address.strip() for address in listed(given.get("mail-user", ""))]
    return events, addresses if events else []
