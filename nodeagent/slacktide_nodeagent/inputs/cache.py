"""This is the node's bounded cache of inputs. The least recently used go first, unless pinned."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from slacktide_nodeagent.inputs.locality import LocalInputs
from slacktide_nodeagent.inputs.sources import file_name
from slacktide_nodeagent.workdir import discard

MAX_ENTRIES = 10_000


@dataclass(frozen=True, slots=True)
class Version:
    """A version is one state of a source, as one user sees it."""

    user: str
    source: str = field(repr=False)
    # None if the server does not say.
    size: int | None
    # Its ETag or modification time.
    stamp: str

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class _IndexRecord:
    """This is the proof of a whole download. No task can read or change it."""

    version: Version
    size: int
    modified_ns: int


@dataclass(eq=False)
class CacheEntry:
    version: Version
    key: str
    path: Path
    # What it counts for against the limit.
    size: int
    record: _IndexRecord | None = None
    pins: set[int] = field(default_factory=set)
    downloading: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def intact(self) -> bool:
        """False too once a task has changed or removed the file."""
        try:
            found = self.path.lstat()
        except OSError:
            return False
        return self.record == _IndexRecord(self.version, found.st_size, found.st_mtime_ns)


class Cache:
    def __init__(self, folder: Path, index: Path, limit_bytes: int, locality: LocalInputs) -> None:
        self.limit_bytes = limit_bytes
        self._folder = folder
        self._index = index
        self._locality = locality
        self._used_bytes = 0
        # The least recently used first.
        self._entries: dict[str, CacheEntry] = {}
        self._latest: dict[tuple[str, str], CacheEntry] = {}
        self._pinned_by: dict[int, list[CacheEntry]] = {}

    def load(self, pins: Mapping[int, Sequence[str]]) -> None:
        """Take up what an earlier agent left, given the keys that its running tasks use."""
        for path in sorted(self._index.iterdir(), key=os.path.getmtime):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=_IndexRecord)
            except (msgspec.DecodeError, UnicodeDecodeError):
                path.unlink()
            else:
                self._add(record.version, record.size).record = record
        for attempt, keys in pins.items():
            self.pin(attempt, [self._entries[key] for key in keys if key in self._entries])
        for folder in list(self._folder.iterdir()):
            if folder.name not in self._entries:
                discard(folder)
        for entry in list(self._entries.values()):
            if not entry.pins and not entry.intact:
                self._drop(entry)
        self._make_room(0, 0, keep=())

    def latest(self, user: str, source: str) -> CacheEntry | None:
        return self._latest.get((user, source))

    def pinned_by(self, attempt: int) -> list[CacheEntry]:
        return self._pinned_by.get(attempt, [])

    def reserve(self, attempt: int, versions: Sequence[Version]) -> bool:
        """Pin an entry for each version, or for none if pinned entries leave no room for all."""
        keys = {version.key: version for version in versions}
        missing = [version for key, version in keys.items() if key not in self._entries]
        if not self._make_room(sum(v.size or 0 for v in missing), len(missing), keep=keys):
            return False
        for version in missing:
            outdated = self.latest(version.user, version.source)
            if outdated and not outdated.pins:
                self._drop(outdated)
            self._add(version, version.size or 0)
        self.pin(attempt, [self._entries[key] for key in keys])
        return True

    def pin(self, attempt: int, entries: Iterable[CacheEntry]) -> None:
        for entry in entries:
            entry.pins.add(attempt)
            self._pinned_by.setdefault(attempt, []).append(entry)
            self._entries[entry.key] = self._entries.pop(entry.key)

    def release(self, attempt: int) -> bool:
        """True if it had pins."""
        entries = self._pinned_by.pop(attempt, [])
        for entry in entries:
            entry.pins.remove(attempt)
            outdated = self.latest(entry.version.user, entry.version.source) is not entry
            if not entry.pins and (outdated or not entry.intact):
                self._drop(entry)
        return bool(entries)

    def grow(self, entry: CacheEntry, size: int) -> bool:
        """Count more for a download whose size was not known."""
        if size > entry.size:
            if not self._make_room(size - entry.size, 0, keep=()):
                return False
            self._used_bytes += size - entry.size
            entry.size = size
        return True

    def commit(self, entry: CacheEntry, download: Path) -> None:
        download.chmod(0o400)
        found = download.rename(entry.path).lstat()
        record = _IndexRecord(entry.version, found.st_size, found.st_mtime_ns)
        (self._index / entry.key).write_bytes(msgspec.json.encode(record))
        entry.record = record
        if self.latest(entry.version.user, entry.version.source) is entry:
            self._locality.set(entry.version.source, entry.version.user, entry.size)

    def _add(self, version: Version, size: int) -> CacheEntry:
        key = version.key
        entry = CacheEntry(version, key, self._folder / key / file_name(version.source), size)
        self._entries[key] = self._latest[version.user, version.source] = entry
        self._used_bytes += size
        if size or version.size is not None:
            self._locality.set(version.source, version.user, size)
        return entry

    def _make_room(self, size: int, entries: int, keep: Iterable[str]) -> bool:
        """Evicts nothing unless that makes enough."""
        excess_bytes = self._used_bytes + size - self.limit_bytes
        excess_entries = len(self._entries) + entries - MAX_ENTRIES
        victims = []
        for entry in self._entries.values():
            if excess_bytes <= 0 and excess_entries <= 0:
                break
            if not entry.pins and entry.key not in keep:
                victims.append(entry)
                excess_bytes, excess_entries = excess_bytes - entry.size, excess_entries - 1
        if excess_bytes > 0 or excess_entries > 0:
            return False
        for entry in victims:
            self._drop(entry)
        return True

    def _drop(self, entry: CacheEntry) -> None:
        del self._entries[entry.key]
        self._used_bytes -= entry.size
        user, source = entry.version.user, entry.version.source
        if self.latest(user, source) is entry:
            del self._latest[user, source]
            self._locality.set(source, user, None)
        with contextlib.suppress(OSError):
            (self._index / entry.key).unlink()
        discard(entry.path.parent)
