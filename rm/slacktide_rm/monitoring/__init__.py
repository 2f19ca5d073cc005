"""This package is what operators see of a server: metrics, an overview and the log of tasks."""
