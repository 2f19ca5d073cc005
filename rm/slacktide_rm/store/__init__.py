"""The bulk store, which keeps checkpoints and the logs of ended attempts outside the journal."""
