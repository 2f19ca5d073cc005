"""The protocol between a node's agent and the resource manager (RM)."""
