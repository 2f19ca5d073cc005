"""This module empties the outbox, one message at a time, beside all else that the server does."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from slacktide_jobmanager.records import JobNotice
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.journal import JournalError, outbox
from slacktide_rm.notices import delivery, letters
from slacktide_rm.notices.pace import MessagePace
from slacktide_rm.runtime import Runtime

MAX_NOTICES_PER_USER = 10_000
KEPT_SECONDS = 3 * 86400.0
_ROUND_SECONDS = 1.0
_PAUSE_AFTER_FAILURE_SECONDS = 10.0
_TRIM_EVERY_SECONDS = 60.0

log = structlog.get_logger()


class NoticeSender:
    """The sender listens to the runtime's steps, so that an empty outbox costs nothing."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pace = MessagePace()
        self._notifier = runtime.config.notifier
        self._news = asyncio.Event()
        self._trim_at = 0.0
        # Nothing more is sent until these have left the outbox, or a full disk would repeat them.
        self._done: Sequence[JobNotice] = ()

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        return self._news.set if instructions.changes.jobs.notices else lambda: None

    def reset(self) -> None:
        self._news.set()

    async def send_for_ever(self) -> None:
        while True:
            self._news.clear()
            try:
                if not await self._round():
                    await self._news.wait()
                    continue
            except JournalError as error:
                log.error("messages wait for the journal", cause=str(error))
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            except Exception as error:
                # A message is not worth the server.
                log.error("sending messages failed", exc_info=error)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            await asyncio.sleep(_ROUND_SECONDS)

    async def _round(self) -> bool:
        """Each mailbox gets at most one message. Returns whether any had notices."""
        runtime = self._runtime
        await self._remove(self._done)
        mailboxes = await runtime.read(outbox.mailboxes)
        if runtime.config.notifier != self._notifier:
            # The operator may have mended it.
            self._notifier, self._pace = runtime.config.notifier, MessagePace()
        self._pace.keep_only(set(mailboxes))
        for mailbox in mailboxes:
            if runtime.now() >= self._trim_at:
                await self._trim()
            if self._notifier and (allowance := self._pace.allowance(mailbox, runtime.now())):
                await self._serve(mailbox, allowance)
        return bool(mailboxes)

    async def _serve(self, mailbox: outbox.Mailbox, allowance: int) -> None:
        runtime, notifier = self._runtime, self._notifier
        read = partial(outbox.waiting, mailbox=mailbox, most=MAX_NOTICES_PER_USER)
        if not (notifier and (notices := await runtime.read(read))):
            return
        # Each has its own message, unless there are too many for that.
        notices = notices if len(notices) > allowance else notices[:1]
        # The rules may have changed since the submit.
        if recipients := notifier.recipients(mailbox.user, notices[0].to):
            letter = letters.compose(notices, notifier.sender, recipients)
            sent = await delivery.deliver(notifier, letter)
            self._pace.note(mailbox, runtime.now(), sent=sent)
            if not sent:
                return
        await self._remove(notices)

    async def _trim(self) -> None:
        now = self._runtime.now()
        self._trim_at = now + _TRIM_EVERY_SECONDS
        read = partial(outbox.surplus, before=now - KEPT_SECONDS, per_user=MAX_NOTICES_PER_USER)
        if notices := await self._runtime.read(read):
            log.warning("giving up on messages that could not be sent", notices=len(notices))
            await self._remove(notices)

    async def _remove(self, notices: Sequence[JobNotice]) -> None:
        if notices:
            self._done = notices
            await self._runtime.write(lambda journal: journal.commit(outbox.removing(notices)))
            self._done = ()
