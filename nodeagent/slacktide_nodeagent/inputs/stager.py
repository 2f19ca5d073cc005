"""The stager gets each attempt's inputs into the cache before it starts."""

import asyncio
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import structlog

from slacktide._formats.stage_rules import is_url
from slacktide._formats.units import format_duration, format_size
from slacktide._protocol.messages import Ending, EndKind, Launch
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account, own_account
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.inherited import corrected
from slacktide_nodeagent.inputs.cache import Cache, CacheEntry, Version
from slacktide_nodeagent.inputs.fetchers import Fetcher, Fetchers, FetchFailed, cannot_fetch
from slacktide_nodeagent.inputs.locality import LocalInputs, check_data_folders
from slacktide_nodeagent.keeper.protocol import Exited
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.workdir import WorkDir, declined_for_the_folder

log = structlog.get_logger()

_PROGRESS_SECONDS = 0.1
# For this long, a job's other tasks take a source to be as one of them found it.
_TRUST_SECONDS = 10.0
_RAISE_THE_LIMIT = "raise cache_size under [agent] in the node's configuration"


class Stager:
    def __init__(
        self,
        settings: AgentSettings,
        work: WorkDir,
        keeper: KeeperLink,
        locality: LocalInputs,
        on_done: Callable[[int, Ending | None], None],
    ) -> None:
        check_data_folders(settings.data)
        self._folder = work
        self.fetched_bytes = 0
        self._data = tuple(os.path.join(folder, "") for folder in settings.data)
        self._timeout = settings.fetch_timeout
        self._cache = Cache(work.cache, work.cache_index, settings.cache_size, locality)
        self._loaded = False
        self._fetchers = Fetchers(keeper, work.state)
        self._on_done = on_done
        self._work: dict[int, asyncio.Task[None]] = {}
        self._turns = weakref.WeakValueDictionary[tuple[int | str, ...], asyncio.Lock]()
        self._checked = weakref.WeakKeyDictionary[CacheEntry, tuple[int, float]]()
        self._unpinned = asyncio.Event()
        self._run_id = uuid.uuid4().hex

    async def listen(self) -> None:
        await self._fetchers.listen()

    async def close(self) -> None:
        for task in self._work.values():
            task.cancel()
        await asyncio.gather(*self._work.values(), return_exceptions=True)
        self._fetchers.close()

    def adopt(self, pins: Mapping[int, Sequence[str]]) -> None:
        if not self._loaded:
            self._loaded = True
            self._cache.load(pins)

    def helper_exited(self, event: Exited) -> None:
        self._fetchers.exited(event)

    def begin(self, launch: Launch, account: Account | None) -> bool:
        """False if every input is used in place. Otherwise `on_done` follows, unless released."""
        sources = [source for source in dict.fromkeys(launch.inputs) if self.copies(launch, source)]
        if sources:
            self._work[launch.attempt] = asyncio.create_task(self._run(launch, account, sources))
        return bool(sources)

    def staged(self, launch: Launch) -> tuple[list[str], list[str]]:
        """The path of each input on this node, and the keys of the cache entries among them."""
        entries = self._cache.pinned_by(launch.attempt)
        copies = {entry.version.source: str(entry.path) for entry in entries}
        return [copies.get(source, source) for source in launch.inputs], [e.key for e in entries]

    def release(self, attempt: int) -> None:
        if task := self._work.pop(attempt, None):
            task.cancel()
        if self._cache.release(attempt):
            self._unpinned.set()

    def copies(self, launch: Launch, source: str) -> bool:
        if is_url(source):
            return True
        return launch.stage.cache and not os.path.normpath(source).startswith(self._data)

    async def _run(self, launch: Launch, account: Account | None, sources: list[str]) -> None:
        failure = None
        try:
            # Tasks that want the same inputs take turns, so that only the first needs a process.
            async with self._turns.setdefault((launch.job, *sources), asyncio.Lock()):
                if not self._pin_if_just_checked(launch, sources):
                    await self._fetch(launch, account, sources)
        except FetchFailed as error:
            failure = Ending(error.kind, detail=error.detail)
        except (OSError, Refused) as error:
            failure = declined_for_the_folder(error, self._folder)
        except (ValueError, KeyError, TypeError):
            detail = "the process that fetches inputs made no sense"
            failure = Ending(EndKind.INPUT_FAILED, detail=detail)
        if failure:
            # The detail may quote a signed URL, and is for the job's owner.
            job, stage = launch.job, launch.stage.name
            log.warning("an input was not fetched", job=job, stage=stage, task=launch.index)
        del self._work[launch.attempt]
        self._on_done(launch.attempt, failure)

    def _pin_if_just_checked(self, launch: Launch, sources: list[str]) -> bool:
        entries = []
        for source in sources:
            entry = self._cache.latest(launch.template.user, source)
            if entry is None or entry not in self._checked or not entry.intact:
                return False
            job, checked_at = self._checked[entry]
            if job != launch.job or time.monotonic() > checked_at + _TRUST_SECONDS:
                return False
            entries.append(entry)
        # A retry may well be due to the input, and follow a change to it.
        if launch.number > 1:
            return False
        self._cache.pin(launch.attempt, entries)
        return True

    async def _fetch(self, launch: Launch, account: Account | None, sources: list[str]) -> None:
        self._folder.repair()
        await self._fetchers.listen()
        variables = corrected(launch.template, account or own_account())
        async with self._fetchers.start(account, variables, sources) as fetcher:
            versions = [await self._look_at(fetcher, launch, source) for source in sources]
            await self._reserve(launch.attempt, versions)
            entries = self._cache.pinned_by(launch.attempt)
            for entry in entries:
                async with entry.downloading:
                    if not entry.intact:
                        await self._download(fetcher, entry, account)
        for entry in entries:
            self._checked[entry] = launch.job, time.monotonic()

    async def _look_at(self, fetcher: Fetcher, launch: Launch, source: str) -> Version:
        try:
            async with asyncio.timeout(self._timeout):
                found = await fetcher.ask(source=source, timeout_seconds=self._timeout)
        except TimeoutError:
            raise cannot_fetch(source, f"no answer for {format_duration(self._timeout)}") from None
        # With nothing to tell a change by, a copy serves only the job that fetched it.
        stamp = found["stamp"] or f"{self._run_id} {launch.job} {launch.number}"
        size = None if found["size"] is None or found["size"] < 0 else int(found["size"])
        return Version(launch.template.user, source, size, str(stamp))

    async def _reserve(self, attempt: int, versions: list[Version]) -> None:
        total = sum(version.size or 0 for version in versions)
        if total > self._cache.limit_bytes:
            largest = max(versions, key=lambda version: version.size or 0)
            raise cannot_fetch(
                largest.source,
                f"the task's inputs are {format_size(total)}, larger than the node's cache of "
                f"{format_size(self._cache.limit_bytes)}; {_RAISE_THE_LIMIT}",
            )
        try:
            async with asyncio.timeout(self._timeout):
                while not self._cache.reserve(attempt, versions):
                    self._unpinned.clear()
                    await self._unpinned.wait()
        except TimeoutError:
            detail = "the node's cache is full of inputs that other tasks are using"
            raise FetchFailed(detail, EndKind.NO_ROOM) from None

    async def _download(self, fetcher: Fetcher, entry: CacheEntry, account: Account | None) -> None:
        """The file gets its real name only once it is whole."""
        source, expected = entry.version.source, entry.version.size
        entry.path.parent.mkdir(exist_ok=True)
        entry.path.parent.chmod(0o711)
        descriptor, name = tempfile.mkstemp(prefix=".partial-", dir=entry.path.parent)
        partial = Path(name)
        # One byte over, so that a file that is too long can be told from a whole one.
        limit_bytes = 1 + (self._cache.limit_bytes if expected is None else expected)
        asking = asyncio.create_task(
            fetcher.ask(
                source=source, into=name, limit_bytes=limit_bytes, timeout_seconds=self._timeout
            )
        )
        try:
            if account:
                os.fchown(descriptor, account.uid, account.gid)
            size = await self._watch(fetcher, asking, partial, entry)
            if expected is not None and size != expected:
                raise cannot_fetch(
                    source, f"it should have {expected:,} bytes, but {size:,} arrived"
                )
            self._cache.commit(entry, partial)
        finally:
            asking.cancel()
            os.close(descriptor)
            partial.unlink(missing_ok=True)  # noqa: ASYNC240

    async def _watch(
        self, fetcher: Fetcher, asking: asyncio.Task[object], partial: Path, entry: CacheEntry
    ) -> int:
        """Follow a download to its end by watching its file, and return the size of that."""
        source, size, modified_ns, active_at = entry.version.source, 0, 0, time.monotonic()
        while not asking.done():
            await asyncio.wait([asking], timeout=_PROGRESS_SECONDS)
            found = os.stat(partial)
            # s3fs gives a large file its full size at once, and then fills it in.
            if found.st_size > size or found.st_mtime_ns != modified_ns:
                self.fetched_bytes += max(0, found.st_size - size)
                size = max(size, found.st_size)
                modified_ns, active_at = found.st_mtime_ns, time.monotonic()
                fetcher.note_progress()
            if entry.version.size is None and not self._cache.grow(entry, size):
                limit = format_size(self._cache.limit_bytes)
                cause = f"it is larger than the room in the node's cache of {limit}"
                raise cannot_fetch(source, f"{cause}; {_RAISE_THE_LIMIT}")
            # A whole file may take a while to reach the disk.
            patience = self._timeout * (10 if size == entry.version.size else 1)
            if not asking.done() and time.monotonic() > active_at + patience:
                raise cannot_fetch(source, f"nothing arrived for {format_duration(patience)}")
        asking.result()
        return found.st_size
