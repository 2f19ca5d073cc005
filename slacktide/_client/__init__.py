"""The Python client: a cluster, its jobs, and their logs and files."""
