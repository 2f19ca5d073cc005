"""Runs an executor's calls, as the task `python -P -m slacktide._executor.worker DIALECT`."""

import contextlib
import json
import os
import pickle
import random
import sys
import time
from dataclasses import replace

# Read when gRPC loads. A function may fork, and its child has no use for our connection.
os.putenv("GRPC_ENABLE_FORK_SUPPORT", "0")

from slacktide._executor import messages
from slacktide._executor.messages import Kind, Message
from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection
from slacktide._rpc.relay import SERVER_VARIABLE, TOKEN_VARIABLE, WorkerLine
from slacktide.api.v1.managers_pb2 import Caller
from slacktide.errors import Refused, SlacktideError, Unreachable

# With nothing to hand in, a worker does not hold its cores for a program that may be dead.
_ALONE_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 60.0
_PAUSE_SECONDS = 0.5


class Worker:
    def __init__(self, connection: Connection, caller: Caller) -> None:
        self._connection, self._caller = connection, caller
        self._is_set_up = False
        self._dials = 0
        # The last call's number and answer, until the program has it.
        self._held: tuple[int, bytes] | None = None

    def run(self) -> None:
        began, alone_since = time.monotonic(), None
        while True:
            line = WorkerLine(self._connection, self._caller)
            self._dials += 1
            try:
                for message in map(messages.unpack, line.dial()):
                    if message.kind is Kind.STOP:
                        return
                    alone_since = None
                    self._serve(line, message)
                    # Or large arguments would stay in memory beside the next call's.
                    del message
            except Refused:
                alone_since = alone_since or time.monotonic()
                if not self._held and time.monotonic() - alone_since > _ALONE_SECONDS:
                    print("the executor's program has gone", file=sys.stderr)
                    sys.exit(messages.ABANDONED)
            except Unreachable:
                if not self._is_set_up and time.monotonic() - began > _FIRST_CONTACT_SECONDS:
                    raise
            time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS))

    def _serve(self, line: WorkerLine, message: Message) -> None:
        match message.kind:
            case Kind.SET_UP:
                line.send(self._set_up(message.body))
            case Kind.CALL:
                if not (self._held and self._held[0] == message.number):
                    self._held = None
                    self._held = message.number, _call(message)
                line.send(self._held[1])
            case Kind.FORGET:
                self._held = None

    def _set_up(self, body: memoryview) -> bytes:
        if not self._is_set_up:
            path, pickled = pickle.loads(body)
            sys.path[:] = dict.fromkeys([*path, *sys.path])
            try:
                initializer, arguments = pickle.loads(pickled)
                if initializer:
                    initializer(*arguments)
            except BaseException as error:
                return messages.pack_error(0, error)
            self._is_set_up = True
        return messages.pack(Kind.READY, self._dials)


def _call(message: Message) -> bytes:
    try:
        function, arguments, keywords = pickle.loads(message.body)
        return messages.pack(Kind.RETURNED, message.number, function(*arguments, **keywords))
    except BaseException as error:
        return messages.pack_error(message.number, error)
    finally:
        # So that the task's log keeps up with its calls.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()


def main(dialect: str) -> None:
    if dialect != messages.DIALECT:
        sys.exit(f"the executor runs on {dialect}, and {sys.executable} is {messages.DIALECT}")
    env = os.environ
    caller = Caller(
        job=int(env["SLACKTIDE_JOB"]),
        stage=env["SLACKTIDE_STAGE"],
        index=int(env["SLACKTIDE_TASK"]),
        attempt=int(env["SLACKTIDE_ATTEMPT"]),
    )
    token = f"{caller.job}.{env.pop(TOKEN_VARIABLE)}"
    known = Credentials(token=token, **json.loads(env.pop(messages.CLUSTER_VARIABLE)))
    # The address that nodes are given comes first. The program's own may be a tunnel's.
    addresses = [*replace(known, server=env.pop(SERVER_VARIABLE)).addresses, *known.addresses]
    connection = Connection(replace(known, server=",".join(dict.fromkeys(addresses))))
    with contextlib.closing(connection):
        try:
            Worker(connection, caller).run()
        except SlacktideError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1])
