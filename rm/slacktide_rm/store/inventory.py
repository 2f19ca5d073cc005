"""What the store holds, and whether it has room for more. It does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from slacktide._formats.bundles import NoStorage
from slacktide._formats.units import format_size
from slacktide_rm.store.keys import BlobKind, Key

# What even the shortest log counts as. It bounds their number, and so the server's memory.
LEAST_LOG_BYTES = 64 * 1024


@dataclass(slots=True, eq=False)
class StoredBlob:
    key: Key
    user: str
    is_whole: bool = False

    @property
    def weight(self) -> int:
        return (
            max(self.key.size, LEAST_LOG_BYTES) if self.key.kind is BlobKind.LOG else self.key.size
        )


class Inventory:
    """A blob takes its full room from when it is begun until its file has been deleted."""

    def __init__(self) -> None:
        self.checkpoints: dict[Key, StoredBlob] = {}
        # By attempt.
        self.logs: dict[int, StoredBlob] = {}
        self.unfinished: set[StoredBlob] = set()
        # Those that nobody can read any more, and whose files are yet to be deleted.
        self.dropped: set[StoredBlob] = set()
        self._checkpoint_bytes = Counter[str]()
        self._log_bytes = Counter[str]()
        # For each user, oldest first.
        self._logs_of: defaultdict[str, dict[StoredBlob, None]] = defaultdict(dict)

    def find(self, key: Key) -> StoredBlob | None:
        blob = self.logs.get(key.attempt) if key.kind is BlobKind.LOG else self.checkpoints.get(key)
        return blob if blob and blob.key == key else None

    def add(self, blob: StoredBlob, *, dropped: bool = False) -> None:
        if blob.key.kind is BlobKind.CHECKPOINT:
            self._checkpoint_bytes[blob.user] += blob.weight
        if dropped:
            self.dropped.add(blob)
            return
        if blob.key.kind is BlobKind.LOG:
            if earlier := self.logs.get(blob.key.attempt):
                self.drop(earlier)
            self.logs[blob.key.attempt] = blob
            self._logs_of[blob.user][blob] = None
            self._log_bytes[blob.user] += blob.weight
        else:
            self.checkpoints[blob.key] = blob
        if not blob.is_whole:
            self.unfinished.add(blob)

    def finish(self, blob: StoredBlob) -> None:
        blob.is_whole = True
        self.unfinished.discard(blob)

    def drop(self, blob: StoredBlob) -> None:
        if self.find(blob.key) is not blob:
            return
        self.unfinished.discard(blob)
        self.dropped.add(blob)
        if blob.key.kind is BlobKind.LOG:
            del self.logs[blob.key.attempt], self._logs_of[blob.user][blob]
            self._log_bytes[blob.user] -= blob.weight
        else:
            del self.checkpoints[blob.key]

    def deleted(self, blob: StoredBlob) -> None:
        self.dropped.remove(blob)
        if blob.key.kind is BlobKind.CHECKPOINT:
            self._checkpoint_bytes[blob.user] -= blob.weight

    @property
    def unfinished_bytes(self) -> int:
        return sum(blob.key.size for blob in self.unfinished)

    @property
    def whole_bytes(self) -> int:
        return self._checkpoint_bytes.total() + self._log_bytes.total() - self.unfinished_bytes

    def check_checkpoint_fits(self, user: str, size: int, quota_bytes: int) -> None:
        held, total = self._checkpoint_bytes[user], self._checkpoint_bytes.total()
        if held + size > quota_bytes // 2:
            limit = f"{user} has {format_size(held)} there, and may have half of"
        elif total + size > quota_bytes:
            limit = f"it holds {format_size(total)} of"
        else:
            return
        raise NoStorage(
            f"the store has no room for {format_size(size)}: {limit} the `checkpoint_quota` of "
            f"{format_size(quota_bytes)}, which an admin can raise"
        )

    def trim_logs(self, total_bytes: int) -> None:
        """The user who has the most loses their oldest, so nobody can push out everyone else's."""
        while self._log_bytes.total() > total_bytes:
            [(user, _)] = self._log_bytes.most_common(1)
            self.drop(next(iter(self._logs_of[user])))

    def unused_checkpoints(self, recorded: set[str], live: Container[int]) -> Iterator[StoredBlob]:
        """`recorded` has the keys that tasks' records name.

        Any whole one that is newer than its attempt's recorded one stays, since its report may be
        on the way. A node saves only while it is connected, so those are few.
        """
        has_newer, has_newer_recorded = set[int](), set[int]()
        for key, blob in reversed(self.checkpoints.items()):
            # A node writes one at a time, so it has given up a half one that is not its last.
            given_up = not blob.is_whole and key.attempt in has_newer
            if str(key) in recorded:
                has_newer_recorded.add(key.attempt)
            elif key.attempt not in live or key.attempt in has_newer_recorded or given_up:
                yield blob
            has_newer.add(key.attempt)
