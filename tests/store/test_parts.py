"""What the journal, its copies and the store's folder make of parts, with no server."""

import contextlib
import os
import sqlite3

import pytest

from slacktide._formats.blobs import StoreFailed, sealed_size
from slacktide._formats.bundles import CHUNK_BYTES, Entry
from slacktide._host.blob_folder import BlobFolder
from slacktide.errors import NotFound
from slacktide_rm.config import ServerConfig
from slacktide_rm.journal import Journal, copying
from slacktide_rm.journal.files import ABANDONED_SECONDS, Origin
from slacktide_rm.journal.sqlite import Sqlite
from slacktide_rm.runtime import Runtime
from slacktide_rm.store.keys import BlobKind, Key
from slacktide_rm.store.part_folder import PartFolder, parts_location, parts_secret


def begin(journal, name, size):
    return journal.files.begin(Origin("ana"), [Entry(name, size, sha256="0" * 64)], "", 0)[0]


def two_parts(journal):
    bundle, size = begin(journal, "large", 2 * CHUNK_BYTES), sealed_size(CHUNK_BYTES)
    return [Key(BlobKind.PART, bundle, start, 0, size, "0" * 16) for start in (0, CHUNK_BYTES)]


@pytest.fixture
def stored(tmp_path):
    """A journal with two parts in the store beside it."""
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        incarnation, secret = journal.begin_epoch()[0], parts_secret(journal.authority(bytes))
        folder = PartFolder(parts_location(None, tmp_path, incarnation), secret)
        for key in two_parts(journal):
            folder.put(key, bytes(CHUNK_BYTES))
            journal.files.append_part(key, 0)
    return tmp_path / "journal"


def restore(backup):
    (new := backup.with_name("new")).mkdir()
    copying.restore(backup, new / "journal", ServerConfig(), 0)


def test_the_files_of_one_stage_outlast_the_slow_upload_of_anothers(location):
    with contextlib.closing(Journal(location)) as journal:
        first = begin(journal, "empty", 0)
        for number, key in enumerate(two_parts(journal), 1):
            journal.files.append_part(key, now := 0.9 * number * ABANDONED_SECONDS)
            journal.files.discard_unneeded(now)
        journal.files.claim("ana", [first, key.job], now)
        journal.files.discard_unneeded(now + 2 * ABANDONED_SECONDS)
        with pytest.raises(NotFound):
            journal.files.claim("ana", [first], now)


def test_files_in_the_store_do_not_shrink_the_default_quota_at_a_restart(stored, monkeypatch):
    monkeypatch.setattr(Sqlite, "capacity_bytes", lambda _: 2**30 - 2 * CHUNK_BYTES)
    with contextlib.closing(Journal(stored)) as journal:
        Runtime(journal, ServerConfig()).close()
        assert journal.holdings.quota_bytes == 192 * 2**20


def test_a_part_that_is_damaged_in_a_backup_is_not_restored(stored, tmp_path):
    copying.back_up(stored, backup := tmp_path / "backup")
    with contextlib.closing(sqlite3.connect(backup)) as database, database:
        database.execute(
            "UPDATE bundle_parts SET backed_up = zeroblob(length(backed_up)) WHERE start"
        )
    restore(backup)
    assert len(list(tmp_path.glob("new/**/part-*"))) == 1


def test_a_restore_that_fills_the_store_leaves_no_part_behind(stored, tmp_path, monkeypatch):
    def fill_up(folder, key, sealed, put=PartFolder.put_sealed):
        put(folder, key, sealed)
        if key.attempt:
            raise StoreFailed("full")

    copying.back_up(stored, backup := tmp_path / "backup")
    monkeypatch.setattr(PartFolder, "put_sealed", fill_up)
    with pytest.raises(StoreFailed):
        restore(backup)
    assert not list(tmp_path.glob("new/**/part-*"))


def test_a_blob_that_is_deleted_during_a_listing_hides_no_other(tmp_path, monkeypatch):
    for name in ("gone", "kept"):
        (tmp_path / name).touch()
    listing = list(os.scandir(tmp_path))
    (tmp_path / "gone").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: listing)
        assert BlobFolder(str(tmp_path)).sizes() == {"kept": 0}
