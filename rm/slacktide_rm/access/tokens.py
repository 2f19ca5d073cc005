"""This module issues, checks and revokes tokens and invites. Only their digests are kept."""

import asyncio
import enum
import hashlib
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import msgspec

from slacktide.errors import AccessDenied
from slacktide_rm.journal import JournalError
from slacktide_rm.runtime import Runtime


class Role(enum.StrEnum):
    ADMIN = "admin"
    USER = "user"
    NODE = "node"
    VIEWER = "viewer"


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """This is whom a secret stands for. The journal stores it."""

    role: Role
    # For a node token, empty allows any name.
    name: str
    max_priority: int = 0
    # Only an invite expires, and it is good for nothing but a login.
    expires_at: float | None = None
    # Of the work folder that a node joined with.
    node_id: str = ""

    @property
    def is_invite(self) -> bool:
        return self.expires_at is not None


class Revoked(AccessDenied):
    def __init__(self) -> None:
        super().__init__("it has been revoked: ask an admin for a new invite")


class _CallInFlight:
    """This is a call in flight. Every request makes one, so it is not built on a generator."""

    def __init__(self, digest: bytes, in_flight: "set[_CallInFlight]") -> None:
        self.digest = digest
        self._in_flight = in_flight
        self._interrupted = False
        task = asyncio.current_task()
        assert task
        self._task = task

    def interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = self._task.cancel()

    async def __aenter__(self) -> None:
        self._in_flight.add(self)

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._in_flight.remove(self)
        # Somebody else may have cancelled it as well.
        if self._interrupted and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise Revoked from None


class Tokens:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._calls: set[_CallInFlight] = set()
        with runtime.reader.one_moment() as reader:
            self._identities = {
                digest: msgspec.msgpack.decode(record, type=Identity)
                for digest, record in reader.tokens().items()
            }

    def identify(self, secret: str) -> Identity | None:
        """None for a secret that is unknown, used up or expired."""
        identity = self._identities.get(digest_of(secret))
        return None if identity is None or self._has_expired(identity) else identity

    def identities(self) -> list[Identity]:
        return [known for known in self._identities.values() if not self._has_expired(known)]

    async def issue(self, identity: Identity, *, in_place_of: str | None = None) -> str:
        """Returns the new secret, once it is durable."""
        removed = [d for d, known in self._identities.items() if self._has_expired(known)]
        if in_place_of is not None:
            if self.identify(in_place_of) is None:
                raise AccessDenied("this invite has been used: ask an admin for a new one")
            removed.append(digest_of(in_place_of))
        secret = secrets.token_hex(20)
        await self._swap({digest_of(secret): identity}, removed)
        return secret

    async def revoke(self, chosen: Callable[[Identity], bool]) -> list[Identity]:
        revoked = {digest: known for digest, known in self._identities.items() if chosen(known)}
        for call in self._calls:
            if call.digest in revoked:
                call.interrupt()
        await self._swap({}, list(revoked))
        return list(revoked.values())

    def while_valid(self, secret: str) -> AbstractAsyncContextManager[None]:
        """Interrupts what runs inside with `Revoked` if the secret is revoked meanwhile."""
        digest = digest_of(secret)
        if digest not in self._identities:
            raise Revoked
        return _CallInFlight(digest, self._calls)

    async def _swap(self, added: dict[bytes, Identity], removed: list[bytes]) -> None:
        """Memory goes first, so that two logins cannot spend one invite, nor one dodge a revoke."""
        before = {digest: self._identities.pop(digest) for digest in removed}
        self._identities |= added
        records = {digest: msgspec.msgpack.encode(known) for digest, known in added.items()}
        try:
            write = self._runtime.write(lambda journal: journal.swap_tokens(records, removed))
            await asyncio.shield(write)
        except JournalError:
            self._identities = {
                d: i for d, i in self._identities.items() if d not in added
            } | before
            raise

    def _has_expired(self, identity: Identity) -> bool:
        return identity.expires_at is not None and self._runtime.now() >= identity.expires_at


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
