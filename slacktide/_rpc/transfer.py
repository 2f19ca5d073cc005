"""Moves bundles to and from the server, in constant memory. Clients and agents both use it.

A large bundle goes by the store's port, a part at a time. Whatever fails there goes by the main
port instead, so nobody needs the second one, and no break costs more than a part.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

from slacktide._formats.blobs import Sealer, StoreFailed, Unsealer, unsealed_size
from slacktide._formats.bundles import (
    CHUNK_BYTES,
    MAX_BUNDLES_PER_CALL,
    PART_BYTES,
    SMALL_BUNDLE_BYTES,
    Bundle,
    Entry,
    Read,
    size_of,
)
from slacktide._formats.names import check_name
from slacktide._host.home import split_address
from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import entries_from_wire, entries_to_wire
from slacktide._rpc.store_line import StoreLine
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1 import store_pb2
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.api.v1.jobs_pb2 import TaskFilter
from slacktide.api.v1.store_pb2_grpc import TransfersStub
from slacktide.errors import NotFound, Refused

_MAX_FAILED_LINES = 3
# A call to the main port carries more chunks, up to this many, while calls are that quick.
_MAX_CHUNKS_PER_CALL, _QUICK_CALL_SECONDS = 8, 1.0


class Transfers:
    """This moves bundles for a node, which names its attempt, or a user, who names the job."""

    def __init__(
        self, connection: Connection, *, job: int = 0, held: pb.HeldAttempt | None = None
    ) -> None:
        self._connection = connection
        self._job = job
        self._held = held
        self._failed_lines = 0
        self._chunks_per_call = 1

    def upload(self, entries: Sequence[Entry], read: Read, note: str = "") -> int:
        """Returns the bundle's id, once all of it is durable."""
        request = pb.BeginUploadRequest(
            held=self._held, entries=entries_to_wire(entries), note=note
        )
        begun = self._connection.call(FilesStub, lambda files: files.BeginUpload, request)
        size = 0 if begun.complete else size_of(entries)
        bundle, chunks, is_large = begun.bundle, _read_part(read, size), size > SMALL_BUNDLE_BYTES
        for start in range(0, size, PART_BYTES):
            read_next = cache(partial(_read_part, read, size - start - PART_BYTES))
            if not (is_large and self._sent_by_line(bundle, start, chunks, meanwhile=read_next)):
                self._send_by_calls(bundle, start, chunks)
            chunks = read_next()
        return bundle

    def ask_for_room(self, weight: int) -> None:
        """Raises NoStorage if an upload would. The attempt's cores must be free for others."""
        request = store_pb2.AskForRoomRequest(held=self._held, bytes=weight)
        self._connection.call(TransfersStub, lambda t: t.AskForRoom, request, patience=0)

    def bundles(self, among: TaskFilter | None = None) -> Iterator[Bundle]:
        request = pb.ListBundlesRequest(held=self._held, job=self._job, filter=among)
        for page in self._connection.pages(FilesStub, lambda files: files.ListBundles, request):
            for found in page.bundles:
                if found.stage:
                    check_name(found.stage, "stage")
                entries = entries_from_wire(found.entries)
                yield Bundle(found.id, found.stage, found.index, entries, found.note)

    def download(self, sizes: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """The contents of bundles, given by id and size, one after another."""
        left, offset = deque((bundle, size) for bundle, size in sizes if size), 0
        direct = True
        while left:
            bundles = [bundle for bundle, _ in islice(left, MAX_BUNDLES_PER_CALL)]
            request = pb.DownloadRequest(
                held=self._held, job=self._job, bundles=bundles, offset=offset
            )
            reply = self._fetch(request, direct=direct)
            if not ((data := reply.data) or reply.part.bytes):
                raise Refused("the server sent less than it had listed")
            direct = False
            for piece in [data] if data else self._read_by_line(reply.part):
                offset, direct = offset + len(piece), True
                yield piece
            while left and offset >= left[0][1]:
                offset -= left.popleft()[1]

    def _fetch(self, request: pb.DownloadRequest, *, direct: bool) -> store_pb2.FetchResponse:
        if direct and self._failed_lines < _MAX_FAILED_LINES:
            return self._connection.call(TransfersStub, lambda t: t.Fetch, request)
        reply = self._connection.call(FilesStub, lambda files: files.Download, request)
        return store_pb2.FetchResponse(data=reply.data)

    def _send_by_calls(self, bundle: int, offset: int, chunks: list[bytes]) -> None:
        while chunks:
            count, began = self._chunks_per_call, time.monotonic()
            data, chunks = b"".join(chunks[:count]), chunks[count:]
            request = pb.UploadRequest(held=self._held, bundle=bundle, offset=offset, data=data)
            self._connection.call(FilesStub, lambda files: files.Upload, request)
            offset += len(data)
            quick = time.monotonic() - began < _QUICK_CALL_SECONDS
            self._chunks_per_call = min(2 * count, _MAX_CHUNKS_PER_CALL) if quick else 1

    def _sent_by_line(
        self, bundle: int, offset: int, chunks: Sequence[bytes], meanwhile: Callable[[], object]
    ) -> bool:
        """`meanwhile` runs while the store flushes the part to its disk."""
        if self._failed_lines >= _MAX_FAILED_LINES:
            return False
        size = sum(map(len, chunks))
        leave = store_pb2.BeginPartRequest(
            held=self._held, bundle=bundle, offset=offset, bytes=size
        )
        part = self._connection.call(TransfersStub, lambda t: t.BeginPart, leave)
        try:
            with contextlib.closing(self._dial(part)) as line:
                sealer = Sealer(part.secret, line.write)
                for chunk in chunks:
                    sealer.write(chunk)
                sealer.finish()
                meanwhile()
                line.expect_ok()
            request = store_pb2.EndPartRequest(
                held=self._held, bundle=bundle, offset=offset, key=part.key
            )
            self._connection.call(TransfersStub, lambda t: t.EndPart, request)
        except (StoreFailed, NotFound):
            self._failed_lines += 1
            return False
        return True

    def _read_by_line(self, part: store_pb2.BlobAccess) -> Iterator[bytes]:
        """As much of it as can be had that way."""
        try:
            with contextlib.closing(self._dial(part)) as line:
                blob = Unsealer(part.secret, line.readinto, part.bytes)
                for left in range(unsealed_size(part.bytes), 0, -CHUNK_BYTES):
                    yield blob.read(min(left, CHUNK_BYTES))
        except StoreFailed:
            self._failed_lines += 1

    def _dial(self, part: store_pb2.BlobAccess) -> StoreLine:
        if not part.port:
            raise StoreFailed("the store has no port")
        host, _ = split_address(self._connection.address)
        return StoreLine(host, part.port, part.ticket, sync=True, hasty=True)


def _read_part(read: Read, left: int) -> list[bytes]:
    size = min(left, PART_BYTES)
    return [read(min(CHUNK_BYTES, rest)) for rest in range(size, 0, -CHUNK_BYTES)]
