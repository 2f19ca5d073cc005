"""This module stores bundles of files. Each call is one short transaction, so commits go on.

A small bundle's contents are here, in chunks. Of a large one, only the keys of its parts are.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from slacktide._formats.blobs import unsealed_size
from slacktide._formats.bundles import (
    CHUNK_BYTES,
    MAX_COLLECTED_ENTRIES,
    PART_BYTES,
    SMALL_BUNDLE_BYTES,
    Entry,
    NoStorage,
    size_of,
    weight_of,
)
from slacktide.errors import InvalidInput, NotFound, Refused
from slacktide.spec import TaskState
from slacktide_jobmanager.records import Task
from slacktide_rm.config import ServerConfig
from slacktide_rm.journal.database import LARGEST_INTEGER, Database
from slacktide_rm.journal.holdings import SPARE_DISK_BYTES, Holdings
from slacktide_rm.store.keys import Key, parse_key

DISK_IS_FULL = (
    "the server's disk is too full to take the files: see `slacktide storage`, and free some with "
    "`slacktide delete ID`, or ask an admin"
)
# How long a bundle may stay unfinished, or without a job.
ABANDONED_SECONDS = 3600.0
# The same, if its owner needs the room.
_IDLE_SECONDS = 60.0
_SWEPT_CHUNKS = 32
_SWEPT_BUNDLES = 500

ADD_CHUNK = "INSERT INTO bundle_chunks VALUES (?, ?, ?)"
ADD_PART = "INSERT INTO bundle_parts VALUES (?, ?, ?, ?)"
_UNUSED = "job IS NULL AND NOT EXISTS (SELECT 1 FROM bundle_uses WHERE bundle = id)"
_listing = Decoder(tuple[list[Entry], str]).decode
_task = Decoder(Task).decode


def has_store(config: ServerConfig) -> bool:
    """Whether large bundles may go there. Another server could not read this one's own disk."""
    return bool(config.checkpoint_store) or not config.journal


def chunk_rows(bundle: int, offset: int, data: bytes) -> list[tuple[int, int, bytes]]:
    starts = range(0, len(data), CHUNK_BYTES)
    return [(bundle, offset + at, data[at : at + CHUNK_BYTES]) for at in starts]


class Origin(NamedTuple):
    """An origin says whose a bundle is, and which attempt collected it if one did."""

    user: str
    job: int | None = None
    stage: int | None = None
    task: int | None = None
    attempt: int | None = None


class StoredBundle(NamedTuple):
    origin: Origin
    size: int
    received: int

    def takes(self, offset: int, size: int) -> bool:
        """False for a chunk that has arrived before. Raises if it does not fit."""
        if offset < self.received:
            return False
        left = self.size - self.received
        fits = 0 < size <= min(left, PART_BYTES) and (size == left or not size % CHUNK_BYTES)
        if offset > self.received or not fits:
            more = min(CHUNK_BYTES, left)
            raise InvalidInput(f"the bundle takes {more:,} more bytes at {self.received:,} next")
        return True


class WholeBundle(NamedTuple):
    origin: Origin
    entries: Sequence[Entry]
    note: str
    data: bytes


