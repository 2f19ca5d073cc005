"""Lists what a job's tasks collected, and writes it into a folder of the user's."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from slacktide._formats.bundles import Bundle, Entry, WouldOverwrite, arrange, size_of
from slacktide._formats.units import counted
from slacktide._host.folder import OpenFolder, describe, reader, skip
from slacktide._rpc.transfer import Transfers
from slacktide.errors import Refused
from slacktide.results import Collected, CollectedFile


def summary(bundles: Sequence[Bundle]) -> Collected:
    files = (
        CollectedFile(path=path, stage=bundle.stage, index=bundle.task, bytes=entry.size)
        for bundle, paths in zip(bundles, arrange(bundles), strict=True)
        for entry, path in zip(bundle.entries, paths, strict=True)
        if path
    )
    warnings = (f"{b.stage} {b.task}: {b.note}" for b in bundles if b.note)
    return Collected(files=tuple(files), warnings=tuple(warnings))


def save(transfers: Transfers, bundles: Sequence[Bundle], into: Path, *, overwrite: bool) -> None:
    if not any(bundle.entries for bundle in bundles):
        return
    try:
        into.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(into, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise Refused(f"cannot use {str(into)!r} as a folder: {error.strerror}") from None
    try:
        folder = OpenFolder(descriptor)
        _write(transfers, folder, _plan(folder, bundles, overwrite))
    except OSError as error:
        path = str(into / (error.filename or ""))
        raise Refused(f"cannot write {path!r}: {error.strerror}") from None
    finally:
        os.close(descriptor)


_Plan = list[tuple[Bundle, dict[Entry, str]]]


def _plan(folder: OpenFolder, bundles: Sequence[Bundle], overwrite: bool) -> _Plan:
    """What is not there yet, and where it goes."""
    plan: _Plan = []
    different = []
    for bundle, paths in zip(bundles, arrange(bundles), strict=True):
        missing = {}
        for entry, path in zip(bundle.entries, paths, strict=True):
            assert path
            found = _look(folder, path)
            if found and (entry.is_folder or _is_same(folder, path, found, entry)):
                continue
            missing[entry] = path
            if found:
                different.append(path)
        if missing:
            plan.append((bundle, missing))
    if different and not overwrite:
        more = f" and {counted(len(different) - 1, 'other file')}" if different[1:] else ""
        raise WouldOverwrite(
            f"nothing was downloaded, since that would overwrite {different[0]!r}{more}"
        )
    return plan


def _look(folder: OpenFolder, path: str) -> os.stat_result | None:
    advice = "move that, or download to another folder"
    try:
        found = folder.look(path)
    except NotADirectoryError:
        raise Refused(f"a file or link stands where {path!r} needs a folder: {advice}") from None
    if found and stat.S_ISDIR(found.st_mode) and not path.endswith("/"):
        raise Refused(f"a folder stands where the file {path!r} should go: {advice}")
    return found


def _is_same(folder: OpenFolder, path: str, found: os.stat_result, entry: Entry) -> bool:
    if not stat.S_ISREG(found.st_mode) or found.st_size != entry.size:
        return False
    with folder.open(path) as file:
        return describe(path, file).sha256 == entry.sha256


def _write(transfers: Transfers, folder: OpenFolder, plan: _Plan) -> None:
    read = reader(transfers.download((bundle.id, size_of(bundle.entries)) for bundle, _ in plan))
    for bundle, missing in plan:
        for entry in bundle.entries:
            if entry in missing:
                folder.write(missing[entry], entry, read)
            else:
                skip(entry, read)
