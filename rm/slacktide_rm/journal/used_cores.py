"""This module keeps a day of samples of the cores in use, so that charts outlive a server."""

from collections.abc import Iterator, Mapping

from msgspec.msgpack import Decoder, encode

from slacktide_rm.journal.database import Batch
from slacktide_rm.journal.reader import Reader

# The millicores in use on each node that has any. None where no server was there to look.
Sample = Mapping[str, int] | None

FINEST_SECONDS = 4
# The last sample of each slot stays. These are the slots' widths, and for how long each is kept.
_KEPT_SECONDS = {FINEST_SECONDS: 300, 30: 3600, 300: 86400}
_SAVE = (
    "INSERT INTO used_cores VALUES (?, ?, ?, ?) "
    "ON CONFLICT (width, start) DO UPDATE SET at = excluded.at, sample = excluded.sample"
)
# The newest of those that are too old says how things stood from then on.
_FORGET = (
    "DELETE FROM used_cores WHERE width = ?1 AND start < "
    "(SELECT max(start) FROM used_cores WHERE width = ?1 AND start < ?2)"
)
_decode = Decoder(dict[str, int] | None).decode


def saving(at: float, sample: Sample) -> Batch:
    blob = encode(sample)
    return [
        (_SAVE, [(width, int(at) // width * width, at, blob) for width in _KEPT_SECONDS]),
        (_FORGET, [(width, int(at) - kept) for width, kept in _KEPT_SECONDS.items()]),
    ]


def samples(reader: Reader) -> Iterator[tuple[float, Sample]]:
    """Oldest first."""
    rows = reader.database.execute("SELECT at, sample FROM used_cores ORDER BY at").fetchall()
    return ((at, _decode(blob)) for at, blob in rows)
