"""This module keeps the figure by which fair share weighs each user.

The slots of the `usage` table count only cores, so they stand in for it only until a user has one.
"""

from collections.abc import Sequence

from slacktide_rm.journal.database import Batch, Database
from slacktide_rm.journal.schema import tables
from slacktide_scheduler.granted.past_use import Use

_SAVE = """
INSERT INTO past_use VALUES (?, ?, ?)
ON CONFLICT (owner) DO UPDATE SET core_seconds = excluded.core_seconds, at = excluded.at
"""
_FIGURES = "SELECT owner, core_seconds, at FROM past_use"
# Each day's use, at its mean time.
_STAND_INS = """
SELECT owner, sum(core_seconds), sum(core_seconds * (start + width / 2)) / sum(core_seconds)
FROM usage WHERE core_seconds > 0 GROUP BY owner, start / 86400
"""


def saving(uses: Sequence[Use]) -> Batch:
    return [(_SAVE, uses)] if uses else []


def load(database: Database) -> list[Use]:
    # A server reads a journal before it migrates it.
    has_figures = "past_use" in tables(database.version())
    figures = [Use(*row) for row in database.execute(_FIGURES)] if has_figures else []
    known = {use.user for use in figures}
    return figures + [Use(*row) for row in database.execute(_STAND_INS) if row[0] not in known]
