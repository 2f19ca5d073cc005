"""The runtime steps the core, makes each step durable, and only then lets its effects out."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import structlog

from slacktide._host.alarm import Alarm
from slacktide.errors import SlacktideError, Unreachable
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.config import ServerConfig
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.journal import Journal, JournalAway, JournalError, Reader, usage
from slacktide_rm.journal.database import Batch, is_small
from slacktide_rm.journal.holdings import default_quota
from slacktide_rm.vitals import Vitals

# With no event, the core still needs to see time pass.
_TICK_SECONDS = 1.0
_PAUSE_AFTER_FAILURE_SECONDS = 1.0
_PRUNE_EVERY_SECONDS = 600.0
# Jobs are often deleted many in a row, and those share a round of pruning.
_REST_AFTER_PRUNING_SECONDS = 1.0
_TIDY_EVERY_SECONDS = 2.0
_QUICK_COMMIT_SECONDS = 0.003
# What to watch for the deletion of jobs.
PRUNED = "pruned"

T = TypeVar("T")
log = structlog.get_logger()


class StepListener(Protocol):
    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        """Take what it needs from a step now, and return what to do once that is durable."""
        ...

    def reset(self) -> None:
        """The core was replaced by one read from the journal, which knows of no connection."""
        ...


class Runtime:
    def __init__(self, journal: Journal, config: ServerConfig) -> None:
        self.config = config
        self._journal = journal
        self.holdings = journal.holdings
        with contextlib.ExitStack() as readers:
            # For lookups by key, on the event loop. Anything that scans goes through `read`.
            self.reader = readers.enter_context(Reader(journal.location, on_loop=True))
            self._scanner = readers.enter_context(Reader(journal.location))
            # Unix time at the start, and monotonic from then on, so no jump of the date moves it.
            self._clock_offset = max(time.time(), self._scanner.clock()) - time.monotonic()
            # Before the first write, so that a damaged journal is left as it is.
            self.cluster = self._load()
            self._opened_at = self.now()
            self.incarnation, self.epoch, _ = journal.begin_epoch()
            # Or else files beside the journal would shrink their owners' quota at each start.
            with self._scanner.one_moment() as reader:
                beside = 0 if config.checkpoint_store else reader.files.bytes_in_parts()
            self._default_quota_bytes = default_quota(journal.capacity_bytes + beside)
            self._readers = readers.pop_all()
        for manager in self.cluster.jobs.managers.values():
            self.holdings.add({manager.record.user: manager.record.stored_bytes})
        self._follow_quota()
        self._prune_due = asyncio.Event()
        self.listeners: list[StepListener] = []
        self.vitals = Vitals()
        # Held by whoever revives or prunes ended jobs, since both act on what the journal says.
        self.archive_lock = asyncio.Lock()
        self._reading = ThreadPoolExecutor(1, "journal-reader")
        self._writing = ThreadPoolExecutor(1, "journal-writer")
        self._write_lock = threading.Lock()
        self._disk_is_quick = False
        self._due = asyncio.Event()
        self._alarm = Alarm(self._due.set)
        self._waiting: list[asyncio.Future[None]] = []
        self._watchers: dict[Hashable, set[asyncio.Event]] = {}
        self._suspect = False
        self._away: JournalAway | None = None

    @property
    def files_to_erase(self) -> bool:
        return self._journal.files.has_discarded

    def now(self) -> float:
        return self._clock_offset + time.monotonic()

    @contextlib.contextmanager
    def event(self, *, within: float = 0.0) -> Iterator[Cluster]:
        """Change the core inside this, and never await there. A step follows `within` seconds."""
        try:
            yield self.cluster
        except SlacktideError:
            raise
        except Exception:
            # A bug may have left the core half changed, and that must not reach the journal.
            self._suspect = True
            raise
        finally:
            self._step_within(within)

    async def durable(self) -> None:
        """Wait until every event so far is in the journal. Raises if they never will be."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._due.set()
        await waiter

    @contextlib.contextmanager
    def watch(self, key: Hashable) -> Iterator[asyncio.Event]:
        """Set when a change is durable. Keys: job, (job, stage, index), and ("ended", job)."""
        changed = asyncio.Event()
        self._watchers.setdefault(key, set()).add(changed)
        try:
            yield changed
        finally:
            self._watchers[key].discard(changed)
            if not self._watchers[key]:
                del self._watchers[key]

    def notify(self, key: Hashable) -> None:
        for changed in self._watchers.get(key, ()):
            changed.set()

    async def read(self, query: Callable[[Reader], T]) -> T:
        def run() -> T:
            with self._scanner.one_moment() as reader:
                return query(reader)

        return await asyncio.get_running_loop().run_in_executor(self._reading, run)

    async def write(self, change: Callable[[Journal], T], *, brief: bool = False) -> T:
        """One that is `brief` is made on the loop, unless another is under way."""

        def run() -> T:
            with self._write_lock:
                return change(self._journal)

        try:
            if brief and self._write_lock.acquire(blocking=False):
                try:
                    return change(self._journal)
                finally:
                    self._write_lock.release()
            return await asyncio.get_running_loop().run_in_executor(self._writing, run)
        except JournalAway as error:
            # Nobody knows whether it was committed. Only a new epoch can settle that.
            self._away = error
            self._due.set()
            raise
        except JournalError:
            self.vitals.journal_failures += 1
            raise

    async def run(self) -> None:
        """Events that arrive during one commit share the next step, and the next commit.

        It ends only by raising JournalAway, and this runtime is then of no more use.
        """
        self._due.set()
        while True:
            await self._due.wait()
            self._due.clear()
            self._alarm.clear()
            waiting, self._waiting = self._waiting, []
            try:
                await self._step()
            except JournalAway:
                self._refuse(waiting, JournalAway("the server has lost its database"))
                raise
            except Exception as error:
                self._recover(error, waiting)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
                self._due.set()
                continue
            for waiter in waiting:
                if not waiter.done():
                    waiter.set_result(None)
            # A step with nothing to write never yields, and requests must get their turn.
            await asyncio.sleep(0)

    async def prune_for_ever(self) -> None:
        while True:
            try:
                await self._prune(self.now() - self.config.keep_jobs_seconds)
            except JournalError as error:
                log.error("pruning failed", cause=str(error))
            await asyncio.sleep(_REST_AFTER_PRUNING_SECONDS)
            pause = min(_PRUNE_EVERY_SECONDS, self.config.keep_jobs_seconds)
            await wait_for(self._prune_due, max(pause - _REST_AFTER_PRUNING_SECONDS, 0))

    async def delete(self, record: JobRecord) -> None:
        """Hold `archive_lock` for this."""
        await self.write(lambda journal: journal.archive.delete(record))
        self._prune_due.set()

    async def tidy_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_EVERY_SECONDS)
            # Commits say what is wrong with the disk.
            with contextlib.suppress(JournalError):
                await self.write(Journal.tidy)

    def close(self) -> None:
        self._journal.interrupt()
        self._scanner.database.interrupt()
        self._writing.shutdown()
        self._reading.shutdown()
        self._readers.close()

    async def _step(self) -> None:
        if self._away:
            raise self._away
        if self._suspect:
            raise RuntimeError("an event failed half way")
        now = self.now()
        self._follow_quota()
        instructions = self.cluster.step(now)
        self.vitals.passes.add((stepped_at := self.now()) - now)
        # Before the commit, since an event during it says for itself how long it can wait.
        self._step_within(min(self.cluster.wake_at - stepped_at, _TICK_SECONDS))
        effects = [listener.prepare(instructions) for listener in self.listeners]
        changed = instructions.changes.jobs
        keys: list[Hashable] = [*changed.jobs, *changed.tasks]
        keys += (("ended", job.id) for job in changed.jobs.values() if job.state.ended)
        # An order renews a node's lease, and only a commit shows that no other server leads.
        if instructions.changes or (instructions.orders and self._journal.is_shared):
            await self._commit(self._journal.encode(instructions.changes, now))
            self.vitals.commits.add(self.now() - stepped_at)
            self.holdings.add(instructions.changes.growth)
        for effect in effects:
            effect()
        for key in keys:
            self.notify(key)

    async def _commit(self, batch: Batch) -> None:
        """Waking a thread, and being woken by it, takes about as long as a quick disk does."""
        brief = self._disk_is_quick and not self._journal.is_shared and is_small(batch)
        self._disk_is_quick, began = False, time.monotonic()
        await self.write(lambda journal: journal.commit(batch), brief=brief)
        self._disk_is_quick = time.monotonic() - began < _QUICK_COMMIT_SECONDS

    def _recover(self, error: Exception, waiting: list[asyncio.Future[None]]) -> None:
        """The core is ahead of the journal. Nothing of that got out, so go back to the journal."""
        refusal: SlacktideError
        if isinstance(error, JournalError):
            log.error("going back to the last commit", cause=str(error))
            refusal = JournalError(f"nothing was changed: the server {error}")
        else:
            log.error("going back to the last commit", exc_info=error)
            self.vitals.faults += 1
            refusal = Unreachable("the server is recovering from a fault")
        self._refuse(waiting, refusal)
        self._suspect = False
        self.cluster = self._load()
        for listener in self.listeners:
            listener.reset()

    def _refuse(self, waiting: list[asyncio.Future[None]], refusal: SlacktideError) -> None:
        for waiter in (*waiting, *self._waiting):
            if not waiter.done():
                waiter.set_exception(refusal)
        self._waiting = []

    def _load(self) -> Cluster:
        snapshot = self._journal.load(self.now())
        cluster = Cluster(
            self.config.policy,
            self.now(),
            lease_seconds=self.config.node_lease_seconds,
            snapshot=snapshot,
            seed=secrets.randbits(32),
        )
        cluster.jobs.check_room = self.holdings.check
        return cluster

    def _follow_quota(self) -> None:
        self.holdings.set_quota(self.config.user_storage_bytes or self._default_quota_bytes)
        self.cluster.jobs.over_quota = self.holdings.over

    def _step_within(self, seconds: float) -> None:
        if seconds <= 0:
            self._due.set()
        else:
            now = self.now()
            self._alarm.ring_by(now + seconds, now)

    async def _prune(self, before: float) -> None:
        await self._in_steps(lambda journal: journal.archive.count(self._opened_at))
        await self._in_steps(lambda journal: journal.archive.prune(before))
        self.notify(PRUNED)
        await self.write(lambda journal: journal.prune_history(before))
        await self.write(lambda journal: journal.commit(usage.ageing(self.now())))

    async def _in_steps(self, step: Callable[[Journal], bool]) -> None:
        more = True
        while more:
            async with self.archive_lock:
                more = await self.write(step)


async def wait_for(changed: asyncio.Event, seconds: float) -> None:
    """Return when the event is set or the time is up, and leave the event clear."""
    timer = asyncio.get_running_loop().call_later(seconds, changed.set)
    try:
        await changed.wait()
    finally:
        timer.cancel()
    changed.clear()
