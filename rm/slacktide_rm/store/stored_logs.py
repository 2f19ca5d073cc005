"""The logs of ended attempts: asking nodes for them, and reading them from the store.

`slacktide_nodeagent/store/log_uploads.py` describes a log's blob.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from slacktide._formats.blobs import FRAME_BYTES, StoreFailed, Unsealer
from slacktide.api.v1 import agents_pb2 as pb
from slacktide.spec import TaskState
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.runtime import Runtime
from slacktide_rm.store.bulk import BulkStore
from slacktide_rm.store.keys import Key, sign, signed_words

_READ_BYTES = 2**20
_MAX_WANTED_OF_A_NODE = 10_000
_VOUCHERS_PER_MESSAGE = 2_000
# How long a node is waited for when it sends no log, and when it is sending one.
_PATIENCE_SECONDS, _UPLOAD_SECONDS = 10.0, 60.0
# A node that comes back within this is asked again.
_REMEMBER_SECONDS = 3600.0


@dataclass(slots=True)
class _Wanted:
    """These are the logs that one node has yet to send."""

    # The job of each attempt, oldest first.
    jobs: dict[int, int] = field(default_factory=dict)
    wait_until: float = 0.0


class StoredLogs:
    """It listens to the runtime before the agents' service, so a leaving node is still asked."""

    def __init__(
        self,
        runtime: Runtime,
        store: BulkStore,
        secret: bytes,
        tell: Callable[[str, pb.LogQuery], None],
    ) -> None:
        self._runtime, self._store, self._secret, self._tell = runtime, store, secret, tell
        self._wanted: dict[str, _Wanted] = {}
        self._node_of: dict[int, str] = {}
        self._tidied_at = runtime.now()

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        ended: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for change in instructions.changes.jobs.moves:
            attempt = change.attempt
            if attempt and (size := attempt.stdout_bytes + attempt.stderr_bytes):
                # Only the last attempt keeps its tails.
                is_requeued = change.state is TaskState.PENDING
                if is_requeued or size > len(attempt.stdout_tail) + len(attempt.stderr_tail):
                    ended[attempt.node][attempt.id] = change.job.id
        orders = instructions.orders
        back = [node for node in self._wanted if node in orders and orders[node].lease_seconds]

        def ask() -> None:
            if self._runtime.config.logs_total_bytes != 0:
                for node, jobs in ended.items():
                    self._want(node, jobs)
            for node in back:
                # Its Welcome must go first.
                asyncio.get_running_loop().call_soon(self._ask_again, node)

        return ask

    def reset(self) -> None:
        """What was wanted of durable endings still is."""

    def vouched(self, voucher: str) -> tuple[str, int, int] | None:
        """The node, job and attempt. A voucher outlasts a restart of the server."""
        match signed_words(self._secret, voucher):
            case [node, job, attempt]:
                return bytes.fromhex(node).decode(), int(job), int(attempt)
        return None

    def begun(self, attempt: int) -> None:
        if node := self._node_of.get(attempt):
            self._wanted[node].wait_until = self._runtime.now() + _UPLOAD_SECONDS

    def settled(self, attempt: int, *, failed: bool = False) -> None:
        if node := self._node_of.get(attempt):
            self._wanted[node].wait_until = self._runtime.now() + (not failed) * _PATIENCE_SECONDS
            self._forget(attempt)

    def are_coming(self, node: str, attempt: int | None = None) -> bool:
        """Whether any log, or that of this attempt, is worth waiting for."""
        wanted = self._wanted.get(node)
        if wanted is None or self._runtime.now() > wanted.wait_until:
            return False
        return attempt is None or attempt in wanted.jobs

    async def read(self, attempt: int, offsets: Sequence[int]) -> pb.LogData | None:
        """What the node would have answered. None if the store cannot give the log."""

        def read(key: Key) -> pb.LogData:
            with self._open(key) as (blob, seek):
                streams = blob.listing()
                position, found = blob.position, []
                for stretches, offset in zip(streams, offsets, strict=True):
                    skipped, data = 0, b""
                    for start, end in stretches:
                        if end > offset and not data:
                            skipped, first = max(start - offset, 0), max(start, offset)
                            blob.skip_to(position + first - start, seek)
                            data = blob.read(min(end - first, _READ_BYTES))
                        position += end - start
                    found.append((skipped, data))
            answer = pb.LogData()
            (answer.stdout_skipped, answer.stdout), (answer.stderr_skipped, answer.stderr) = found
            return answer

        with contextlib.suppress(StoreFailed):
            if key := await self._key_of(attempt):
                return await self._store.off_loop(lambda: read(key))
        return None

    async def survey(self, attempt: int) -> pb.LogSurvey | None:
        def listing(key: Key) -> list[list[list[int]]]:
            with self._open(key) as (blob, _):
                return list(blob.listing())

        with contextlib.suppress(StoreFailed):
            if key := await self._key_of(attempt):
                streams = await self._store.off_loop(lambda: listing(key))
                return pb.LogSurvey(
                    kept_bytes=[sum(end - start for start, end in pieces) for pieces in streams],
                    end=[pieces[-1][1] if pieces else 0 for pieces in streams],
                )
        return None

    async def _key_of(self, attempt: int) -> Key | None:
        blob = (await self._store.opened()).logs.get(attempt)
        return blob.key if blob and blob.is_whole else None

    @contextlib.contextmanager
    def _open(self, key: Key) -> Iterator[tuple[Unsealer, Callable[[int], object]]]:
        with self._store.folder.reading(str(key), key.size, FRAME_BYTES) as file:
            yield Unsealer(self._store.secret_of(key), file.readinto, key.size), file.seek

    def _want(self, node: str, jobs: Mapping[int, int]) -> None:
        now = self._runtime.now()
        wanted = self._wanted.setdefault(node, _Wanted())
        wanted.jobs.update(jobs)
        wanted.wait_until = max(wanted.wait_until, now + _PATIENCE_SECONDS)
        self._node_of.update(dict.fromkeys(jobs, node))
        stale = list(islice(wanted.jobs, max(len(wanted.jobs) - _MAX_WANTED_OF_A_NODE, 0)))
        if now > self._tidied_at + _REMEMBER_SECONDS:
            for each in self._wanted.values():
                stale += each.jobs if each.wait_until < self._tidied_at else ()
            self._tidied_at = now
        for attempt in stale:
            self._forget(attempt)
        self._ask(node, jobs)

    def _forget(self, attempt: int) -> None:
        wanted = self._wanted[node := self._node_of.pop(attempt)]
        del wanted.jobs[attempt]
        if not wanted.jobs:
            del self._wanted[node]

    def _ask_again(self, node: str) -> None:
        if wanted := self._wanted.get(node):
            wanted.wait_until = self._runtime.now() + _PATIENCE_SECONDS
            self._ask(node, wanted.jobs)

    def _ask(self, node: str, jobs: Mapping[int, int]) -> None:
        name = node.encode().hex()
        vouchers = ((at, sign(self._secret, name, job, at)) for at, job in jobs.items())
        while some := dict(islice(vouchers, _VOUCHERS_PER_MESSAGE)):
            self._tell(node, pb.LogQuery(keep=some))
