"""Checks and arranges bundles, which are files that travel together. It does no I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from slacktide._formats.text import is_utf8, quoted
from slacktide._formats.units import format_size
from slacktide.errors import InvalidInput, Refused

CHUNK_BYTES = 512 * 2**10
# A larger bundle is kept in the store, in parts that have at most the second size.
SMALL_BUNDLE_BYTES, PART_BYTES = 4 * 2**20, 16 * 2**20
# For what a stage sends, and for what a task collects.
MAX_BUNDLE_BYTES = 64 * 2**30
MAX_BUNDLE_ENTRIES = 10_000
# For what all the tasks of a job collect.
MAX_COLLECTED_ENTRIES = 100_000
MAX_PATTERNS = 100
MAX_BUNDLES_PER_CALL = 1_000

_MAX_PATH_BYTES = 1_024
_MAX_NAME_BYTES = 255
# Keeps a bundle's list within one message.
_MAX_ALL_PATHS_BYTES = 2**20
_BUNDLE_BYTES = 4096
_ENTRY_BYTES = 80

# Gives that many bytes, or fewer at the end.
Read = Callable[[int], bytes]


class WouldOverwrite(Refused):
    """A download would have changed a file, so it wrote nothing."""


class NoStorage(Refused):
    """The user's quota or the server's disk is full. The same request may succeed later."""


class Entry(NamedTuple):
    """An entry is a file of a bundle, or an empty folder if its path ends in a slash."""

    path: str
    size: int = 0
    executable: bool = False
    # In hexadecimal.
    sha256: str = ""
    # The rights that its group and others must not get, since they could not read the original.
    umask: int = 0

    @property
    def is_folder(self) -> bool:
        return self.path.endswith("/")


class Bundle(NamedTuple):
    id: int
    # Empty for the files that came with the job.
    stage: str
    task: int
    entries: Sequence[Entry]
    note: str = ""


def size_of(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def weight_of(entries: Sequence[Entry]) -> int:
    """About the room that a bundle of them takes on the server."""
    return _BUNDLE_BYTES + sum(e.size + len(e.path.encode()) + _ENTRY_BYTES for e in entries)


def check_pattern(pattern: str) -> None:
    if not pattern or "\0" in pattern or len(pattern) > _MAX_PATH_BYTES:
        raise InvalidInput(f"cannot collect {quoted(pattern)}: it is empty, too long or has a NUL")
    if pattern.startswith(("/", "~/")) or ".." in pattern.split("/"):
        raise InvalidInput(
            f"cannot collect {quoted(pattern)}, which is outside the task's scratch folder: "
            "give a relative path with no .."
        )


def check_path(path: str) -> None:
    if not is_utf8(path):
        raise InvalidInput(f"the name {quoted(path)} is not UTF-8")
    parts = path.removesuffix("/").encode().split(b"/")
    if b"\0" in path.encode() or {b"", b".", b".."}.intersection(parts):
        raise InvalidInput(f"the path {quoted(path)} does not stay inside its folder")
    if len(path.encode()) > _MAX_PATH_BYTES or max(map(len, parts)) > _MAX_NAME_BYTES:
        raise InvalidInput(f"the path {quoted(path)} is too long")


def check_amount(count: int, size: int) -> None:
    if count > MAX_BUNDLE_ENTRIES:
        raise InvalidInput(f"the files are more than the limit of {MAX_BUNDLE_ENTRIES:,}")
    if size > MAX_BUNDLE_BYTES:
        raise InvalidInput(
            f"the files have {size:,} bytes, above the limit of {format_size(MAX_BUNDLE_BYTES)}"
        )


def check_entries(entries: Sequence[Entry]) -> None:
    """Whoever receives a bundle checks it, since the sender may be anybody's program."""
    check_amount(len(entries), size_of(entries))
    for entry in entries:
        check_path(entry.path)
        folder = entry.is_folder
        if entry.size < 0 or (folder and entry.size) or len(entry.sha256) != (0 if folder else 64):
            raise InvalidInput(f"{quoted(entry.path)} has an impossible size or digest")
    if sum(len(entry.path.encode()) for entry in entries) > _MAX_ALL_PATHS_BYTES:
        limit = format_size(_MAX_ALL_PATHS_BYTES)
        raise InvalidInput(f"the files' names together are above the limit of {limit}")
    if clashing := _clashes(entry.path for entry in entries):
        raise InvalidInput(f"two of the files would both be named {quoted(min(clashing))}")


def arrange(bundles: Sequence[Bundle]) -> list[list[str | None]]:
    """The path in one folder of each entry of each bundle. None leaves the entry out.

    A file keeps its path unless another task has it too. Then each goes under STAGE/TASK.
    A file that came with the job gives way to a collected one.
    """
    collected = [bundle for bundle in bundles if bundle.stage]
    shared = _clashes(entry.path for bundle in collected for entry in bundle.entries)
    places = {b.id: [_place(b, e, e.path in shared) for e in b.entries] for b in collected}
    if _clashes(path for paths in places.values() for path in paths):
        places = {b.id: [_place(b, e, True) for e in b.entries] for b in collected}
    taken = {path for paths in places.values() for path in paths}
    arranged: list[list[str | None]] = [
        list(places[bundle.id])
        if bundle.stage
        else [None if entry.path in taken else entry.path for entry in bundle.entries]
        for bundle in bundles
    ]
    if clashing := _clashes(path for paths in arranged for path in paths if path):
        raise InvalidInput(f"{quoted(min(clashing))} would be both a file and a folder")
    return arranged


def _place(bundle: Bundle, entry: Entry, apart: bool) -> str:
    return f"{bundle.stage}/{bundle.task}/{entry.path}" if apart else entry.path


def _clashes(paths: Iterable[str]) -> set[str]:
    """Files that are listed twice, or whose name is also that of a folder."""
    counts = Counter(paths)
    folders: set[str] = set()
    for path in counts:
        for parent in _parents(path):
            if parent in folders:
                break
            folders.add(parent)
    return {
        path
        for path, count in counts.items()
        if not path.endswith("/") and (count > 1 or path in folders)
    }


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
