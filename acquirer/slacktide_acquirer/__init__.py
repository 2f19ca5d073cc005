"""Keeps a pool of nodes stable: which to give up, and which to get."""
