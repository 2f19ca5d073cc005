"""Who may get a message, how often, and how much may wait."""

import asyncio
from contextlib import closing

import psutil
import pytest

from slacktide.errors import InvalidInput
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobNotice
from slacktide_rm.config.server import from_table
from slacktide_rm.journal import Journal, Reader, outbox
from slacktide_rm.notices import delivery, letters
from slacktide_rm.notices.pace import MessagePace
from tests.harness import eventually


def notifier(**keys):
    return from_table({"notify": keys}, "slacktide.toml").notifier


def notice(job, user="ana"):
    return JobNotice(job, user, "fold", "long", JobState.FAILED, float(job), None, {}, ())


@pytest.mark.parametrize(
    "address",
    [
        "eve@evil.example",
        "eve@sub.lab.example",
        "eve@evil.example@lab.example",
        "eve%evil.example@lab.example",
        "evil.example!eve@lab.example",
        "-oQ/tmp@lab.example",
        "|sh@lab.example",
        "bo@lab.example\nBcc: eve@evil.example",
        "bo@lab.example\n",
    ],
)
def test_an_allowed_domain_leads_nowhere_else(address):
    rules = notifier(command=["true"], domain="lab.example", allow=["@Lab.example"])
    assert rules.recipients("ana", [address, "bo"]) == ["ana@lab.example", "bo@lab.example"]


def test_by_default_users_reach_only_themselves():
    rules = notifier(command=["true"], domain="lab.example", addresses={"bo": "b@uni.example"})
    assert rules.recipients("ana", ["bo", "b@uni.example", "root"]) == ["ana@lab.example"]
    assert rules.recipients("bo", ["bo"]) == rules.recipients("bo", []) == ["b@uni.example"]


def test_a_mail_server_elsewhere_is_reached_over_tls_and_a_password_never_without():
    assert notifier(smtp="mail.example:587").via.encryption == "starttls"
    with pytest.raises(InvalidInput, match="in the clear"):
        notifier(smtp="mail.example:25", encryption="none", login="a", password_file="b")
    with pytest.raises(InvalidInput, match="either smtp or command"):
        notifier(domain="lab.example")


def test_a_user_gets_a_burst_and_then_a_message_a_minute_whatever_the_addresses():
    pace, sent = MessagePace(), 0
    for now in range(1000, 1601):
        if pace.allowance(mailbox := outbox.Mailbox("ana", b"%d" % now), now):
            pace.note(mailbox, now, sent=True)
            sent += 1
    assert sent == 20
    assert pace.allowance(outbox.Mailbox("bo", b""), 1600) == 10


def test_a_failed_message_is_tried_again_ever_more_slowly():
    pace, mailbox, tries = MessagePace(), outbox.Mailbox("ana", b""), []
    for now in range(100):
        if pace.allowance(mailbox, now):
            pace.note(mailbox, now, sent=False)
            tries.append(now)
    assert tries == [0, 2, 6, 14, 30, 62]


def test_one_users_backlog_pushes_out_only_their_own_oldest(tmp_path):
    with closing(Journal(tmp_path / "journal")) as journal:
        journal.begin_epoch()
        journal.commit(outbox.adding([notice(1, "cy"), notice(2, "bo"), *map(notice, (3, 4, 5))]))
        with Reader(journal.location) as reader:
            assert sorted(n.job for n in outbox.surplus(reader, before=2, per_user=2)) == [1, 3]


def test_a_command_that_fails_or_hangs_has_sent_nothing_and_is_ended():
    letter = letters.compose([notice(1)], "slacktide", ["ana"])
    before = set(psutil.Process().children())
    for command, seconds in (["false"], 60), (["/absent"], 60), (["sleep", "600"], 0.1):
        assert not asyncio.run(delivery.deliver(notifier(command=command), letter, seconds))
    eventually(
        lambda: all(p.status() == "zombie" for p in set(psutil.Process().children()) - before)
    )
