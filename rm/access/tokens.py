"""Tokens and invites. Only their digests are kept."""

import enum
import hashlib
import secrets

import msgspec

from rm.runtime import Runtime
from slacktide.errors import AccessDenied


class Role(enum.StrEnum):
    ADMIN = "admin"
    USER = "user"
    NODE = "node"
    VIEWER = "viewer"


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whom a secret stands for. The journal stores it."""

    role: Role
    # For a node token, empty allows any name.
    name: str
    max_priority: int = 0
    # Only an invite expires, and it is good for nothing but a login.
    expires_at: float | None = None

    @property
    def is_invite(self) -> bool:
        return self.expires_at is not None


class Tokens:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        with runtime.reader.one_moment() as reader:
            self._identities = {
                digest: msgspec.msgpack.decode(record, type=Identity)
                for digest, record in reader.tokens().items()
            }

    def identify(self, secret: str) -> Identity | None:
        """None for a secret that is unknown, used up or expired."""
        identity = self._identities.get(_digest(secret))
        return None if identity is None or self._has_expired(identity) else identity

    async def issue(self, identity: Identity, *, in_place_of: str | None = None) -> str:
        """Returns the new secret, once it is durable."""
        removed = {d: known for d, known in self._identities.items() if self._has_expired(known)}
        if in_place_of is not None:
            spent = _digest(in_place_of)
            if spent not in self._identities:
                raise AccessDenied("this invite has been used: ask an admin for a new one")
            removed[spent] = self._identities[spent]
        # Taken out before the write, so that two logins cannot spend one invite.
        for digest in removed:
            del self._identities[digest]
        secret = secrets.token_hex(20)
        added = {_digest(secret): msgspec.msgpack.encode(identity)}
        try:
            await self._runtime.write(lambda journal: journal.swap_tokens(added, list(removed)))
        except Exception:
            self._identities |= removed
            raise
        self._identities[_digest(secret)] = identity
        return secret

    def _has_expired(self, identity: Identity) -> bool:
        return identity.expires_at is not None and self._runtime.now() >= identity.expires_at


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
