"""The journal is the durable copy of the cluster's current state, in SQLite or PostgreSQL."""

from slacktide_rm.journal.database import JournalAway, JournalError
from slacktide_rm.journal.reader import Reader
from slacktide_rm.journal.writer import Journal

__all__ = ["Journal", "JournalAway", "JournalError", "Reader"]
