"""Moves bundles to and from the server, a chunk at a time. Clients and agents both use it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from slacktide._formats.bundles import (
    CHUNK_BYTES,
    MAX_BUNDLES_PER_READ,
    Bundle,
    Entry,
    Read,
    size_of,
)
from slacktide._formats.names import check_name
from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import entries_from_wire, entries_to_wire
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.api.v1.jobs_pb2 import TaskFilter
from slacktide.errors import Refused


class Transfers:
    """This moves bundles for a node, which names its attempt, or a user, who names the job."""

    def __init__(
        self, connection: Connection, *, job: int = 0, held: pb.HeldAttempt | None = None
    ) -> None:
        self._connection = connection
        self._job = job
        self._held = held

    def upload(self, entries: Sequence[Entry], read: Read, note: str = "") -> int:
        """Returns the bundle's id, once all of it is durable."""
        request = pb.BeginUploadRequest(
            held=self._held, entries=entries_to_wire(entries), note=note
        )
        begun = self._connection.call(FilesStub, lambda files: files.BeginUpload, request)
        size = 0 if begun.complete else size_of(entries)
        for offset in range(0, size, CHUNK_BYTES):
            data = read(min(CHUNK_BYTES, size - offset))
            chunk = pb.UploadRequest(held=self._held, bundle=begun.bundle, offset=offset, data=data)
            self._connection.call(FilesStub, lambda files: files.Upload, chunk)
        return begun.bundle

    def ask_for_room(self, weight: int) -> None:
        """Raises NoStorage if an upload would. The attempt's cores must be free for others."""
        request = pb.AskForRoomRequest(held=self._held, bytes=weight)
        self._connection.call(FilesStub, lambda files: files.AskForRoom, request, patience=0)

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
        while left:
            bundles = [bundle for bundle, _ in islice(left, MAX_BUNDLES_PER_READ)]
            request = pb.DownloadRequest(
                held=self._held, job=self._job, bundles=bundles, offset=offset
            )
            data = self._connection.call(FilesStub, lambda files: files.Download, request).data
            if not data:
                raise Refused("the server sent less than it had listed")
            offset += len(data)
            while left and offset >= left[0][1]:
                offset -= left.popleft()[1]
            yield data
