"""A minimal event loop. asyncio would cost the keeper memory, and time for every task."""

import select
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._wanted: dict[int, int] = {}

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._handlers[descriptor] = handler

    def wake_when_writable(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def want(
        self, descriptor: int, handler: Callable[[], None], *, read: bool, write: bool
    ) -> None:
        """This is `watch` for a descriptor whose needs keep changing."""
        events, before = (
            select.EPOLLIN * read | select.EPOLLOUT * write,
            self._wanted.get(descriptor),
        )
        if not events:
            self.ignore(descriptor)
        elif events != before:
            (self._epoll.modify if before else self._epoll.register)(descriptor, events)
            self._handlers[descriptor], self._wanted[descriptor] = handler, events

    def ignore(self, descriptor: int) -> None:
        self._wanted.pop(descriptor, None)
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def run_once(self, timeout: float) -> None:
        """A handler may be called with nothing to read."""
        for descriptor, _ in self._epoll.poll(timeout if timeout > 0 else 0):
            if handler := self._handlers.get(descriptor):
                handler()
