"""The dashboard and /metrics. Starlette and uvicorn are loaded when the first client connects."""
