"""This module runs the operator's notifier for one message, and ends it if it hangs."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import astuple
from typing import IO

import structlog

from slacktide._formats.text import printable
from slacktide_rm.config.notify import MailServer, Notifier
from slacktide_rm.notices.letters import Letter

PATIENCE_SECONDS = 30.0

log = structlog.get_logger()


async def deliver(notifier: Notifier, letter: Letter, seconds: float = PATIENCE_SECONDS) -> bool:
    """Whether the notifier took it. The log says why not."""
    try:
        code, said = await _run(notifier, letter, seconds)
    except OSError as error:
        code, said = 1, str(error)
    if code != 0:
        cause = f"no answer in {seconds:g} s" if code is None else said or f"exit code {code}"
        log.warning("a message was not sent", user=letter.user, cause=cause)
    else:
        to = ",".join(letter.recipients)
        log.info("message sent", user=letter.user, to=to, said=said or None)
    return code == 0


async def _run(notifier: Notifier, letter: Letter, seconds: float) -> tuple[int | None, str]:
    # Unlike pipes, files never make the server wait.
    with tempfile.TemporaryFile() as errors:
        process, code = _start(notifier, letter, errors), None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = await asyncio.to_thread(process.wait, seconds)
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        errors.seek(max(errors.seek(0, os.SEEK_END) - 300, 0))
        return code, printable(errors.read(300).decode(errors="replace").strip())


def _start(notifier: Notifier, letter: Letter, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
    command = notifier.via
    if isinstance(command, MailServer):
        order = json.dumps([astuple(command), notifier.sender, letter.recipients])
        command = [sys.executable, "-P", "-m", "slacktide_rm.notices.smtp", order]
    variables = {
        "SLACKTIDE_NOTIFY_USER": letter.user,
        "SLACKTIDE_NOTIFY_TO": ",".join(letter.recipients),
        "SLACKTIDE_NOTIFY_SUBJECT": letter.subject,
    }
    with tempfile.TemporaryFile() as mail:
        mail.write(letter.mail)
        mail.seek(0)
        # This is a vfork, which is safe beside gRPC's threads.
        return subprocess.Popen(
            command,
            stdin=mail,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | variables,
            start_new_session=True,
        )