class FileReader:
    def __init__(self, database: Database) -> None:
        self._query = database.execute

    def find(self, bundle: int) -> StoredBundle:
        row = self._query(
            "SELECT bytes, received, owner, job, stage, task, attempt FROM bundles WHERE id = ?",
            (min(bundle, LARGEST_INTEGER),),
        ).fetchone()
        if row is None:
            raise NotFound(f"bundle {bundle} of files has been replaced or deleted: try again")
        return StoredBundle(Origin(*row[2:]), *row[:2])

    def listing(self, bundle: int) -> tuple[list[Entry], str]:
        """Its entries and its note."""
        [(listing,)] = self._query("SELECT listing FROM bundle_lists WHERE bundle = ?", (bundle,))
        return _listing(listing)

    def collected(
        self,
        job: int,
        first: tuple[int, int],
        last_stage: int,
        limit: int,
        *,
        failed_too: bool = True,
    ) -> list[tuple[int, int, int | None]]:
        """Stage, task and bundle, from `first` on. The bundle is None if it does not count."""
        other = TaskState.FAILED if failed_too else TaskState.SUCCEEDED
        rows = self._query(
            "SELECT stage, task, id, attempt, received = bytes AND state IN (?, ?), record "
            "FROM bundles JOIN tasks USING (job, stage, task) "
            "WHERE job = ? AND (stage, task) >= (?, ?) AND stage <= ? "
            "ORDER BY stage, task LIMIT ?",
            (TaskState.SUCCEEDED, other, job, *first, last_stage, limit),
        )
        return [
            (stage, task, bundle if final and _last_attempt(record) == attempt else None)
            for stage, task, bundle, attempt, final, record in rows
        ]

    def chunks(self, bundle: int, offset: int) -> Iterator[bytes]:
        while row := self._query(
            "SELECT data FROM bundle_chunks WHERE bundle = ? AND start = ?",
            (bundle, min(offset, LARGEST_INTEGER)),
        ).fetchone():
            yield row[0]
            offset += len(row[0])

    def part_at(self, bundle: int, offset: int) -> Key | None:
        row = self._query(
            "SELECT key FROM bundle_parts WHERE bundle = ? AND start <= ? "
            "ORDER BY start DESC LIMIT 1",
            (bundle, min(offset, LARGEST_INTEGER)),
        ).fetchone()
        key = parse_key(row[0]) if row else None
        return key if key and offset < key.attempt + unsealed_size(key.size) else None

    def parts(self, bundle: int) -> list[Key]:
        rows = self._query("SELECT key FROM bundle_parts WHERE bundle = ?", (bundle,))
        return [key for (name,) in rows if (key := parse_key(name))]

    def parts_in_use(self) -> tuple[set[str], set[int]]:
        """Their keys, and the bundles that may get more."""
        keys = self._query("SELECT key FROM bundle_parts JOIN bundles ON id = bundle").fetchall()
        unfinished = self._query("SELECT id FROM bundles WHERE received < bytes").fetchall()
        return {key for (key,) in keys}, {bundle for (bundle,) in unfinished}

    def bytes_in_parts(self) -> int:
        [(size,)] = self._query(
            "SELECT sum(received) FROM bundles WHERE id IN (SELECT bundle FROM bundle_parts)"
        )
        return int(size or 0)

    def jobs_with(self, parts: Iterable[Key]) -> list[int]:
        """The jobs that were sent these, or collected them."""
        users = (
            "SELECT id FROM jobs WHERE id IN (SELECT job FROM bundles WHERE bundles.id = ?1 "
            "UNION SELECT job FROM bundle_uses WHERE bundle = ?1)"
        )
        bundles = {key.job for key in parts}
        return sorted({job for bundle in bundles for (job,) in self._query(users, (bundle,))})


