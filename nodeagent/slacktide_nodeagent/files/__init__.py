"""This package brings a job's files to a task, and takes what it collects to the server."""
