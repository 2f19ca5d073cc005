"""The acquirer keeps a pool of nodes stable: it decides which to give up, and which to get."""
