"""These functions move files between scratch folders and the server. Each blocks its thread."""

import contextlib
import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from slacktide._formats.bundles import Entry, NoStorage, size_of, weight_of
from slacktide._formats.text import quoted
from slacktide._rpc.specs import entries_to_wire
from slacktide._rpc.transfer import Transfers
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1.store_pb2 import DeliverRequest
from slacktide.api.v1.store_pb2_grpc import TransfersStub
from slacktide.errors import Refused, SlacktideError
from slacktide_nodeagent.files.cache import SentFileCache
from slacktide_nodeagent.files.pending_uploads import PendingUpload
from slacktide_nodeagent.files.workers import FileWorker

# What a bundle may weigh to share a call and a commit with others, and how many may share them.
_LIGHT_BYTES = 2**16
MAX_DELIVERED_TOGETHER = 64
# A folder that hangs must not hold up the others for long.
_PATIENCE_FOR_LIGHT_SECONDS = 3.0


class TooHeavy(Exception):
    """The server has no room for the files at present."""

    def __init__(self, weight: int) -> None:
        self.weight = weight


class Destination(NamedTuple):
    """This is a task's scratch folder, and how files are made in it."""

    folder: str
    umask: int


def unpack(
    worker: FileWorker, held: pb.HeldAttempt, into: Destination, cache: SentFileCache
) -> str:
    transfers = Transfers(worker.connection, held=held)
    # The owner must be able to fill the folders that it makes.
    worker.order(into.folder, umask=into.umask & 0o077)
    # A helper that gives up says why, and then stops listening.
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        _checked(worker.hear())
        sources, collected = [], []
        for bundle in transfers.bundles():
            worker.send(json.dumps(bundle).encode() + b"\n")
            wanted = bundle.id, size_of(bundle.entries)
            if bundle.stage:
                collected.append(wanted)
            else:
                name = f"{held.incarnation.encode().hex()}-{bundle.id}"
                source = cache.read(name, wanted[1], transfers.download([wanted]))
                sources.append(stack.enter_context(contextlib.closing(source)))
        worker.send(b"\n")
        for piece in chain(*sources, transfers.download(collected)):
            worker.send(piece)
    _checked(worker.hear())
    worker.is_ready = True
    return ""


def pack(worker: FileWorker, held: pb.HeldAttempt, upload: PendingUpload) -> str:
    """Returns a sentence about patterns that matched nothing, if there were any."""
    worker.order(upload.scratch, patterns=upload.patterns)
    answer = _checked(worker.hear())
    entries = [Entry(*entry) for entry in answer["entries"]]

    def read(size: int) -> bytes:
        if worker.is_ready:
            worker.is_ready = False
            worker.send(b"\n")
        return worker.read(size)

    # Until it is asked for the contents, it can take another order instead.
    worker.is_ready = True
    try:
        Transfers(worker.connection, held=held).upload(entries, read, answer["note"])
    except NoStorage:
        raise TooHeavy(weight_of(entries)) from None
    worker.is_ready = True
    return _unmatched(answer)


def deliver_light(
    worker: FileWorker, incarnation: str, uploads: Mapping[int, PendingUpload]
) -> dict[int, str]:
    """What `pack` would return, for each attempt that was delivered. The others need `pack`."""
    request, said = DeliverRequest(), {}
    with contextlib.suppress(OSError, ValueError):
        for attempt, upload in uploads.items():
            with contextlib.suppress(Refused):
                order = {"patterns": upload.patterns, "most": _LIGHT_BYTES}
                worker.order(upload.scratch, _PATIENCE_FOR_LIGHT_SECONDS, **order)
                answer = worker.hear()
                entries = [Entry(*entry) for entry in answer.get("entries", ())]
                data, worker.is_ready = worker.read(min(size_of(entries), _LIGHT_BYTES)), True
                listing = pb.BeginUploadRequest(
                    held=pb.HeldAttempt(incarnation=incarnation, attempt=attempt),
                    entries=entries_to_wire(entries),
                    note=_checked(answer)["note"],
                )
                request.bundles.add(listing=listing, data=data)
                said[attempt] = _unmatched(answer)
    with contextlib.suppress(SlacktideError):
        if said:
            reply = worker.connection.call(TransfersStub, lambda t: t.Deliver, request, patience=0)
            return {attempt: said[attempt] for attempt in reply.attempts}
    return {}


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    if "error" in answer:
        raise Refused(answer["error"])
    return answer


def _unmatched(answer: dict[str, Any]) -> str:
    if not answer["unmatched"]:
        return ""
    note = answer["note"]
    return f"nothing matches {quoted(answer['unmatched'][0])}" + (f" ({note})" if note else "")
