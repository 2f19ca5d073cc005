"""Defines `top`, a live view of the cluster that takes over the terminal."""

import contextlib
import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator

import click
from rich.console import Console
from rich.text import Text

from slacktide._cli.streams import write_all
from slacktide._cli.top_frame import Overview, frame
from slacktide._client.client import connect
from slacktide._formats.units import format_duration
from slacktide._rpc import replies
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import cluster_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.errors import Unreachable

_REFRESH_SECONDS = 1.0
_KEY_POLL_SECONDS = 0.2
_STALE_SECONDS = 3.0
_NO_LIMIT = 10_000
_QUIT_KEYS = frozenset(b"qQ\x04")
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"


@click.command()
@click.option("--once", is_flag=True, help="Print one frame and exit, as when not on a terminal.")
def top(once: bool) -> None:
    """Watch nodes, queues and jobs, live. Press q or Ctrl-C to quit.

    Nodes in trouble come first, and then the fullest. Jobs with the most tasks on nodes come
    first, and then the oldest. LONGEST is how long a job of the queue has waited for a place.

    \b
    Examples:
      slacktide top
      slacktide top --once
    """
    with contextlib.closing(connect()) as connection:
        overview, console = _fetch(connection), Console()
        if once or not sys.stdout.isatty() or console.is_dumb_terminal:
            for line in frame(overview, _NO_LIMIT, _NO_LIMIT):
                print(line.plain)
            return
        with contextlib.suppress(KeyboardInterrupt), _Screen(console).taken() as screen:
            _watch(_Feed(connection, overview), screen)


def _fetch(connection: Connection) -> Overview:
    request = cluster_pb2.GetOverviewRequest()
    reply = connection.call(ClusterStub, lambda cluster: cluster.GetOverview, request)
    return replies.read(Overview, reply)


class _Feed:
    """A feed fetches overviews in a thread, so that keys work while the server is silent."""

    def __init__(self, connection: Connection, first: Overview) -> None:
        self.overview, self.heard_at = first, time.monotonic()
        self.error: Exception | None = None
        threading.Thread(target=self._follow, args=[connection], daemon=True).start()

    def _follow(self, connection: Connection) -> None:
        while not self.error:
            time.sleep(_REFRESH_SECONDS)
            try:
                self.overview, self.heard_at = _fetch(connection), time.monotonic()
            except Unreachable:
                continue
            except Exception as error:
                self.error = error


class _Screen:
    """A screen is the terminal while `top` has it: it draws frames and reads keys."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._keys = [sys.stdin.fileno()] if sys.stdin.isatty() else []
        self._modes = {keys: termios.tcgetattr(keys) for keys in self._keys}
        self._drawn: object = None

    @contextlib.contextmanager
    def taken(self) -> Iterator["_Screen"]:
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        signal.signal(signal.SIGTSTP, lambda *_: self._step_aside())
        try:
            self._enter()
            yield self
        finally:
            self._leave()

    def draw(self, title: Text, overview: Overview) -> None:
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
        # A line that filled the last column would lose it to the erasure that follows.
        width, height = (columns or 80) - 1, rows or 24
        if self._drawn == (wanted := (title.plain, overview, width, height)):
            return
        self._drawn = wanted
        title.truncate(width)
        with self._console.capture() as capture:
            for line in (title, *frame(overview, width, height - 1)):
                self._console.print(line, soft_wrap=True)
        lines = capture.get().removesuffix("\n").replace("\n", "\x1b[K\r\n")
        _write(f"\x1b[H{lines}\x1b[J")

    def is_told_to_quit(self, seconds: float) -> bool:
        for keys in select.select(self._keys, [], [], seconds)[0]:
            typed = os.read(keys, 1024)
            return not typed or not _QUIT_KEYS.isdisjoint(typed)
        return False

    def _enter(self) -> None:
        for keys in self._keys:
            tty.setcbreak(keys, termios.TCSANOW)
        _write(_ENTER)
        self._drawn = None

    def _leave(self) -> None:
        # The terminal may be gone.
        with contextlib.suppress(OSError, termios.error):
            for keys, mode in self._modes.items():
                termios.tcsetattr(keys, termios.TCSAFLUSH, mode)
            _write(_LEAVE)

    def _step_aside(self) -> None:
        """Gives the terminal back for as long as Ctrl-Z has stopped this process."""
        self._leave()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._enter()


def _write(text: str) -> None:
    """Past the buffer of `sys.stdout`, which a signal handler must not enter."""
    write_all(1, text.encode(sys.stdout.encoding, "replace"))


def _watch(feed: _Feed, screen: _Screen) -> None:
    while not feed.error:
        title = Text.assemble(("slacktide top", "bold"), time.strftime("  %H:%M:%S  "))
        if (silence := time.monotonic() - feed.heard_at) > _STALE_SECONDS:
            title.append(f"no answer from the server for {format_duration(int(silence))}  ", "red")
        screen.draw(title.append("q quits", "dim"), feed.overview)
        if screen.is_told_to_quit(_KEY_POLL_SECONDS):
            return
    raise feed.error
