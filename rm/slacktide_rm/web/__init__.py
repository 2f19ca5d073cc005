"""The dashboard and /metrics. The routes and h11 are loaded when the first client connects."""
