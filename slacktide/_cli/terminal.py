"""Lends this process's terminal to a command that runs on a node."""

import contextlib
import fcntl
import os
import select
import signal
import stat
import struct
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from slacktide._cli.streams import write_all
from slacktide._client.task_process import TerminalSize
from slacktide._formats.text import printable

_USUAL_SIZE = TerminalSize(24, 80)
# Every other key goes to the command, so this is the way out when that does not answer.
_ESCAPE = b"\x1d" * 3
ESCAPE_IN_WORDS = "Ctrl-] three times"


def terminal_size() -> TerminalSize:
    for descriptor in range(3):
        with contextlib.suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return TerminalSize(*size)
    return _USUAL_SIZE


def terminal_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}


@contextlib.contextmanager
def lent_terminal(on_resize: Callable[[TerminalSize], None]) -> Iterator[None]:
    """Within this, keys are read as they are typed, and the terminal acts on none of them."""
    with contextlib.ExitStack() as stack:
        before = signal.signal(signal.SIGWINCH, lambda *_: on_resize(terminal_size()))
        stack.callback(signal.signal, signal.SIGWINCH, before)
        on_resize(terminal_size())
        if os.isatty(0):
            stack.callback(_restore, termios.tcgetattr(0))
            # The default would throw away what has been typed ahead.
            tty.setraw(0, termios.TCSADRAIN)
        yield


def _restore(settings: list[object]) -> None:
    # The terminal may be gone.
    with contextlib.suppress(termios.error):
        termios.tcsetattr(0, termios.TCSADRAIN, settings)  # type: ignore[arg-type]


def tell(notice: str) -> None:
    """Prints a line of our own among the command's output, in whatever mode the terminal is."""
    with contextlib.suppress(OSError, termios.error):
        is_raw = os.isatty(2) and not termios.tcgetattr(2)[tty.OFLAG] & termios.OPOST
        line = f"slacktide: {printable(notice)}"
        if is_raw and "waiting" in notice:
            line += f" ({ESCAPE_IN_WORDS} hangs up)"
        write_all(2, (f"\r\n{line}\r\n" if is_raw else f"{line}\n").encode())


class EscapeWatch:
    """This looks at what is typed, and sends this process SIGHUP when that is the way out."""

    def __init__(self) -> None:
        self._last = b""

    def __call__(self, typed: bytes) -> None:
        if _ESCAPE in (recent := self._last + typed) and os.isatty(0):
            os.kill(os.getpid(), signal.SIGHUP)
        self._last = recent[1 - len(_ESCAPE) :]


def hint_at_unread_input() -> None:
    """Many programs give their children a pipe and write nothing, so it must hold something."""

    def watch() -> None:
        select.select([0], [], [])
        if struct.unpack("i", fcntl.ioctl(0, termios.FIONREAD, bytes(4)))[0]:
            tell("note: the command does not get this standard input unless you give -i")

    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
        threading.Thread(target=watch, daemon=True).start()
