"""This package is the cluster's state machine. Events go in, and records and orders come out."""
