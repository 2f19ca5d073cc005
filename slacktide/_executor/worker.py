"""Runs an executor's calls, as the task `python -P -m slacktide._executor.worker DIALECT`.

A call may hold the interpreter for hours, or kill it. So a second process, the messenger, talks to
the program: it sends each answer as it comes, and hands back the calls behind a slow or fatal one.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
import sys
import time
import traceback

from slacktide._executor import messages
from slacktide._executor.messages import LENGTH_BYTES, Kind, Message
from slacktide._rpc.job_variables import SERVER_VARIABLE, TOKEN_VARIABLE


class Worker:
    """A worker needs a *turn* for each call of a batch but the first.

    That is a byte from a pipe, which the messenger empties to take the rest of the batch back.
    """

    def __init__(self, messenger: socket.socket, turns: io.FileIO) -> None:
        self._messenger, self._turns = messenger, turns
        self._incoming = io.BufferedReader(io.FileIO(messenger.fileno(), closefd=False))

    def run(self) -> int:
        """Returns the exit code."""
        while content := self._receive():
            first = next(messages.unpack(content))
            if first.kind is Kind.STOP:
                return first.number
            if first.kind is Kind.SET_UP:
                self._messenger.sendall(_set_up(first.body))
            else:
                self._run_batch(content)
            # Or large arguments would stay in memory beside the next call's.
            del content, first
        sys.exit("the process that talks to the executor's program has died")

    def _receive(self) -> bytes:
        return self._incoming.read(int.from_bytes(self._incoming.read(LENGTH_BYTES)))

    def _run_batch(self, content: bytes) -> None:
        batch = io.BytesIO(content)
        for message in messages.unpack(content):
            if message.kind is Kind.FUNCTION:
                function = message
                continue
            answer = _call(batch, function, message)
            # Before the answer, after which the turns may be those of the next batch.
            goes_on = self._turns.read(1)
            self._messenger.sendall(answer)
            del answer
            if not goes_on:
                return


def _set_up(body: memoryview) -> bytes:
    path, pickled = pickle.loads(body)
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    try:
        initializer, arguments = pickle.loads(pickled)
        if initializer:
            initializer(*arguments)
    except BaseException as error:
        return messages.pack_error(0, error)
    return messages.pack(Kind.READY)


def _call(batch: io.BytesIO, of_function: Message, call: Message) -> bytes:
    began = time.monotonic()
    try:
        function, arguments, keywords = messages.load_call(batch, of_function, call)
        return messages.pack(Kind.RETURNED, call.number, function(*arguments, **keywords), began)
    except BaseException as error:
        return messages.pack_error(call.number, error, began)
    finally:
        # So that the task's log keeps up with its calls.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()


def _start_messenger(turns: tuple[int, int]) -> socket.socket:
    """It is no child of this process, so a call that waits for all its children can end."""
    ours, theirs = socket.socketpair()
    if child := os.fork():
        theirs.close()
        os.waitpid(child, 0)
        return ours
    try:
        # It outlives the worker, to say how far that had come.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ours.close()
        if not os.fork():
            # Here, so that the process that runs the calls does without gRPC.
            from slacktide._executor import messenger

            messenger.main(theirs, *turns)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main(dialect: str) -> int:
    if dialect != messages.DIALECT:
        sys.exit(f"the executor runs on {dialect}, and {sys.executable} is {messages.DIALECT}")
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    messenger, turns = _start_messenger(pipe), io.FileIO(pipe[0])
    # Or a call's child would hide this process's death, and take a turn if it left the call.
    os.register_at_fork(after_in_child=messenger.close)
    os.register_at_fork(after_in_child=turns.close)
    for name in TOKEN_VARIABLE, SERVER_VARIABLE, messages.CLUSTER_VARIABLE:
        del os.environ[name]
    return Worker(messenger, turns).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
