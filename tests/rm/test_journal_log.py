"""What SQLite's write-ahead log holds once it has been tidied."""

import contextlib
import shutil

import pytest

from slacktide_rm.journal import Journal, Reader, sqlite


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_EMPTY_LOG_EVERY_SECONDS", 0)
    with contextlib.closing(Journal(tmp_path / "journal")) as opened:
        yield opened


def log_of(journal):
    return journal.location.with_name("journal-wal")


def add_tokens(journal, *digests):
    for digest in digests:
        journal.swap_tokens({digest: b"record"}, [])


def test_commits_after_a_tidying_do_not_make_the_log_longer(journal):
    add_tokens(journal, b"a", b"b", b"c")
    journal.tidy()
    size = log_of(journal).stat().st_size
    add_tokens(journal, b"d", b"e", b"f")
    assert log_of(journal).stat().st_size == size


def test_a_tidied_log_holds_nothing_of_what_was_written(journal):
    for secret in (b"first secret", b"second secret"):
        add_tokens(journal, secret)
        assert secret in log_of(journal).read_bytes()
        journal.tidy()
        assert not any(log_of(journal).read_bytes())


def test_an_idle_journal_leaves_its_log_alone(journal):
    add_tokens(journal, b"a")
    journal.tidy()
    before = log_of(journal).stat()
    journal.tidy()
    after = log_of(journal).stat()
    assert (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)


def test_a_log_that_is_being_read_keeps_its_commits(journal):
    with Reader(journal.location) as reader:
        add_tokens(journal, b"a")
        with reader.one_moment():
            reader.tokens()
            add_tokens(journal, b"b")
            before = log_of(journal).read_bytes()
            journal.tidy()
        assert log_of(journal).read_bytes() == before
        assert reader.tokens().keys() == {b"a", b"b"}


@pytest.mark.parametrize("later", [(), (b"c", b"d")])
def test_a_crash_after_a_tidying_loses_no_commit(journal, tmp_path, later):
    add_tokens(journal, b"a", b"b")
    journal.tidy()
    add_tokens(journal, *later)
    (crashed := tmp_path / "crashed").mkdir()
    for file in (journal.location, log_of(journal)):
        shutil.copy(file, crashed)
    with contextlib.closing(Journal(crashed / "journal")) as reopened:
        add_tokens(reopened, b"e")
        with Reader(reopened.location) as reader:
            assert reader.tokens().keys() == {b"a", b"b", *later, b"e"}
