"""The durable copy of the cluster's current state, in SQLite or PostgreSQL."""

from rm.journal.database import JournalAway, JournalError
from rm.journal.reader import Reader
from rm.journal.writer import Journal

__all__ = ["Journal", "JournalAway", "JournalError", "Reader"]
