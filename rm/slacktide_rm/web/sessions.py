"""One-time links, and the sessions that they open. Both live in memory, and gRPC knows neither."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

LINK_SECONDS = 300.0
SESSION_SECONDS = 12 * 3600.0
# Of links, and of sessions. One more ends that token's oldest.
MAX_PER_TOKEN = 20


@dataclass(frozen=True, slots=True)
class _Loan:
    token: str = field(repr=False)
    expires_at: float


class StandIns:
    """Secrets that each stand for an API token, for a while."""

    def __init__(self, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self._loans: dict[bytes, _Loan] = {}

    def issue(self, token: str) -> str:
        now = self._now()
        self._loans = {key: loan for key, loan in self._loans.items() if loan.expires_at > now}
        own = [key for key, loan in self._loans.items() if loan.token == token]
        if len(own) >= MAX_PER_TOKEN:
            del self._loans[own[0]]
        secret = secrets.token_hex(20)
        self._loans[_digest(secret)] = _Loan(token, now + self._seconds)
        return secret

    def token_of(self, secret: str) -> str:
        """Empty for a secret that is unknown, spent or expired."""
        loan = self._loans.get(_digest(secret))
        return loan.token if loan and self._now() < loan.expires_at else ""

    def spend(self, secret: str) -> str:
        token = self.token_of(secret)
        self._loans.pop(_digest(secret), None)
        return token


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
