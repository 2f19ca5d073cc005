"""Finds and reads the files on this machine that `--file` names."""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from typing import IO

from slacktide._formats.bundles import Entry, Read, check_amount, check_entries, check_path
from slacktide._formats.text import quoted
from slacktide._host.folder import READING, contents, describe, reader, regular_file
from slacktide.errors import InvalidInput

# Each entry, with its path on this machine.
_Listing = dict[Entry, str]


def reader_of(listing: _Listing) -> Read:
    return reader(_contents(listing))


def list_files(paths: Sequence[str]) -> _Listing:
    sources: dict[str, str] = {}
    size = 0
    for name, source, file_size in (found for path in paths for found in _walk(path)):
        check_path(name)
        if name not in sources:
            sources[name], size = source, size + file_size
        elif not name.endswith("/") and not os.path.samefile(source, sources[name]):
            raise InvalidInput(f"{sources[name]!r} and {source!r} would both be named {name!r}")
        try:
            check_amount(len(sources), size)
        except InvalidInput as error:
            raise InvalidInput(f"{error}: send less, and give large data with --input") from None
    listing = {_entry(name, source): source for name, source in sorted(sources.items())}
    check_entries(list(listing))
    return listing


def _walk(typed: str) -> Iterator[tuple[str, str, int]]:
    """The name in the scratch folder, the path here and the size of each file or empty folder."""
    path = os.path.expanduser(typed)
    matched = False
    for match in [path] if os.path.lexists(path) else glob.iglob(path, recursive=True):
        matched, name = True, os.path.normpath(match)
        if os.path.isabs(name) or name.split("/")[0] == "..":
            name = os.path.basename(os.path.abspath(match))
        yield from _below("" if name == "." else name, match)
    if not matched:
        raise InvalidInput(f"there is no file or folder {quoted(typed)}")


def _below(name: str, source: str) -> Iterator[tuple[str, str, int]]:
    """Links are followed, so one that leads in a circle ends at the system's limit on them."""
    waiting = [(name, source)]
    while waiting:
        name, source = waiting.pop()
        found = os.stat(source)
        if stat.S_ISREG(found.st_mode):
            yield name, source, found.st_size
        elif not stat.S_ISDIR(found.st_mode):
            raise InvalidInput(f"{source!r} is a pipe, socket or device, and cannot be sent")
        elif inner := os.listdir(source):
            waiting += ((os.path.join(name, each), os.path.join(source, each)) for each in inner)
        elif name:
            yield f"{name}/", source, 0


def _entry(name: str, source: str) -> Entry:
    if name.endswith("/"):
        return Entry(name)
    with _open(source) as file:
        return describe(name, file)


def _contents(listing: _Listing) -> Iterator[bytes]:
    for entry, source in listing.items():
        if entry.size:
            with _open(source) as file:
                yield from contents(entry, file.read)


def _open(source: str) -> IO[bytes]:
    return regular_file(os.open(source, READING), source)
