"""This module keeps the figure by which fair share weighs each user.

It is a row of the `usage` table, in a slot of no width. The other slots count only cores, so they
stand in for it only until a user has one.
"""

from collections.abc import Sequence

from slacktide_rm.journal.database import Batch, Database
from slacktide_scheduler.granted.past_use import Use

_FIGURES = "SELECT owner, core_seconds, start FROM usage WHERE width = 0"
# Each day's use, at its mean time.
_STAND_INS = """
SELECT owner, sum(core_seconds), sum(core_seconds * (start + width / 2)) / sum(core_seconds)
FROM usage WHERE core_seconds > 0 AND owner NOT IN (SELECT owner FROM usage WHERE width = 0)
GROUP BY owner, start / 86400
"""


def saving(uses: Sequence[Use]) -> Batch:
    if not uses:
        return []
    return [
        ("DELETE FROM usage WHERE width = 0 AND owner = ?", [(use.user,) for use in uses]),
        (
            "INSERT INTO usage VALUES (0, ?, ?, '', ?)",
            [(round(use.at), use.user, use.core_seconds) for use in uses],
        ),
    ]


def load(database: Database) -> list[Use]:
    return [Use(*row) for query in (_FIGURES, _STAND_INS) for row in database.execute(query)]
