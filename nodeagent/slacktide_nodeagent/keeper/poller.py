"""A minimal event loop. asyncio would cost the keeper memory, and time for every task."""

import select
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._handlers[descriptor] = handler

    def wake_when_writable(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def ignore(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def run_once(self, timeout: float) -> None:
        """A handler may be called with nothing to read."""
        for descriptor, _ in self._epoll.poll(max(timeout, 0)):
            if handler := self._handlers.get(descriptor):
                handler()
