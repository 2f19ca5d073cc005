"""The lease decides which of the servers that share a journal leads it.

The lease runs on the database's clock, and only decides when another may try. What keeps the old
leader out is the epoch:

1. Each transaction of a leader begins by locking the epoch's row and checking that it is its own.
2. A leader sends nothing to a node before such a transaction has committed, not even the
   acknowledgement of a heartbeat.
3. A server that wins the lease ends any session that is stalled with that row locked, raises the
   epoch, and only then reads the journal. So it sees all that the old leader will ever commit,
   including any launch that the old leader sends late.

Any heartbeat that the old leader acknowledges, however late, was therefore sent before the epoch
rose. A node counts its own lease from that sending, so it ends before the new leader stops waiting
for the node. A jump of the database's clock can cause a takeover, but no overlap.
"""

import math
import time

from slacktide_rm.config.journal_url import JournalUrl
from slacktide_rm.journal.database import JournalAway, JournalError
from slacktide_rm.journal.postgres import Postgres

SECONDS = 4.0

_PATIENCE_SECONDS = 2.0
_ANNOUNCE_EVERY_SECONDS = 600.0
_END = f"clock_timestamp() + interval '{SECONDS} s'"
# A lease that ends too far ahead was written before the database's clock was set back.
_IS_FREE = f"epoch = ? OR ends_at NOT BETWEEN clock_timestamp() AND {_END} + interval '1 s'"
_TAKE = (
    f"UPDATE lease SET epoch = greatest(epoch, (SELECT epoch FROM cluster)) + 1, ends_at = {_END} "
    f"WHERE {_IS_FREE} RETURNING epoch"
)
# A server that was paused or cut off in a transaction would keep its locks for hours.
_EVICT = (
    "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
    "WHERE relation IN ('cluster'::regclass, 'lease'::regclass) AND mode = 'RowExclusiveLock' "
    "AND datname = current_database() AND wait_event_type = 'Client' "
    f"AND (SELECT {_IS_FREE} FROM lease)"
)
# Servers in containers may have a new name at each start, and the list travels in a header.
_ADDRESSES = (
    "SELECT address FROM (SELECT address, min(name) AS name FROM servers GROUP BY address "
    "ORDER BY max(seen_at) DESC LIMIT 8) AS latest ORDER BY name"
)


class LeaderLease:
    """This is one server's handle on the lease. Its calls block, for a few seconds at most."""

    def __init__(self, url: JournalUrl, name: str, address: str) -> None:
        """`name` tells this server from the others, across its restarts."""
        # Of the servers that have run in the last week.
        self.addresses: list[str] = []
        self._name, self._address = name, address
        self._announced_at = -math.inf
        self._epoch = -1
        self._database = Postgres(url, patience=_PATIENCE_SECONDS)

    def take(self) -> int | None:
        """The new epoch, once no earlier one can commit any more. None while another leads."""
        query = self._database.execute
        self._meet_the_others()
        try:
            with self._database.alone():
                query("SET lock_timeout = '250ms'")
                if not (taken := query(_TAKE, (self._epoch,)).fetchone()):
                    return None
                [self._epoch] = taken
                query(_EVICT, (self._epoch,))
                raised = query("UPDATE cluster SET epoch = ?1 WHERE epoch < ?1", (self._epoch,))
                return self._epoch if raised.rowcount else None
        except JournalError as error:
            if not isinstance(error, JournalAway):
                with self._database.alone():
                    query(_EVICT, (self._epoch,))
            raise

    def renew(self) -> bool:
        """False if another server has it now."""
        self._meet_the_others()
        return self._end_at(_END)

    def resign(self) -> None:
        self._end_at("'-infinity'")

    def close(self) -> None:
        self._database.close()

    def _end_at(self, time: str) -> bool:
        with self._database.alone():
            change = f"UPDATE lease SET ends_at = {time} WHERE epoch = ?"
            return bool(self._database.execute(change, (self._epoch,)).rowcount)

    def _meet_the_others(self) -> None:
        query = self._database.execute
        with self._database.alone():
            if time.monotonic() > self._announced_at + _ANNOUNCE_EVERY_SECONDS:
                query(
                    "INSERT INTO servers VALUES (?1, ?2, now()) "
                    "ON CONFLICT (name) DO UPDATE SET address = ?2, seen_at = now()",
                    (self._name, self._address),
                )
                query("DELETE FROM servers WHERE seen_at < now() - interval '7 days'")
                self._announced_at = time.monotonic()
            self.addresses = [address for (address,) in query(_ADDRESSES)]
