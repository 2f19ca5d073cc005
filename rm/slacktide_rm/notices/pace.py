"""This module decides how often a user gets messages, and when a failed one is tried again."""

from slacktide_rm.journal.outbox import Mailbox

BURST = 10
SECONDS_PER_MESSAGE = 60.0
_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 900.0


class MessagePace:
    """Each user may have a burst of messages, and then one a minute. Failed tries count too."""

    def __init__(self) -> None:
        # When each user will have a whole burst again.
        self._rested_at: dict[str, float] = {}
        # The last pause after a failure, and when it ends.
        self._paused: dict[Mailbox, tuple[float, float]] = {}

    def allowance(self, mailbox: Mailbox, now: float) -> int:
        """How many messages it may get now."""
        if now < self._paused.get(mailbox, (0, 0))[1]:
            return 0
        owed = max(self._rested_at.get(mailbox.user, 0) - now, 0)
        return max(int(BURST - owed / SECONDS_PER_MESSAGE), 0)

    def note(self, mailbox: Mailbox, now: float, *, sent: bool) -> None:
        since = max(self._rested_at.get(mailbox.user, 0), now)
        self._rested_at[mailbox.user] = since + SECONDS_PER_MESSAGE
        last, _ = self._paused.pop(mailbox, (0, 0))
        if not sent:
            pause = min(2 * last or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._paused[mailbox] = pause, now + pause

    def keep_only(self, mailboxes: set[Mailbox]) -> None:
        self._paused = {box: pause for box, pause in self._paused.items() if box in mailboxes}
