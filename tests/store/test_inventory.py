"""Which blobs the store keeps, and when it is full."""

import itertools

import pytest

from slacktide._formats.bundles import NoStorage
from slacktide_rm.store.inventory import LEAST_LOG_BYTES, Inventory, StoredBlob
from slacktide_rm.store.keys import BlobKind, Key, parse_key, sign, signed_words

_times = itertools.count()


def add(inventory, kind=BlobKind.CHECKPOINT, attempt=1, size=10, user="ann", whole=True):
    inventory.add(
        blob := StoredBlob(Key(kind, 1, attempt, next(_times), size, "0" * 16), user, whole)
    )
    return blob


def test_a_key_is_read_back_and_no_other_name_is_one():
    key = Key(BlobKind.LOG, 3, 2**63, 17, 5, "0123456789abcdef")
    assert parse_key(str(key)) == key
    for name in ("", "README", f"../{key}", f"{key}\n", f"{key}/x"):
        assert parse_key(name) is None


def test_only_an_unchanged_note_counts_as_signed():
    note = sign(b"secret", "get", 5)
    assert signed_words(b"secret", note) == ["get", "5"]
    for other in (note.replace("get", "put"), note[:-1], sign(b"other", "get", 5), "", "é:é"):
        assert signed_words(b"secret", other) is None


def test_one_user_gets_half_of_the_quota_and_room_is_free_only_once_the_file_has_gone():
    inventory = Inventory()
    blob = add(inventory, size=45, whole=False)
    with pytest.raises(NoStorage, match=r"ann has 45.* half of the `checkpoint_quota`"):
        inventory.check_checkpoint_fits("ann", 6, 100)
    inventory.check_checkpoint_fits("bob", 50, 100)
    add(inventory, size=50, user="bob")
    inventory.drop(blob)
    with pytest.raises(NoStorage, match="it holds 95"):
        inventory.check_checkpoint_fits("cy", 6, 100)
    inventory.deleted(blob)
    inventory.check_checkpoint_fits("ann", 50, 100)


def test_the_oldest_logs_of_the_user_with_the_most_go_first():
    inventory = Inventory()
    add(inventory, BlobKind.LOG, attempt=1, user="bob")
    for attempt in range(2, 12):
        add(inventory, BlobKind.LOG, attempt=attempt)
    inventory.trim_logs(4 * LEAST_LOG_BYTES)
    assert list(inventory.logs) == [1, 9, 10, 11]


def test_a_checkpoint_outlives_its_attempt_only_if_a_record_names_it():
    inventory = Inventory()
    named, other, half = add(inventory), add(inventory), add(inventory, whole=False)
    assert set(inventory.unused_checkpoints({str(named.key)}, live=())) == {other, half}


def test_a_half_written_checkpoint_never_pushes_out_a_whole_one():
    inventory = Inventory()
    replaced, named = add(inventory), add(inventory)
    # The report of any of these may still come.
    for _ in range(3):
        add(inventory)
    given_up = add(inventory, whole=False)
    add(inventory, whole=False)
    unused = inventory.unused_checkpoints({str(named.key)}, live={1})
    assert set(unused) == {replaced, given_up}
