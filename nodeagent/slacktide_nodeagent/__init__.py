"""What runs on each node: the agent, and the keeper that owns its tasks."""
