"""This helper process packs or unpacks a scratch folder with the rights of the task's account.

It has no token and no network. The agent sends it a line of JSON with the folder and the account.
To unpack, a line for each bundle follows, an empty line, and then the contents; it answers with a
line when it is done. To pack, it answers with a line that lists the files, and then their contents.
"""

import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import IO, Any

from slacktide._formats.bundles import Bundle, Entry, arrange, check_entries
from slacktide._formats.text import quoted
from slacktide._host.folder import OpenFolder, contents, describe, shut_out, skip
from slacktide.errors import Refused, SlacktideError
from slacktide_nodeagent.files.selection import is_foreign_link, select
from slacktide_nodeagent.helpers import become


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    try:
        descriptor = os.open(order["folder"], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        become(order["account"])
        os.fchdir(descriptor)
        if order["patterns"]:
            sources = _list(OpenFolder(descriptor), order["patterns"])
        else:
            _unpack(OpenFolder(descriptor))
            return
    except SlacktideError as error:
        _answer(error=str(error))
    except OSError as error:
        _answer(error=f"{quoted(error.filename or '.')}: {error.strerror}")
    else:
        # From here on a failure can only cut the contents short, and the agent then starts over.
        for entry, source in sources.items():
            if entry.size:
                with _open(OpenFolder(descriptor), source) as file:
                    sys.stdout.buffer.writelines(contents(entry, file.read))


def _list(folder: OpenFolder, patterns: Sequence[str]) -> dict[Entry, str]:
    selection = select(patterns)
    sources = {}
    for path, source in sorted(selection.sources.items()):
        if path.endswith("/"):
            sources[Entry(path)] = source
        else:
            with _open(folder, source) as file:
                entry = describe(path, file)
            umask = entry.umask | _shut_out_of(os.path.dirname(source))
            sources[entry._replace(umask=umask)] = source
    check_entries(list(sources))
    _answer(entries=list(sources), unmatched=selection.unmatched, note=selection.note)
    return sources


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


def _answer(**fields: Any) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