class FileWriter:
    def __init__(
        self,
        database: Database,
        transaction: Callable[[], AbstractContextManager[None]],
        holdings: Holdings,
    ) -> None:
        self._database = database
        self._query = database.execute
        self._outer_transaction = transaction
        self._holdings = holdings
        self._counted = False
        # Bundles may be waiting for `sweep` to erase them.
        self.has_discarded = False
        # How many of those that were discarded may have had parts.
        self.large_discards = 0
        # What the transaction under way adds to each user's holdings.
        self._growth = Counter[str]()
        self._reader = FileReader(database)

    def begin(
        self,
        origin: Origin,
        entries: Sequence[Entry],
        note: str,
        now: float,
        in_store: bool = False,
    ) -> tuple[int, bool]:
        """The bundle's id, and whether it is complete. It replaces any earlier one of its task."""
        with self._transaction():
            bundle, is_new = self._add(origin, entries, note, 0, now)
            if is_new:
                self._check_disk(weight_of(entries) - in_store * size_of(entries))
        return bundle, not (is_new and size_of(entries))

    def add_whole(self, bundles: Sequence[WholeBundle], now: float) -> None:
        """All of them or none. Each has one chunk at most."""
        with self._transaction():
            self._check_disk(sum(weight_of(whole.entries) for whole in bundles))
            for origin, entries, note, data in bundles:
                bundle, is_new = self._add(origin, entries, note, len(data), now)
                if is_new and data:
                    self._query("INSERT INTO bundle_chunks VALUES (?, 0, ?)", (bundle, data))

    def make_room(self, origin: Origin, weight: int, now: float, in_store: bool = False) -> None:
        """Raises NoStorage if `begin` would."""
        # Apart, since a refusal must not keep half an upload in the room that it waits for.
        with self._transaction():
            self._discard_earlier(origin)
        with self._transaction():
            self._check_disk(0 if in_store else weight)
            self._find_room(origin.user, weight, now)

    def append(self, bundle: int, offset: int, data: bytes, now: float) -> None:
        """A chunk that has arrived before is ignored."""
        with self._transaction():
            if self._advance(bundle, offset, len(data), now):
                self._check_disk(len(data))
                self._database.apply([(ADD_CHUNK, chunk_rows(bundle, offset, data))])

    def append_part(self, key: Key, now: float) -> bool:
        """False if that stretch has arrived before."""
        bundle, offset = key.job, key.attempt
        with self._transaction():
            if is_new := self._advance(bundle, offset, unsealed_size(key.size), now):
                self._query(ADD_PART, (bundle, offset, str(key), None))
                # This may take hours, and the files of the job's earlier stages wait for it.
                self._query(
                    f"UPDATE bundles SET touched_at = ?1 WHERE received = bytes AND {_UNUSED} "
                    "AND touched_at > ?2 "
                    "AND owner = (SELECT owner FROM bundles WHERE id = ?3 AND job IS NULL)",
                    (now, now - ABANDONED_SECONDS, bundle),
                )
        return is_new

    def abandon(self, bundle: int) -> None:
        with self._transaction():
            self._discard("id = ? AND received < bytes", (bundle,))

    def stop_reusing(self, bundle: int) -> None:
        """Its contents are lost, so the same files must be sent again."""
        with self._transaction():
            self._query("UPDATE bundles SET digest = ? WHERE id = ?", (b"", bundle))

    def claim(self, user: str, bundles: Iterable[int], now: float) -> None:
        """Check that a job of this user's may use them, and keep them until it is durable."""
        with self._transaction():
            for bundle in bundles:
                stored = self._reader.find(bundle)
                if stored.origin != Origin(user) or stored.received < stored.size:
                    raise InvalidInput(f"bundle {bundle} is not a finished upload of {user}'s")
                self._touch(bundle, now)

    def sweep(self, now: float) -> bool:
        """Delete some of what is abandoned, or whose job is gone. True if there may be more."""
        with self._transaction():
            self.has_discarded = False
            if self._erase_discarded():
                return True
        return self.discard_unneeded(now)

    def discard_unneeded(self, now: float) -> bool:
        """The quick half of `sweep`, which frees the quota."""
        with self._transaction():
            gone = "NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job)"
            self._query(f"DELETE FROM bundle_uses WHERE {gone}")
            if self._discard(f"job IN (SELECT job FROM collected_totals WHERE {gone})", ()):
                return True
            self._query(f"DELETE FROM collected_totals WHERE {gone}")
            abandoned = f"touched_at < ? AND (received < bytes OR ({_UNUSED}))"
            return self._discard(abandoned, (now - ABANDONED_SECONDS,))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        if not self._counted:
            with self._database.reading():
                sums = self._query("SELECT owner, sum(weight) FROM bundles GROUP BY owner")
                self._holdings.add({owner: int(weight) for owner, weight in sums})
            self._counted = True
        self._growth.clear()
        with self._outer_transaction():
            yield
        self._holdings.add(self._growth)

    def _add(
        self, origin: Origin, entries: Sequence[Entry], note: str, received: int, now: float
    ) -> tuple[int, bool]:
        """The bundle's id, and False if the same one is there already."""
        listing, size, weight = encode((entries, note)), size_of(entries), weight_of(entries)
        digest = hashlib.sha256(encode(origin) + listing).digest()
        if same := self._query(
            "SELECT id FROM bundles WHERE digest = ? AND received = bytes", (digest,)
        ).fetchone():
            self._touch(same[0], now)
            return same[0], False
        self._discard_earlier(origin)
        # First, since no wait for room would lift this limit.
        if origin.job is not None:
            self._add_to_job(origin.job, size, len(entries))
        self._find_room(origin.user, weight, now)
        self._growth[origin.user] += weight
        [(bundle,)] = self._query("SELECT next_bundle FROM cluster")
        self._query("UPDATE cluster SET next_bundle = next_bundle + 1")
        self._query(
            "INSERT INTO bundles VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (bundle, *origin, digest, size, received, len(entries), weight, now),
        )
        self._query("INSERT INTO bundle_lists VALUES (?, ?)", (bundle, listing))
        return bundle, True

    def _advance(self, bundle: int, offset: int, size: int, now: float) -> bool:
        if is_new := self._reader.find(bundle).takes(offset, size):
            self._query(
                "UPDATE bundles SET received = ?, touched_at = ? WHERE id = ?",
                (offset + size, now, bundle),
            )
        return is_new

    def _touch(self, bundle: int, now: float) -> None:
        self._query("UPDATE bundles SET touched_at = ? WHERE id = ?", (now, bundle))

    def _check_disk(self, size: int) -> None:
        if self._database.free_bytes() < size + SPARE_DISK_BYTES:
            raise NoStorage(DISK_IS_FULL)

    def _find_room(self, user: str, weight: int, now: float) -> None:
        """An upload whose submit was refused or interrupted must not stand in the way."""
        try:
            self._holdings.check(user, weight + self._growth[user])
        except NoStorage:
            self._discard(
                f"owner = ? AND touched_at < ? AND {_UNUSED}", (user, now - _IDLE_SECONDS)
            )
            self._holdings.check(user, weight + self._growth[user])

    def _discard_earlier(self, origin: Origin) -> None:
        if origin.job is not None:
            self._discard("job = ? AND stage = ? AND task = ?", origin[1:4])

    def _add_to_job(self, job: int, size: int, entries: int) -> None:
        self._query("INSERT INTO collected_totals VALUES (?, 0, 0) ON CONFLICT DO NOTHING", (job,))
        if not self._query(
            "UPDATE collected_totals SET bytes = bytes + ?1, entries = entries + ?2 "
            "WHERE job = ?3 AND entries + ?2 <= ?4",
            (size, entries, job, MAX_COLLECTED_ENTRIES),
        ).rowcount:
            raise Refused(
                f"the job's tasks together would pass the limit of {MAX_COLLECTED_ENTRIES:,} files"
            )

    def _discard(self, condition: str, values: Sequence[object]) -> bool:
        """They are out of sight at once. Their chunks, which take time to delete, go later."""
        rows = self._query(
            f"SELECT id, owner, weight, job, bytes, entries FROM bundles WHERE {condition} LIMIT ?",
            (*values, _SWEPT_BUNDLES),
        ).fetchall()
        for bundle, owner, weight, job, size, entries in rows:
            self._growth[owner] -= weight
            self.has_discarded = True
            self.large_discards += size > SMALL_BUNDLE_BYTES
            self._query("DELETE FROM bundles WHERE id = ?", (bundle,))
            self._query("INSERT INTO discarded_bundles VALUES (?)", (bundle,))
            if job is not None:
                self._add_to_job(job, -size, -entries)
        return bool(rows)

    def _erase_discarded(self) -> bool:
        rows = self._query("SELECT id FROM discarded_bundles LIMIT ?", (_SWEPT_CHUNKS,)).fetchall()
        budget = _SWEPT_CHUNKS
        for (bundle,) in rows:
            budget -= self._query(
                "DELETE FROM bundle_chunks WHERE bundle = ?1 AND start IN "
                "(SELECT start FROM bundle_chunks WHERE bundle = ?1 LIMIT ?2)",
                (bundle, budget),
            ).rowcount
            if not budget:
                break
            for table in ("bundle_parts", "bundle_lists"):
                self._query(f"DELETE FROM {table} WHERE bundle = ?", (bundle,))
            self._query("DELETE FROM discarded_bundles WHERE id = ?", (bundle,))
        return bool(rows)


def _last_attempt(record: bytes) -> int | None:
    attempt = _task(record).attempt
    return attempt.id if attempt else None
