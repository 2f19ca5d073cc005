"""This package has the answers that the RM gives about the scheduler's state."""
