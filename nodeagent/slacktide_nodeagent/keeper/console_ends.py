"""The keeper's ends of the pipes, or of the terminal, that a console's process has."""

import contextlib
import fcntl
import os
import termios
from collections.abc import Callable, Sequence

from slacktide_nodeagent.keeper.poller import Poller

INPUT, OUTPUT, ERROR = range(3)
_PIECE_BYTES = 512 * 1024
_LARGE_PIPE_BYTES = 2**20
_MOST_CELLS = 2**16 - 1


class ConsoleEnds:
    def __init__(self, numbers: Sequence[int], *, terminal: bool, given: dict[int, int]) -> None:
        """The process's ends of the streams with these numbers are added to `given`."""
        self.is_terminal = terminal
        self.open: dict[int, int] = {}
        self._poller: Poller | None = None
        try:
            if terminal:
                self.open[OUTPUT], given[INPUT] = os.openpty()
                self.open[INPUT] = os.dup(self.open[OUTPUT])
                for number in (OUTPUT, ERROR):
                    given[number] = os.dup(given[INPUT])
            else:
                for number in numbers:
                    ends = os.pipe()
                    self.open[number], given[number] = ends[::-1] if number == INPUT else ends
        except OSError:
            self.close()
            raise
        for descriptor in self.open.values():
            os.set_blocking(descriptor, False)

    @property
    def outputs(self) -> list[int]:
        return [number for number in self.open if number != INPUT]

    def read(self, number: int, most_bytes: int) -> bytes | None:
        """None if there is nothing just now. At its end, the stream is closed."""
        try:
            data = os.read(self.open[number], min(most_bytes, _PIECE_BYTES))
        except BlockingIOError:
            return None
        except OSError:
            # This is how a terminal ends.
            data = b""
        if not data:
            self.close_one(number)
        return data

    def write(self, data: bytearray) -> int:
        try:
            return os.write(self.open[INPUT], data)
        except BlockingIOError:
            return 0
        except OSError:
            self.close_one(INPUT)
            return 0

    def watch(
        self, poller: Poller, handler: Callable[[], None], *, read: bool, write: bool
    ) -> None:
        self._poller = poller
        for number, descriptor in self.open.items():
            is_input = number == INPUT
            poller.want(descriptor, handler, read=read and not is_input, write=write and is_input)

    def resize(self, rows: int, columns: int) -> None:
        if self.is_terminal and OUTPUT in self.open:
            size = min(rows, _MOST_CELLS), min(columns, _MOST_CELLS)
            termios.tcsetwinsize(self.open[OUTPUT], size)

    def enlarge(self) -> None:
        for descriptor in self.open.values():
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)

    def close_one(self, number: int) -> None:
        if (descriptor := self.open.pop(number, None)) is not None:
            if self._poller:
                self._poller.ignore(descriptor)
            os.close(descriptor)

    def close(self) -> None:
        for number in list(self.open):
            self.close_one(number)
