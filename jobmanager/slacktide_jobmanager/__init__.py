"""This package follows a job's stages, retries and estimates. It has no I/O and no clock."""
