"""This module takes the store's contents along when a journal is backed up, restored or moved."""

import contextlib
import shutil
from pathlib import Path

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._host.blob_folder import BlobFolder
from slacktide_rm.journal.database import Database, Location
from slacktide_rm.journal.files import ADD_CHUNK, ADD_PART, chunk_rows
from slacktide_rm.journal.schema import tables
from slacktide_rm.store.keys import Key, parse_key
from slacktide_rm.store.part_folder import (
    PartFolder,
    cluster_folder,
    parts_location,
    parts_secret,
    unsealed,
)

PARTS_TABLE = "bundle_parts"


def copy_parts(
    source: Database,
    origin: Location,
    copy: Database,
    destination: Location | None,
    checkpoint_store: str | None,
) -> list[Key]:
    """The other tables must have been copied. With no `destination`, the copy is a backup.

    A backup holds the parts itself. A journal gets them in its store, or as chunks if it has none.
    Returns the keys of those that are gone or damaged. The copy still names them.
    """
    listing = f"SELECT key FROM {PARTS_TABLE} JOIN bundles ON id = bundle"
    names = source.execute(listing).fetchall() if PARTS_TABLE in tables(source.version()) else []
    if not names:
        return []
    # The setting may be new, so the parts may still be in the state folder.
    sources = [_folder(source, origin, store) for store in {checkpoint_store, None}]
    target = _folder(copy, destination, checkpoint_store) if destination else None
    lost, secret = [], _secret(source)
    with contextlib.ExitStack() as on_failure:
        for key in filter(None, (parse_key(name) for (name,) in names)):
            sealed = None
            if not (target and target.has(key)):
                if not (sealed := _sealed(source, sources, secret, key)):
                    lost.append(key)
                elif target:
                    # No server would ever look in the folder of a journal that was not made.
                    on_failure.callback(_delete_if_possible, target, key)
                    target.put_sealed(key, sealed)
                elif destination:
                    data = unsealed(secret, key, sealed)
                    copy.apply([(ADD_CHUNK, chunk_rows(key.job, key.attempt, data))])
                    continue
            copy.execute(
                ADD_PART, (key.job, key.attempt, str(key), None if destination else sealed)
            )
        on_failure.pop_all()
    return lost


def copy_logs_and_checkpoints(
    source: Database, old_state: Path, new_state: Path, checkpoint_store: str | None
) -> None:
    """They go from the old state folder to the store. Any that the store has already stay."""
    [(incarnation,)] = source.execute("SELECT incarnation FROM cluster")
    old = BlobFolder(cluster_folder(None, old_state, incarnation))
    new = BlobFolder(cluster_folder(checkpoint_store, new_state, incarnation))
    present = new.sizes() if (found := old.sizes()) else {}
    for name, size in found.items():
        if (key := parse_key(name)) and key.size == size != present.get(name):
            new.delete(name)
            new.create(name, sync=True)
            with old.reading(name, size) as blob, new.writing(name, sync=True) as copy:
                shutil.copyfileobj(blob, copy)


def _sealed(
    source: Database, folders: list[PartFolder | None], secret: bytes, key: Key
) -> bytes | None:
    """None if it is gone or damaged."""
    [(backed_up,)] = source.execute(
        f"SELECT backed_up FROM {PARTS_TABLE} WHERE bundle = ? AND start = ?",
        (key.job, key.attempt),
    )
    for read in [lambda _: bytes(backed_up)] if backed_up else [f.sealed for f in folders if f]:
        with contextlib.suppress(BlobLost):
            unsealed(secret, key, sealed := read(key))
            return sealed
    return None


def _delete_if_possible(folder: PartFolder, key: Key) -> None:
    with contextlib.suppress(StoreFailed):
        folder.delete(str(key))


def _folder(journal: Database, at: Location, checkpoint_store: str | None) -> PartFolder | None:
    if not (checkpoint_store or isinstance(at, Path)):
        return None
    [(incarnation,)] = journal.execute("SELECT incarnation FROM cluster")
    state = at.parent if isinstance(at, Path) else Path()
    return PartFolder(parts_location(checkpoint_store, state, incarnation), _secret(journal))


def _secret(journal: Database) -> bytes:
    [(authority,)] = journal.execute("SELECT pem FROM authority")
    return parts_secret(bytes(authority))
