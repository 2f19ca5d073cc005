"""This reads the names of signals. Their numbers differ between processors, so names travel."""

import signal

from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput


def signal_name(value: object) -> str:
    """Gives USR1 for `usr1`, `SIGUSR1`, or this machine's number for it."""
    text = str(int(value) if isinstance(value, signal.Signals) else value).strip().upper()
    for name, number in signal.Signals.__members__.items():
        if text in (name, name.removeprefix("SIG"), str(number.value)):
            return number.name.removeprefix("SIG")
    raise InvalidInput(f"{quoted(value)} is not a signal: write one like USR1 or TERM")


def signal_number(name: str) -> int:
    return signal.Signals[f"SIG{name}"].value
