"""A transfer moves files between a scratch folder and the server. It blocks its thread."""

import contextlib
import json
import socket
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any, NamedTuple

from slacktide._formats.bundles import Entry, NoStorage, size_of, weight_of
from slacktide._formats.text import quoted
from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection
from slacktide._rpc.transfer import Transfers
from slacktide.api.v1.files_pb2 import HeldAttempt
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.files.cache import SentFileCache
from slacktide_nodeagent.helpers import start_helper

_SILENCE_SECONDS = 300
_MAX_ANSWER_BYTES = 16 * 2**20


class Place(NamedTuple):
    """This is a task's scratch folder, and how files are made in it."""

    folder: str
    account: Account | None
    umask: int = 0o022


class TooHeavy(Exception):
    """The server has no room for the files at present."""

    def __init__(self, weight: int) -> None:
        self.weight = weight


class FolderTransfer:
    """This is one transfer. It raises OSError if its helper dies or falls silent."""

    def __init__(self, credentials: Credentials, held: HeldAttempt, place: Place) -> None:
        self._order = {"folder": place.folder, "account": place.account and asdict(place.account)}
        self._incarnation = held.incarnation.encode().hex()
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_SILENCE_SECONDS)
        # The owner must be able to fill the folders that it makes.
        self._process = start_helper("files.pack_process", theirs, place.umask & 0o077)
        self._answers = self._socket.makefile("rb")
        # A connection of its own, so that no heartbeat queues behind a chunk.
        self._connection = Connection(credentials)
        self._transfers = Transfers(self._connection, held=held)

    def abort(self) -> None:
        """Makes the thread return soon."""
        self._process.kill()
        self._connection.close()

    def close(self) -> None:
        self.abort()
        self._answers.close()
        self._socket.close()
        self._process.wait()

    def unpack(self, cache: SentFileCache) -> str:
        # A helper that gives up says why, and then stops listening.
        with contextlib.suppress(ConnectionError):
            self._say({**self._order, "patterns": []})
            sources, collected = [], []
            for bundle in self._transfers.bundles():
                self._say(bundle)
                wanted = bundle.id, size_of(bundle.entries)
                if bundle.stage:
                    collected.append(wanted)
                else:
                    name = f"{self._incarnation}-{bundle.id}"
                    sources.append(cache.read(name, self._transfers.download([wanted])))
            self._socket.sendall(b"\n")
            for piece in chain(*sources, self._transfers.download(collected)):
                self._socket.sendall(piece)
        self._hear()
        return ""

    def pack(self, patterns: Sequence[str]) -> str:
        """Returns a sentence about patterns that matched nothing, if there were any."""
        self._say({**self._order, "patterns": patterns})
        answer = self._hear()
        entries, note = [Entry(*entry) for entry in answer["entries"]], answer["note"]
        try:
            self._transfers.upload(entries, self._read, note)
        except NoStorage:
            raise TooHeavy(weight_of(entries)) from None
        if not answer["unmatched"]:
            return ""
        return f"nothing matches {quoted(answer['unmatched'][0])}" + (note and f" ({note})")

    def _say(self, message: object) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _hear(self) -> dict[str, Any]:
        line = self._answers.readline(_MAX_ANSWER_BYTES)
        if not line.endswith(b"\n"):
            raise OSError("the process that moves them ended early")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def _read(self, size: int) -> bytes:
        if len(data := self._answers.read(size)) < size:
            raise OSError("they changed while they were being sent")
        return data
