"""This package serves the dashboard and /metrics. The routes load when a client first connects."""
