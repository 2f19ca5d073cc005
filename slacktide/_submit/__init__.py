"""Turns flags, job files and keywords into a job that is ready to send."""
