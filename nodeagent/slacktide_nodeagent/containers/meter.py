"""This module tells the keeper what a container has used, as the engine reports each second."""

import contextlib
import json
import socket
from collections.abc import Iterator
from typing import Any, cast

from docker.models.containers import Container

from slacktide_nodeagent.containers import engine


def follow(container: Container, channel: socket.socket) -> None:
    """Until the container has gone. Figures are not worth failing a task for."""
    cpu_seconds, peak_bytes = 0.0, 0
    with contextlib.suppress(*engine.ERRORS, ValueError):
        for stats in cast(Iterator[dict[str, Any]], container.stats(decode=True)):
            if nanoseconds := stats.get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage"):
                cpu_seconds = max(cpu_seconds, nanoseconds / 1e9)
                peak_bytes = max(peak_bytes, _held_bytes(stats.get("memory_stats", {})))
                line = json.dumps([cpu_seconds, peak_bytes]) + "\n"
                with contextlib.suppress(BlockingIOError):
                    channel.send(line.encode(), socket.MSG_DONTWAIT)


def _held_bytes(memory: dict[str, Any]) -> int:
    """Less the page cache. Only cgroup v1 gives a peak."""
    sizes = memory.get("stats", {})
    cached = sizes.get("active_file", 0) + sizes.get("inactive_file", 0)
    return int(memory.get("max_usage", memory.get("usage", 0)) - cached)
