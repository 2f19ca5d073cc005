"""Answers that the RM gives about the scheduler's state."""
