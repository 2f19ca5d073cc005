"""A task's token lets it start commands in the tasks of its own job, and do nothing else.

It is a signature, so the server stores nothing, and it is good for as long as its attempt lives.
"""

import hmac
import re

from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.runtime import Runtime

_TOKEN = re.compile(r"task\.([0-9]{1,19})\.([0-9a-f]{64})")


class TaskTokens:
    def __init__(self, runtime: Runtime, secret: bytes) -> None:
        self._runtime, self._secret = runtime, secret

    def signature(self, *facts: object) -> str:
        """Ids begin again in a restored journal, so its incarnation is signed too."""
        message = repr((self._runtime.incarnation, *facts)).encode()
        return hmac.digest(self._secret, message, "sha256").hex()

    def lend(self, attempt: int) -> str:
        return f"task.{attempt}.{self.signature('task', attempt)}"

    def holder(self, token: str) -> LiveAttempt | None:
        parts = _TOKEN.fullmatch(token)
        if not (parts and hmac.compare_digest(token, self.lend(int(parts[1])))):
            return None
        return self._runtime.cluster.attempts.by_id.get(int(parts[1]))
