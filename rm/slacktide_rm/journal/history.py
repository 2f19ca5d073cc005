"""These queries read the recent past a piece at a time, for the dashboard."""

from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.records import CapacityChange
from slacktide_rm.journal.reader import Reader, decode_job


def ended_after(reader: Reader, mark: tuple[float, int], limit: int) -> list[JobRecord]:
    """In order of end and id, from just after `mark`."""
    rows = reader.database.execute(
        "SELECT record FROM jobs WHERE ended_at >= ?1 AND (ended_at > ?1 OR id > ?2) "
        "ORDER BY ended_at, id LIMIT ?3",
        (*mark, limit),
    )
    return [decode_job(row) for (row,) in rows]


def latest_change(reader: Reader) -> int:
    return int(reader.database.execute("SELECT max(sequence) FROM capacity").fetchone()[0] or 0)


def baseline(reader: Reader, since: float, limit: int) -> tuple[int, list[CapacityChange]]:
    """The last sequence that is too old to follow, and what each node had by then."""
    query = reader.database.execute
    row = query(
        "SELECT sequence, at FROM capacity WHERE at < ? OR sequence <= "
        "(SELECT sequence FROM capacity ORDER BY sequence DESC LIMIT 1 OFFSET ?) "
        "ORDER BY sequence DESC LIMIT 1",
        (since, limit),
    ).fetchone()
    if row is None:
        return 0, []
    sequence, at = row
    rows = query(
        "SELECT node, millicores FROM capacity WHERE millicores IS NOT NULL AND sequence IN "
        "(SELECT max(sequence) FROM capacity WHERE sequence <= ? GROUP BY node)",
        (sequence,),
    )
    return sequence, [CapacityChange(at, node, millicores) for node, millicores in rows]
