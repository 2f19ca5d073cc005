"""This module words notices as a mail. A job's name is the only text in it that a user chose."""

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from email.charset import QP, Charset
from email.header import Header
from email.message import Message
from email.utils import formatdate

from slacktide._formats.text import printable
from slacktide._formats.units import counted, format_duration
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobNotice

_MOST_LISTED = 100
_VERBS = {JobState.RUNNING: "began"}
_UTF8 = Charset("utf-8")
_UTF8.body_encoding = QP


@dataclass(frozen=True, slots=True)
class Letter:
    """A letter is one message, about one or more of a user's jobs."""

    user: str
    recipients: Sequence[str]
    subject: str
    # With its headers, as sendmail takes it.
    mail: bytes


def compose(notices: Sequence[JobNotice], sender: str, recipients: Sequence[str]) -> Letter:
    subject, lines = _of_one(notices[0]) if len(notices) == 1 else _of_many(notices)
    # EmailMessage would decode a name like =?utf-8?q?=0ABcc:...?= into the header.
    mail = Message()
    is_plain = subject.isascii() and "=?" not in subject
    mail["Subject"] = Header(
        subject, "ascii" if is_plain else _UTF8, header_name="Subject"
    ).encode()
    mail["From"], mail["To"] = sender, ", ".join(recipients)
    mail["Date"] = formatdate(notices[-1].at, localtime=True)
    # The same again if it is sent twice, so that a mail system can drop the copy.
    digest = hashlib.sha256(repr([(n.job, n.state, n.at) for n in notices]).encode()).hexdigest()
    mail["Message-ID"] = f"<{digest[:32]}@{sender.partition('@')[2] or 'slacktide'}>"
    mail["Auto-Submitted"] = "auto-generated"
    mail.set_payload("\n".join([*lines, ""]), _UTF8)
    return Letter(notices[0].user, recipients, subject, mail.as_bytes())


def _of_one(notice: JobNotice) -> tuple[str, list[str]]:
    tasks = ", ".join(f"{count:,} {state}" for state, count in notice.counts.items() if count)
    lines = [
        f"Job {notice.job} {_verb(notice)} at {_moment(notice.at)}.",
        "",
        f"Name:  {printable(notice.name)}",
        f"User:  {printable(notice.user)}",
        f"Queue: {notice.queue}",
        f"Tasks: {tasks or 'none'}",
    ]
    if notice.state.ended and notice.started_at is not None:
        lines.append(f"Time:  {format_duration(notice.at - notice.started_at)}")
    command = "why" if notice.state is JobState.FAILED else "status"
    return f"Slacktide job {_headline(notice)}", [
        *lines,
        "",
        f"See: slacktide {command} {notice.job}",
    ]


def _of_many(notices: Sequence[JobNotice]) -> tuple[str, list[str]]:
    tally = ", ".join(f"{count:,} {verb}" for verb, count in Counter(map(_verb, notices)).items())
    failed_first = sorted(notices, key=lambda notice: notice.state is not JobState.FAILED)
    lines = [f"Job {_headline(notice)}" for notice in failed_first[:_MOST_LISTED]]
    if len(notices) > _MOST_LISTED:
        lines.append(f"And {len(notices) - _MOST_LISTED:,} more.")
    jobs = counted(len({notice.job for notice in notices}), "job")
    return f"Slacktide, {jobs}: {tally}", [*lines, "", "See: slacktide jobs"]


def _headline(notice: JobNotice) -> str:
    return f"{notice.job} {_verb(notice)}" + (f": {printable(notice.name)}" if notice.name else "")


def _verb(notice: JobNotice) -> str:
    return _VERBS.get(notice.state, notice.state.value)


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))
