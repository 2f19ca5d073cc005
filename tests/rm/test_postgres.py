"""What only a shared journal has: the lease, the epoch's fence, and a URL with a password."""

import contextlib
import socket

import pytest

from slacktide.errors import InvalidInput, SlacktideError
from slacktide_rm.config.journal_url import parse_journal_url
from slacktide_rm.journal import (
    Journal,
    JournalAway,
    JournalError,
    Reader,
    outbox,
    past_use,
    schema,
    used_cores,
)
from slacktide_scheduler.granted.past_use import Use
from tests import ports
from tests.harness import eventually
from tests.postgres import PASSWORD

WRITE = [("INSERT INTO tokens VALUES (?, '')", [(b"written",)])]


class Site:
    def __init__(self, postgres, url, stack):
        from slacktide_rm.journal.lease import LeaderLease

        self._postgres, self._stack, self.url = postgres, stack, parse_journal_url(url)
        Journal(self.url).close()
        self.a, self.b = (self.closing(LeaderLease(self.url, name, f"{name}:1")) for name in "ab")

    def closing(self, thing):
        return self._stack.enter_context(contextlib.closing(thing))

    def lead(self, lease):
        def take():
            with contextlib.suppress(JournalError):
                return lease.take()

        return self.closing(Journal(self.url, elected=eventually(take)))

    def sql(self, statement):
        return self._postgres.as_admin(statement, self.url.secret)

    def lease_ends_in(self, interval):
        self.sql(f"UPDATE lease SET ends_at = now() + interval '{interval}'")


@pytest.fixture
def site(postgres, url, monkeypatch):
    """Its leases end only when a test says so, and outwait a database that is slow to answer."""
    from slacktide_rm.journal import lease

    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 60)
    for name in ("_END", "_TAKE", "_EVICT"):
        monkeypatch.setattr(lease, name, getattr(lease, name).replace(f"{lease.SECONDS} s", "1 h"))
    with contextlib.ExitStack() as stack:
        yield Site(postgres, url, stack)


@pytest.mark.parametrize("interval", ["-1 s", "3 hours"], ids=["ran out", "clock set back"])
def test_a_leader_whose_lease_was_taken_can_neither_write_nor_renew(site, interval):
    old = site.lead(site.a)
    assert site.a.renew()
    assert site.b.take() is None
    site.lease_ends_in(interval)

    new = site.lead(site.b)

    for write in (lambda: old.commit(WRITE), lambda: old.commit([]), lambda: old.files.sweep(0)):
        with pytest.raises(JournalAway, match="another server has taken over"):
            write()
    assert not site.a.renew()
    assert site.b.renew()
    site.a.resign()
    assert site.a.take() is None
    new.commit(WRITE)


def test_a_leader_that_resigns_is_replaced_at_the_first_try(site):
    epoch = site.a.take()
    site.a.resign()
    assert site.b.take() == epoch + 1
    assert site.b.addresses == ["a:1", "b:1"]


@pytest.mark.parametrize("also_locked", ["tokens", "lease"])
def test_a_leader_that_stops_in_a_transaction_loses_its_locks_and_its_writes(site, also_locked):
    old = site.lead(site.a)
    site.lease_ends_in("-1 s")
    stalled = old.transaction()
    stalled.__enter__()
    old._database.apply(WRITE)
    old._database.execute(f"DELETE FROM {also_locked} WHERE {also_locked == 'lease'}")

    site.lead(site.b)

    with pytest.raises(JournalAway):
        stalled.__exit__(None, None, None)
    assert site.sql("SELECT * FROM tokens") == []


def test_a_standby_leaves_the_transaction_of_a_live_leader_alone(site):
    leader = site.lead(site.a)
    with leader.transaction():
        assert site.a.renew()
        assert site.b.take() is None
        leader._database.apply(WRITE)
    assert len(site.sql("SELECT * FROM tokens")) == 1


def test_commits_are_synchronous_whatever_the_url_says(url):
    lax = parse_journal_url(f"{url}?options=-c%20synchronous_commit%3Doff")
    with contextlib.closing(Journal(lax)) as journal:
        assert journal._database.execute("SHOW synchronous_commit").fetchone() == ("on",)


