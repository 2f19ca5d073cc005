"""This package finds the GPUs of a host, and gives each to one task at a time."""
