"""Where the agent's credentials come from."""

import asyncio
import contextlib
import hashlib
from pathlib import Path

import structlog

from slacktide._home import (
    NODE_FILE,
    Credentials,
    home,
    load_credentials,
    save_credentials,
    write_private,
)
from slacktide._invite import decode, redeem
from slacktide.errors import Refused, Unreachable

log = structlog.get_logger()


class Membership:
    def __init__(self, state: Path, name: str, node_id: str, invite: str | None) -> None:
        self._name = name
        self._node_id = node_id
        self._invite = invite
        self._stored = state / "credentials.json"
        self._receipt = state / "redeemed"
        self._redeemed = b""
        if invite is not None:
            secret = decode(invite).secret
            self._redeemed = hashlib.sha256(f"{name} {secret}".encode()).hexdigest().encode()
        # Whoever owns a server's home owns that cluster.
        self.shares_home = invite is None and not self._stored.exists()
        self.path = home() / NODE_FILE if self.shares_home else self._stored

    async def credentials(self) -> Credentials:
        """Read afresh for each connection, since a restarted server may have a new address."""
        if self._invite is not None and not self._joined():
            await self._join(self._invite)
        if not self.path.exists():
            log.info("waiting for a server to start in this home; or use --join", file=self.path)
        while True:
            with contextlib.suppress(FileNotFoundError):
                return load_credentials(self.path)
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
