"""This package keeps the jobs that wait, and says which of them is next."""
