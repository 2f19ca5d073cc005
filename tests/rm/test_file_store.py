"""The journal's bundles."""

import contextlib
import math
import shutil

import pytest
from msgspec.msgpack import encode

from slacktide._formats.bundles import CHUNK_BYTES, Entry, NoStorage
from slacktide.errors import InvalidInput, NotFound, Refused
from slacktide.spec import TaskState
from slacktide_jobmanager.records import Attempt, Task
from slacktide_rm.journal import Journal, Reader
from slacktide_rm.journal import files as store
from slacktide_rm.journal.files import ABANDONED_SECONDS, Origin
from slacktide_rm.journal.holdings import default_quota

ANA = Origin("ana")


@pytest.fixture
def journal(location):
    with contextlib.closing(Journal(location)) as journal:
        journal.commit([("INSERT INTO jobs VALUES (1, 'ana', NULL, 'running', NULL, '')", [()])])
        yield journal


@pytest.fixture
def files(journal):
    with Reader(journal.location) as reader:
        yield reader.files


def begin(journal, origin, size, name="f", now=0):
    return journal.files.begin(origin, [Entry(name, size, sha256="0" * 64)], "", now)


def upload(journal, origin, name="f", now=0):
    bundle, _ = begin(journal, origin, 1, name, now)
    journal.files.append(bundle, 0, b"x", now)
    return bundle


def sweep(journal, now):
    """Returns the bundles that have any chunk left."""
    while journal.files.sweep(now):
        pass
    with Reader(journal.location) as reader:
        return {bundle for (bundle,) in reader.database.execute("SELECT bundle FROM bundle_chunks")}


def test_a_repeated_chunk_is_harmless_and_a_wrong_one_is_refused(journal, files):
    bundle, _ = begin(journal, ANA, CHUNK_BYTES + 2)
    for _ in range(2):
        journal.files.append(bundle, 0, bytes(CHUNK_BYTES), 0)
    for offset, data in ((CHUNK_BYTES + 1, b"xy"), (CHUNK_BYTES, b"x"), (CHUNK_BYTES, b"xyz")):
        with pytest.raises(InvalidInput):
            journal.files.append(bundle, offset, data, 0)
    journal.files.append(bundle, CHUNK_BYTES, b"xy", 0)
    assert list(files.chunks(bundle, 0)) == [bytes(CHUNK_BYTES), b"xy"]


def test_the_same_files_are_stored_once_for_each_user(journal):
    bundle = upload(journal, ANA)
    assert begin(journal, ANA, 1) == (bundle, True)
    assert begin(journal, Origin("bo"), 1) == (bundle + 1, False)


def test_abandoned_uploads_go_and_those_of_a_job_go_with_it(journal):
    upload(journal, ANA, "unused")
    unfinished, _ = begin(journal, Origin("ana", 1, 0, 2, 8), CHUNK_BYTES + 1)
    journal.files.append(unfinished, 0, bytes(CHUNK_BYTES), 0)
    used, claimed = upload(journal, ANA, "used"), upload(journal, ANA, "claimed")
    collected = upload(journal, Origin("ana", 1, 0, 1, 7))
    journal.commit([("INSERT INTO bundle_uses VALUES (?, 1)", [(used,)])])

    assert len(sweep(journal, ABANDONED_SECONDS)) == 5
    journal.files.claim("ana", [claimed], ABANDONED_SECONDS)
    assert sweep(journal, ABANDONED_SECONDS + 1) == {used, claimed, collected}
    journal.commit([("DELETE FROM jobs", [()])])
    assert sweep(journal, 3 * ABANDONED_SECONDS) == set()


@pytest.mark.parametrize(
    ("state", "attempt", "counts"),
    [("succeeded", 7, True), ("failed", 7, True), ("succeeded", 8, False), ("running", 7, False)],
)
def test_only_the_attempt_that_ended_its_task_counts(journal, files, state, attempt, counts):
    bundle = upload(journal, Origin("ana", 1, 0, 1, 7))
    task = Task(1, 0, 1, TaskState(state), [], attempt=Attempt(attempt, "n1", 1000, 0, 0.0))
    journal.commit([("INSERT INTO tasks VALUES (1, 0, 1, ?, 1, ?)", [(state, encode(task))])])
    assert files.collected(1, (0, 0), 0, 10) == [(0, 1, bundle if counts else None)]


def test_a_jobs_files_are_bounded_and_a_new_attempt_frees_the_old_ones_share(
    journal, files, monkeypatch
):
    monkeypatch.setattr(store, "MAX_COLLECTED_ENTRIES", 3)
    first, *_ = (begin(journal, Origin("ana", 1, 0, n, n), 1)[0] for n in range(3))
    with pytest.raises(Refused, match="limit of 3 files"):
        begin(journal, Origin("ana", 1, 0, 99, 99), 1)
    begin(journal, Origin("ana", 1, 0, 0, 100), 1)
    with pytest.raises(NotFound):
        files.find(first)


def test_a_quota_spans_sent_and_collected_files_and_outlasts_a_restart(journal):
    begin(journal, ANA, 40_000)
    begin(journal, Origin("ana", 1, 0, 1, 7), 40_000)
    with contextlib.closing(Journal(journal.location)) as reopened:
        reopened.holdings.set_quota(100_000)
        with pytest.raises(NoStorage, match="quota"):
            begin(reopened, ANA, 40_000, "more")
        begin(reopened, Origin("bo"), 40_000)
        # A new attempt's files take the place of the old one's.
        begin(reopened, Origin("ana", 1, 0, 1, 8), 40_000)
        assert reopened.holdings.of("ana") == journal.holdings.of("ana")


def test_an_upload_that_no_job_took_up_gives_way_to_a_later_one(journal, files):
    journal.holdings.set_quota(100_000)
    used, unused = (begin(journal, ANA, 40_000, name)[0] for name in ("used", "unused"))
    journal.commit([("INSERT INTO bundle_uses VALUES (?, 1)", [(used,)])])
    begin(journal, ANA, 40_000, "later", now=61)
    assert files.find(used)
    with pytest.raises(NotFound):
        files.find(unused)


def test_half_an_upload_is_not_kept_while_its_task_waits_for_room(journal):
    origin = Origin("ana", 1, 0, 1, 7)
    journal.files.append(begin(journal, origin, CHUNK_BYTES + 1)[0], 0, bytes(CHUNK_BYTES), 0)
    with pytest.raises(NoStorage):
        journal.files.make_room(origin, 2**60, 0)
    assert (sweep(journal, 0), journal.holdings.of("ana")) == (set(), 0)


def test_the_default_quota_leaves_most_of_a_small_disk_to_others():
    assert default_quota(2**30) == 192 * 2**20
    assert default_quota(math.inf) == 20 * 2**30


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_files_leave_the_last_of_the_disk_to_the_jobs_records(journal, monkeypatch):
    monkeypatch.setattr(store, "SPARE_DISK_BYTES", shutil.disk_usage(journal.location).total)
    with pytest.raises(NoStorage, match="disk is too full"):
        begin(journal, ANA, 1)
