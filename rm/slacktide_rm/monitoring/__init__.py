"""What operators see of a server: its metrics, its overview, and the log of its tasks."""
