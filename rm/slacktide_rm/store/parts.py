"""Keeps the contents of large bundles in the store, and deletes what the journal does not name."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

import structlog

from slacktide._formats.blobs import BlobLost, StoreFailed, sealed_size
from slacktide._formats.bundles import NoStorage
from slacktide.api.v1.store_pb2 import BlobAccess
from slacktide.errors import NotFound, SlacktideError
from slacktide_rm.journal.files import DISK_IS_FULL, has_store
from slacktide_rm.journal.holdings import SPARE_DISK_BYTES
from slacktide_rm.runtime import Runtime, wait_for
from slacktide_rm.store.bulk import LISTING_SECONDS, BulkStore
from slacktide_rm.store.keys import BlobKind, Key, parse_key
from slacktide_rm.store.part_folder import PartFolder

_TIDY_EVERY_SECONDS = 3600.0
_PAUSE_SECONDS = 1.0
# An answer to Download has less than 1 MiB.
_READ_BYTES = 768 * 2**10

log = structlog.get_logger()

# Given a verb and a key, the store's port and a ticket for it. The port is 0 if there is none.
Admit = Callable[[str, Key], tuple[int, str]]


class PartStore:
    """A part is durable in the store before the journal names it, and is never changed."""

    def __init__(self, runtime: Runtime, bulk: BulkStore, folder: PartFolder, admit: Admit) -> None:
        self._runtime, self._off_loop = runtime, bulk.off_loop
        self._folder, self._admit = folder, admit
        self.is_usable = has_store(runtime.config)
        # For each bundle, the one part that its sender may write at the port.
        self._granted: dict[int, Key] = {}
        self._being_recorded = set[Key]()
        # Set it when the journal has let go of any part.
        self.untidy = asyncio.Event()

    async def check_room(self, size: int) -> None:
        async with _as_lack_of_room():
            free = await self._off_loop(self._folder.free_bytes)
        if free is not None and free < size + SPARE_DISK_BYTES:
            raise NoStorage(DISK_IS_FULL)

    async def grant(self, bundle: int, start: int, size: int) -> BlobAccess:
        await self.check_room(size)
        earlier, key = self._granted.get(bundle), self._new_key(bundle, start, size)
        self._granted[bundle] = key

        def replace() -> None:
            if earlier:
                self._folder.delete(str(earlier))
            self._folder.create(str(key), sync=True)

        async with _as_lack_of_room():
            await self._off_loop(replace)
        return self.access("put", key)

    def access(self, verb: str, key: Key) -> BlobAccess:
        port, ticket = self._admit(verb, key)
        secret = self._folder.secret_of(key)
        return BlobAccess(key=str(key), bytes=key.size, secret=secret, port=port, ticket=ticket)

    @contextlib.asynccontextmanager
    async def written(self, bundle: int, start: int, name: str) -> AsyncIterator[Key]:
        """The part that was granted, which stays while it is being recorded."""
        key = self._granted.get(bundle)
        if not key or (str(key), key.attempt) != (name, start):
            raise NotFound(f"bundle {bundle} does not expect that part: send it again")
        del self._granted[bundle]
        async with self._recording(key):
            if not await self._off_loop(partial(self._folder.has, key)):
                raise NotFound(f"that part of bundle {bundle} is not in the store: send it again")
            yield key

    @contextlib.asynccontextmanager
    async def putting(self, bundle: int, start: int, data: bytes) -> AsyncIterator[Key]:
        """The same, for bytes that have come by the main port."""
        await self.check_room(len(data))
        async with self._recording(key := self._new_key(bundle, start, len(data))):
            if unused := self._granted.pop(bundle, None):
                await self._off_loop(partial(self._folder.delete, str(unused)))
            await self._off_loop(partial(self._folder.put, key, data))
            yield key

    async def read(self, key: Key, skip: int) -> bytes:
        """Raises BlobLost, or NoStorage if another try may do better."""
        try:
            return await self._off_loop(partial(self._folder.read, key, skip, _READ_BYTES))
        except StoreFailed as error:
            log.error("a part cannot be read", part=str(key), cause=str(error))
            kind = BlobLost if isinstance(error, BlobLost) else NoStorage
            raise kind(
                f"the server cannot read a part of the files: {error}; ask an admin"
            ) from None

    async def has_all(self, keys: Sequence[Key]) -> bool:
        async with _as_lack_of_room():
            return await self._off_loop(lambda: all(map(self._folder.has, keys)), LISTING_SECONDS)

    async def tidy_for_ever(self) -> None:
        with contextlib.suppress(SlacktideError):
            await self._look_for_losses()
        while True:
            try:
                await self._tidy()
            except SlacktideError as error:
                log.error("old files cannot be deleted from the store", cause=str(error))
            await asyncio.sleep(_PAUSE_SECONDS)
            await wait_for(self.untidy, _TIDY_EVERY_SECONDS)

    async def _look_for_losses(self) -> None:
        """Such as when `checkpoint_store` was changed, and the folders were not moved."""
        recorded, _ = await self._runtime.read(lambda reader: reader.files.parts_in_use())
        if recorded:
            lost = recorded - (await self._off_loop(self._folder.sizes, LISTING_SECONDS)).keys()
            keys = filter(None, map(parse_key, lost))
            if jobs := await self._runtime.read(lambda reader: reader.files.jobs_with(keys)):
                advice = "if `checkpoint_store` has changed, move the store's folders there"
                log.error("jobs' files are missing from the store", jobs=jobs[:10], advice=advice)

    async def _tidy(self) -> None:
        runtime = self._runtime
        if not (found := await self._off_loop(self._folder.sizes, LISTING_SECONDS)):
            return
        granted, spared = dict(self._granted), set(map(str, self._being_recorded))
        # It waits out any record that is under way, and shows that no other server has taken over.
        await runtime.write(lambda journal: journal.commit([]))
        recorded, unfinished = await runtime.read(lambda reader: reader.files.parts_in_use())
        for bundle, key in granted.items():
            if bundle in unfinished:
                spared.add(str(key))
            elif self._granted.get(bundle) == key:
                del self._granted[bundle]
        for name in filter(parse_key, found.keys() - recorded - spared):
            await self._off_loop(partial(self._folder.delete, name))

    @contextlib.asynccontextmanager
    async def _recording(self, key: Key) -> AsyncIterator[None]:
        self._being_recorded.add(key)
        try:
            async with _as_lack_of_room():
                yield
        except BaseException:
            self.untidy.set()
            raise
        finally:
            self._being_recorded.remove(key)

    def _new_key(self, bundle: int, start: int, size: int) -> Key:
        made_at_ms, nonce = int(self._runtime.now() * 1000), secrets.token_hex(8)
        return Key(BlobKind.PART, bundle, start, made_at_ms, sealed_size(size), nonce)


@contextlib.asynccontextmanager
async def _as_lack_of_room() -> AsyncIterator[None]:
    """So that a finished task waits for a store that is out of order, and does not fail."""
    try:
        yield
    except StoreFailed as error:
        raise NoStorage(f"the server cannot take the files, since {error}: ask an admin") from None
