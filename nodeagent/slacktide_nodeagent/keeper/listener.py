"""Decides when the keeper reads each pipe of captured output."""

import time

from slacktide_nodeagent.keeper.capture import Capture
from slacktide_nodeagent.keeper.poller import Poller

# A reader that gives no sign of life for this long is taken for dead, and the task goes on.
READER_PATIENCE_SECONDS = 30 * 60.0


class PipeListener:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        # Those that are read only at each check, so that endless output does not cost a core.
        self._resting: set[Capture] = set()
        # Those that wait for their reader, and when that was last heard of.
        self._stalled: dict[Capture, float] = {}

    @property
    def needs_checks(self) -> bool:
        return bool(self._resting or self._stalled)

    def listen_to(self, capture: Capture) -> None:
        def pump() -> None:
            if not capture.pump():
                self._poller.ignore(capture.pipe)
            elif capture.overflows or capture.waits_for_reader:
                self._poller.ignore(capture.pipe)
                self._pause(capture)

        if capture.waits_for_reader:
            self._pause(capture)
        else:
            self._poller.watch(capture.pipe, pump)

    def note_read(self, capture: Capture, offset: int, window_bytes: int) -> None:
        capture.note_read(offset, window_bytes)
        if self._stalled.pop(capture, None) is not None:
            self.listen_to(capture)

    def check(self, *, readers_cut_off: bool) -> None:
        """While the node has no lease, a reader's silence says nothing about the reader."""
        while self._resting:
            self.listen_to(self._resting.pop())
        now = time.monotonic()
        for capture, heard_at in list(self._stalled.items()):
            if readers_cut_off:
                self._stalled[capture] = now
            elif now - heard_at > READER_PATIENCE_SECONDS:
                capture.give_up_on_reader()
                del self._stalled[capture]
                self.listen_to(capture)

    def forget(self, capture: Capture) -> None:
        self._poller.ignore(capture.pipe)
        self._resting.discard(capture)
        self._stalled.pop(capture, None)

    def _pause(self, capture: Capture) -> None:
        if capture.waits_for_reader:
            self._stalled[capture] = time.monotonic()
        else:
            self._resting.add(capture)
