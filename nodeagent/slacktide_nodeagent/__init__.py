"""This package runs on each node. It has the agent, and the keeper that owns its tasks."""
