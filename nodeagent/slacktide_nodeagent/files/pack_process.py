"""This helper process packs and unpacks scratch folders with the rights of their tasks' account.

It has no token and no network. Each order is a line of JSON, which comes with the open folder, and
each answer is such a line too. It keeps the account that its first order names.

- To unpack, it answers once. A line for each bundle follows, an empty line, and then the contents.
  It answers again when it is done.
- To pack, it answers with a list of the files. An empty line then asks for their contents.
- An order to pack with `most` is for files that weigh no more, and their contents follow at once.
"""

import functools
import itertools
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

from slacktide._formats.bundles import Bundle, Entry, arrange, check_entries, size_of
from slacktide._formats.text import quoted
from slacktide._host.folder import OpenFolder, contents, describe, shut_out, skip
from slacktide.errors import Refused, SlacktideError
from slacktide_nodeagent.files.selection import check_weight, is_foreign_link, select
from slacktide_nodeagent.helpers import become

_ORDER_BYTES = 2**16
# Hashing may take longer than the agent bears silence. JSON may begin with spaces.
_CHUNKS_PER_SIGN_OF_LIFE = 256


def main() -> None:
    line, descriptors = _next_line()
    become(json.loads(line)["account"])
    while descriptors:
        order, sources = json.loads(line), None
        folder = OpenFolder(descriptor := descriptors[0])
        try:
            os.fchdir(descriptor)
            if "patterns" in order:
                sources = _list(folder, order["patterns"], order.get("most"))
            else:
                os.umask(order["umask"])
                _unpack(folder)
                sources = {}
        except SlacktideError as error:
            _answer(error=str(error))
        except OSError as error:
            _answer(error=f"{quoted(error.filename or '.')}: {error.strerror}")
        if "umask" in order and sources is None:
            # What it has not read of the contents is no order.
            return
        os.chdir("/")
        line, descriptors = _next_line()
        if sources and line == b"\n":
            # A failure can now only cut the contents short, and the agent then starts over.
            for piece in _contents(folder, sources):
                _channel().sendall(piece)
            line, descriptors = _next_line()
        os.close(descriptor)


@functools.cache
def _channel() -> socket.socket:
    return socket.socket(fileno=os.dup(0))


def _next_line() -> tuple[bytes, list[int]]:
    line, descriptors, _, _ = socket.recv_fds(_channel(), _ORDER_BYTES, 1)
    while not line.endswith(b"\n"):
        line += _channel().recv(_ORDER_BYTES) or sys.exit()
    return line, descriptors


def _list(folder: OpenFolder, patterns: Sequence[str], most: int | None) -> dict[Entry, str]:
    selection, sources = select(patterns, most), {}
    _shut_out_of.cache_clear()
    chunks = itertools.count(1)

    def on_chunk() -> None:
        if not next(chunks) % _CHUNKS_PER_SIGN_OF_LIFE:
            _channel().sendall(b" ")

    for path, source in sorted(selection.sources.items()):
        if path.endswith("/"):
            sources[Entry(path)] = source
        else:
            with _open(folder, source) as file:
                entry = describe(path, file, on_chunk)
            umask = entry.umask | _shut_out_of(os.path.dirname(source))
            sources[entry._replace(umask=umask)] = source
    check_entries(list(sources))
    check_weight(len(sources), size_of(sources), most)
    data = b"".join(_contents(folder, sources)) if most else b""
    _answer(data, entries=list(sources), unmatched=selection.unmatched, note=selection.note)
    return sources


def _contents(folder: OpenFolder, sources: dict[Entry, str]) -> Iterator[bytes]:
    for entry, source in sources.items():
        if entry.size:
            with _open(folder, source) as file:
                yield from contents(entry, file.read)


@functools.cache
def _shut_out_of(folder: str) -> int:
    """A file in a private folder is private. The scratch folder itself does not count."""
    return shut_out(os.lstat(folder)) | _shut_out_of(os.path.dirname(folder)) if folder else 0


def _open(folder: OpenFolder, path: str) -> IO[bytes]:
    file = folder.open(path)
    if is_foreign_link(os.fstat(file.fileno())):
        raise Refused(f"{quoted(path)} has become a hard link to another user's file")
    return file


def _unpack(folder: OpenFolder) -> None:
    _answer()
    source = sys.stdin.buffer
    bundles = [
        Bundle(bundle, stage, task, [Entry(*entry) for entry in entries])
        for bundle, stage, task, entries, _ in map(json.loads, iter(source.readline, b"\n"))
    ]
    for bundle, paths in zip(bundles, arrange(bundles), strict=True):
        for entry, path in zip(bundle.entries, paths, strict=True):
            if path:
                folder.write(path, entry, source.read)
            else:
                skip(entry, source.read)
    _answer()


def _answer(data: bytes = b"", **fields: Any) -> None:
    _channel().sendall(json.dumps(fields).encode() + b"\n" + data)


if __name__ == "__main__":
    main()
