"""The node's side of the bulk store, which holds checkpoints and the logs of ended attempts."""
