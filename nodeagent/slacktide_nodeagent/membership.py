"""This module gets the agent's credentials, from an invite or from a file."""

import asyncio
import contextlib
import hashlib
from concurrent.futures import Future

import structlog

from slacktide._host.home import (
    CLIENT_FILE,
    NODE_FILE,
    Credentials,
    home,
    load_credentials,
    save_credentials,
    write_private,
)
from slacktide._rpc.invite import decode, redeem
from slacktide.errors import AccessDenied, Refused, Unreachable
from slacktide_nodeagent.threads import start_thread
from slacktide_nodeagent.workdir import CREDENTIALS, WorkDir

log = structlog.get_logger()

_LOGIN_READ_SECONDS = 1.0


class Membership:
    def __init__(self, work: WorkDir, name: str, invite: str | None) -> None:
        self._work = work
        self._name = name
        self._node_id = work.node_id
        self._invite = invite
        self._stored = work.state / CREDENTIALS
        self._receipt = work.state / "redeemed"
        self._redeemed = b""
        if invite is not None:
            secret = decode(invite).secret
            self._redeemed = hashlib.sha256(f"{name} {secret}".encode()).hexdigest().encode()
        # Whoever owns a server's home owns that cluster.
        self.shares_home = invite is None and not self._stored.exists()
        self.path = home() / NODE_FILE if self.shares_home else self._stored
        self._authority = ""
        self._owner = ""
        self._reading_login: Future[Credentials] | None = None

    def logged_in_as(self) -> str:
        """The user whose login to this cluster is in the agent's home, or else empty."""
        if not self._owner and (self._reading_login is None or self._reading_login.done()):
            # A home is often on a network file system. If that hangs, it is waited for only once.
            self._reading_login = start_thread(lambda: load_credentials(home() / CLIENT_FILE))
            with contextlib.suppress(OSError, AccessDenied):
                login = self._reading_login.result(_LOGIN_READ_SECONDS)
                self._owner = login.user if login.authority == self._authority else ""
        return self._owner

    async def credentials(self) -> Credentials:
        """Read afresh for each connection, since a restarted server may have a new address."""
        with contextlib.suppress(OSError, Refused):
            self._work.repair()
        if self._invite is not None and not self._joined():
            await self._join(self._invite)
        for path in (self._stored, self._receipt):
            with contextlib.suppress(FileNotFoundError):
                self._work.preserve(path)
        if not self.path.exists():
            log.info("waiting for a server to start in this home; or use --join", file=self.path)
        while True:
            with contextlib.suppress(FileNotFoundError):
                credentials = load_credentials(self.path)
                if credentials.authority != self._authority:
                    self._authority, self._owner = credentials.authority, ""
                return credentials
            await asyncio.sleep(0.1)

    def _joined(self) -> bool:
        complete = self._stored.exists() and self._receipt.exists()
        return complete and self._receipt.read_bytes() == self._redeemed

    async def _join(self, invite: str) -> None:
        told = ""
        while True:
            try:
                credentials = await asyncio.to_thread(
                    redeem, invite, node=self._name, node_id=self._node_id
                )
                break
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and self._stored.exists():
                    # The silent node that has the name is this one, restarted with a newer invite.
                    return
                if told != str(error):
                    told = str(error)
                    log.warning("cannot join yet; will keep trying", cause=told)
            await asyncio.sleep(1)
        save_credentials(self._stored, credentials)
        write_private(self._receipt, self._redeemed)
