"""Carries a blob's bytes: straight to or from the store's folder, or else through the server."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from slacktide._formats.blobs import Sealer, StoreFailed, Unsealer
from slacktide._host.blob_folder import BlobFolder
from slacktide._rpc.store_line import StoreLine
from slacktide_nodeagent.store.write_behind import write_behind


@dataclass(frozen=True, slots=True)
class Route:
    """A route is what `BlobAccess` of store.proto says, with the host that said it."""

    key: str
    size: int
    secret_hex: str = field(repr=False)
    folder: str = field(repr=False)
    host: str
    port: int
    ticket: str = field(repr=False)


@contextlib.contextmanager
def writing(route: Route, *, sync: bool) -> Iterator[Sealer]:
    with contextlib.ExitStack() as stack:
        file = None
        if route.folder:
            with contextlib.suppress(StoreFailed):
                file = stack.enter_context(BlobFolder(route.folder).writing(route.key, sync=sync))
        sink = file or stack.enter_context(_line(route, sync=sync))
        with write_behind(sink.write) as write:
            yield (sealer := Sealer(bytes.fromhex(route.secret_hex), write))
            sealer.finish()
        if isinstance(sink, StoreLine):
            sink.expect_ok()


@contextlib.contextmanager
def reading(route: Route) -> Iterator[Unsealer]:
    """Only the server can say that a blob is gone, since this node may just lack the folder."""
    with contextlib.ExitStack() as stack:
        file = None
        if route.folder:
            with contextlib.suppress(StoreFailed):
                file = stack.enter_context(BlobFolder(route.folder).reading(route.key, route.size))
        source = file or stack.enter_context(_line(route, sync=False))
        yield Unsealer(bytes.fromhex(route.secret_hex), source.readinto, route.size)


def _line(route: Route, *, sync: bool) -> contextlib.closing[StoreLine]:
    return contextlib.closing(StoreLine(route.host, route.port, route.ticket, sync=sync))
