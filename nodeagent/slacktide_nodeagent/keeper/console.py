"""A console keeps one process's standard streams for a client that comes and goes.

Output stays here until the client says that it has passed it on, and the client keeps its input
until the console has it. Each side sends the rest again after a break, so no byte is lost or
repeated. A side that is a window ahead waits, and so does the process.
"""

import signal
from collections import deque

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.apptainer import without_apptainer
from slacktide_nodeagent.keeper.console_ends import INPUT, ConsoleEnds
from slacktide_nodeagent.keeper.console_line import ConsoleLine
from slacktide_nodeagent.keeper.console_protocol import FromConsole, ToConsole
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.keeper.process_tree import ProcessTree
from slacktide_nodeagent.keeper.task import KeptTask

NARROW_WINDOW_BYTES, WIDE_WINDOW_BYTES = 64 * 1024, 4 * 2**20
# A console that has carried this much gets the wide window, if few others have it.
_BULK_BYTES = 256 * 1024
_MOST_WIDE = 16
# A message costs as much as 100 KiB of data. With few under way, the pipe fills and each is large.
_MOST_PIECES = 8
_CONFIRM_BYTES = 16 * 1024
_END_OF_TYPING = b"\x04"


class Console:
    def __init__(
        self,
        ends: ConsoleEnds,
        task: KeptTask,
        tree: ProcessTree,
        poller: Poller,
        wide: set["Console"],
    ) -> None:
        """`tree` is the task's own or a guest's. `wide` is shared by all consoles."""
        self.task, self.tree, self.ends = task, tree, ends
        self.line: ConsoleLine | None = None
        # Nothing is left of the process or of what it started.
        self.is_gone = False
        # The client will not come back.
        self.is_hung_up = False
        # For how long its client has stayed away though it could have come.
        self.unattended_seconds = 0.0
        # Why the keeper ended it.
        self.detail = ""
        self._poller, self._wide = poller, wide
        # Pieces of output with the numbers of their streams, and the offsets of their two ends.
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._unconfirmed: deque[tuple[int, bytes]] = deque()
        self._output_taken = self._output_read = 0
        self._input = bytearray()
        self._input_taken = 0
        self._input_ends = False
        self._signals: list[int] = []
        self._signals_taken = 0
        self._size = (0, 0)
        self._told: FromConsole | None = None

    @property
    def has_exited(self) -> bool:
        return self.is_gone or self.tree.exit_code is not None

    @property
    def has_told_exit(self) -> bool:
        return bool(self._told and self._told.exit_code is not None)

    def attach(self, line: ConsoleLine, first: ToConsole, data: bytearray) -> None:
        if self.line:
            self.line.close()
        self.line, line.on_ready = line, self._hear
        self.unattended_seconds, self._told = 0.0, None
        self._obey(first, data)
        self._unsent.extendleft(reversed(self._unconfirmed))
        self._unconfirmed.clear()
        self._hear()

    def pump(self) -> None:
        """Call this whenever the process or its task may have changed."""
        if self.is_hung_up:
            return
        if self._signals and not (self.task.frozen or self.tree.starter):
            for number in self._signals:
                self.send_signal(number)
            self._signals.clear()
        self._pass_input()
        self._read_output()
        self._tell()
        self.ends.watch(self._poller, self.pump, read=bool(self._room), write=bool(self._input))

    def send_signal(self, number: int) -> None:
        """It goes to the processes of its session, and so not to daemons that it has left."""
        members = [] if self.is_gone else without_apptainer(self.tree.members())
        leader = self.tree.leader
        procfs.signal_each([pid for pid in members if procfs.session(pid) == leader], number)

    def hang_up(self) -> None:
        """The pipes stay open, or the process could take half of its input for the whole."""
        self.is_hung_up = True
        self._wide.discard(self)
        self._unsent.clear()
        self._unconfirmed.clear()
        self._input.clear()
        self.ends.watch(self._poller, self.pump, read=False, write=False)
        if self.line:
            self.line.close()
        self.line = None

    @property
    def _window_bytes(self) -> int:
        return WIDE_WINDOW_BYTES if self in self._wide else NARROW_WINDOW_BYTES

    @property
    def _room(self) -> int:
        if len(self._unsent) + len(self._unconfirmed) >= _MOST_PIECES:
            return 0
        return self._window_bytes - (self._output_read - self._output_taken)

    @property
    def _input_limit(self) -> int:
        return self._input_taken - len(self._input) + self._window_bytes * (INPUT in self.ends.open)

    def _hear(self) -> None:
        if self.line:
            self.line.exchange()
        while self.line and (frame := self.line.take(ToConsole)):
            self._obey(*frame)
        if self.line and self.line.is_closed:
            self.line = None
        self.pump()

    def _obey(self, told: ToConsole, data: bytearray) -> None:
        while self._unconfirmed and self._output_taken < told.output_taken:
            self._output_taken += len(self._unconfirmed.popleft()[1])
        self._take_input(told, data)
        for number in told.unread:
            if number != INPUT and not self.ends.is_terminal:
                self.ends.close_one(number)
        for place, number in enumerate(told.signals, told.earlier_signals):
            if place == self._signals_taken:
                self._signals_taken += 1
                if number not in self._signals and 0 < number < signal.NSIG:
                    self._signals.append(number)
        if told.rows and (size := (told.rows, told.columns)) != self._size:
            self._size = size
            self.ends.resize(*size)
        if told.hang_up:
            self.hang_up()

    def _take_input(self, told: ToConsole, data: bytearray) -> None:
        end = told.offset + len(data)
        if self._input_ends or not told.offset <= self._input_taken <= end <= self._input_limit:
            return
        del data[: self._input_taken - told.offset]
        self._input += data
        self._input_taken, self._input_ends = end, told.input_ends
        if told.input_ends and self.ends.is_terminal:
            # The first may only end a line.
            self._input += _END_OF_TYPING * 2

    def _pass_input(self) -> None:
        if self._input and INPUT in self.ends.open:
            del self._input[: self.ends.write(self._input)]
        if self.is_gone or (self._input_ends and not self._input):
            self.ends.close_one(INPUT)
        if INPUT not in self.ends.open:
            self._input.clear()

    def _read_output(self) -> None:
        is_bulk = self._output_read + self._input_taken > _BULK_BYTES
        if is_bulk and self not in self._wide and len(self._wide) < _MOST_WIDE:
            self._wide.add(self)
            self.ends.enlarge()
            # Once glibc has freed a block this large it reuses smaller ones, and faults in no more.
            bytes(WIDE_WINDOW_BYTES)
        # What a shell leaves in the background keeps its terminal open, but is not waited for.
        is_last = self.is_gone or (self.has_exited and self.ends.is_terminal)
        for number in self.ends.outputs:
            while self._room and (data := self.ends.read(number, self._room)) != b"":
                if data:
                    self._unsent.append((number, data))
                    self._output_read += len(data)
                elif is_last:
                    self.ends.close_one(number)
                if not (data and is_last):
                    break

    def _tell(self) -> None:
        while self.line and self.line.is_clear:
            news = FromConsole(
                input_taken=self._input_taken,
                input_limit=self._input_limit,
                signals_taken=self._signals_taken,
                frozen=self.task.frozen and not (self.task.stopping or self.is_gone),
            )
            data = b""
            if self._unsent:
                self._unconfirmed.append(self._unsent.popleft())
                news.stream, data = self._unconfirmed[-1]
            elif self.has_exited and not self.ends.outputs:
                failure = self.tree.failure
                news.exit_code = (failure and failure.exit_code) or self.tree.exit_code
                news.detail = failure.detail if failure else self.detail
            if not (data or self._is_news(news)):
                return
            self._told = news
            self.line.send(news, data)

    def _is_news(self, news: FromConsole) -> bool:
        """A key that is typed gets no answer but its echo."""
        if not (told := self._told):
            return True
        changed = (news.signals_taken, news.frozen, news.exit_code) != (
            (told.signals_taken, told.frozen, told.exit_code)
        )
        is_owed = news.input_taken - told.input_taken >= _CONFIRM_BYTES
        return changed or is_owed or news.input_limit - told.input_limit >= self._window_bytes // 4
