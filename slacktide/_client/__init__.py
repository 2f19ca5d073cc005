"""This package is the Python client of a cluster, its jobs, and their logs and files."""
