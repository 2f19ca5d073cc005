"""Brings a job's files into a scratch folder, and takes what a task collects to the server."""