def test_a_read_on_the_event_loop_gives_up_and_a_later_one_works(site):
    def connect():
        with contextlib.suppress(JournalAway):
            return Reader(site.url, on_loop=True)

    # Even its first statements are given only a second.
    with eventually(connect) as reader:
        with pytest.raises(JournalAway, match="no answer in 1 s"), reader.one_moment():
            reader.database.execute("SELECT pg_sleep(30)")

        def read():
            with contextlib.suppress(JournalAway), reader.one_moment():
                return reader.tokens() == {}

        eventually(read)


def test_a_silent_host_is_not_waited_for_again_once_another_has_answered(url):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        both = url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        Journal(parse_journal_url(both)).close()

        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_the_failure_of_every_host_is_told_and_a_refused_password_is_not_waited_out(postgres, url):
    from slacktide_rm.journal.postgres import is_away

    with ports.reserve("127.0.0.1") as closed:
        hosts = f"{postgres.port},127.0.0.1:{closed.getsockname()[1]}"
        both = url.replace(f":{postgres.port}/", f":{hosts}/").replace(PASSWORD, "wrong")
        with pytest.raises(JournalAway, match=r"password authentication failed.*refused"):
            Journal(parse_journal_url(both))
        assert not is_away(parse_journal_url(both))


def test_a_url_with_more_ports_than_hosts_is_not_waited_out(postgres):
    from slacktide_rm.journal.postgres import is_away

    url = f"postgresql://127.0.0.1/journal?port={postgres.port},{postgres.port}"
    assert not is_away(parse_journal_url(url))


def test_past_use_is_read_from_a_users_figure_or_else_from_the_slots(site):
    journal = site.lead(site.a)
    slots = [(60, 1_800_000_000, user, "short", 5.0) for user in ("ann", "bo")]
    journal.commit([("INSERT INTO usage VALUES (?, ?, ?, ?, ?)", slots)])
    for core_seconds in (7.0, 9.0):
        journal.commit(past_use.saving([Use("ann", core_seconds, 1_800_000_100)]))
    assert journal.load(0).past_use == [("ann", 9, 1_800_000_100), ("bo", 5, 1_800_000_030)]


def test_a_leader_migrates_an_older_format(site):
    added = ", ".join(set(schema.tables()) - set(schema.tables(1)))
    site.sql(f"DROP TABLE {added}; UPDATE format SET version = 1")
    site.lead(site.a).begin_epoch()
    with Reader(site.url) as reader, reader.one_moment():
        assert reader.database.version() == schema.VERSION
        assert list(used_cores.samples(reader)) == outbox.mailboxes(reader) == []


def test_a_newer_format_is_refused(site):
    site.sql("UPDATE format SET version = 99")
    with pytest.raises(JournalError, match="from a newer release"):
        Journal(site.url)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (PASSWORD, f"{PASSWORD}x"),
        (PASSWORD, f"x@{PASSWORD}"),
        (PASSWORD, f"1/{PASSWORD}"),
        (PASSWORD, f"1?{PASSWORD}"),
        (PASSWORD, f"%zz{PASSWORD}"),
        (PASSWORD, f"%ff{PASSWORD}"),
        (PASSWORD, f"a b#{PASSWORD}"),
        (f"{PASSWORD}@", PASSWORD),
        ("/journal", f"/journal?{PASSWORD}"),
        ("/journal", f"/none?password={PASSWORD}&application_name="),
        ("/journal", f"/journal&password={PASSWORD}"),
        ("postgresql://", "mysql://"),
    ],
)
def test_no_error_quotes_the_password(url, right, wrong):
    with pytest.raises(SlacktideError) as failure:
        Journal(parse_journal_url(url.replace(right, wrong)))
    assert PASSWORD not in str(failure.value)


def test_a_url_is_shown_without_its_secrets_and_a_path_is_no_url():
    url = parse_journal_url(f" Postgres://me:{PASSWORD}@a:5432,[::1]/jobs?sslpassword={PASSWORD}")
    assert str(url) == "postgresql://a:5432,[::1]/jobs"
    assert PASSWORD not in repr(url)
    with pytest.raises(InvalidInput, match="leave the key out, for SQLite"):
        parse_journal_url("/var/lib/journal.sqlite3")
