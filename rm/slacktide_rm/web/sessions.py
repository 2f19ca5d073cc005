"""This module keeps one-time links and their sessions, in memory. gRPC accepts neither."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from slacktide_rm.access.tokens import digest_of

LINK_SECONDS = 300.0
SESSION_SECONDS = 12 * 3600.0
# Of links, and of sessions. One more ends that token's oldest.
MAX_PER_TOKEN = 20


@dataclass(frozen=True, slots=True)
class _Issued:
    token: str = field(repr=False)
    expires_at: float


class ShortLivedSecrets:
    """These secrets each stand for an API token, for a while."""

    def __init__(self, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self._issued: dict[bytes, _Issued] = {}

    def issue(self, token: str) -> str:
        now = self._now()
        self._issued = {key: each for key, each in self._issued.items() if each.expires_at > now}
        own = [key for key, each in self._issued.items() if each.token == token]
        if len(own) >= MAX_PER_TOKEN:
            del self._issued[own[0]]
        secret = secrets.token_hex(20)
        self._issued[digest_of(secret)] = _Issued(token, now + self._seconds)
        return secret

    def token_of(self, secret: str) -> str:
        """Empty for a secret that is unknown, spent or expired."""
        each = self._issued.get(digest_of(secret))
        return each.token if each and self._now() < each.expires_at else ""

    def spend(self, secret: str) -> str:
        token = self.token_of(secret)
        self._issued.pop(digest_of(secret), None)
        return token
