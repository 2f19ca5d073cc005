"""These threads run calls that may never return, such as a look at a file system that hangs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(call: Callable[[], T]) -> Future[T]:
    """Unlike a pool's thread, this one holds up neither other calls nor the agent's exit."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(start_thread(call))
