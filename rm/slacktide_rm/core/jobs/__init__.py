"""This package admits, finds and limits the jobs of a cluster."""
