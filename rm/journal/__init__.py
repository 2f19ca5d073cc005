"""The durable copy of the cluster's current state, in SQLite."""

from rm.journal.database import JournalError
from rm.journal.reader import Reader
from rm.journal.writer import Journal

__all__ = ["Journal", "JournalError", "Reader"]
