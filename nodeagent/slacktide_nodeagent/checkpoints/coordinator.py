"""This does the slow parts of a move: the keeper's dump, and the copies to and from the store."""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import structlog

from slacktide._protocol.messages import Ending, EndKind, Launch, SavedState
from slacktide.errors import Refused
from slacktide.spec import Checkpoint
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.checkpoints.ability import MoveAbility
from slacktide_nodeagent.core.attempt import Holding
from slacktide_nodeagent.core.instructions import Save
from slacktide_nodeagent.core.node import NodeCore
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper.checkpoint import movability
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.notes import note_of
from slacktide_nodeagent.store.client import BlobLost, Folder, StoreClient, StoreFailed
from slacktide_nodeagent.task_folders import CHECKPOINT
from slacktide_nodeagent.workdir import WorkDir, discard

log = structlog.get_logger()

_IMAGE = "image"
# A smaller image has arrived before the node could tell that it cannot use it.
_WORTH_CHECKING_BYTES = 256 * 2**20


@dataclass(frozen=True, slots=True)
class Luggage:
    """These are the folders that go in an attempt's checkpoint. The keeper's note has them too."""

    travelling: dict[str, str]
    account: Account | None = None

    @property
    def folders(self) -> dict[str, Folder]:
        return {name: Folder(path, self.account) for name, path in self.travelling.items()}

    @property
    def note(self) -> dict[str, Any]:
        note: dict[str, Any] = msgspec.to_builtins(self)
        return note


class CheckpointCoordinator:
    def __init__(
        self,
        work: WorkDir,
        node: NodeCore,
        keeper: KeeperLink,
        store: StoreClient,
        settle: Callable[[], None],
        save_timeout: float,
    ) -> None:
        self._work = work
        self._node = node
        self._keeper = keeper
        self._store = store
        self._settle = settle
        self._timeout = save_timeout
        self._ability = MoveAbility()
        self._probe: asyncio.Task[None] | None = None
        self._luggage: dict[int, Luggage] = {}
        # Those whose processes have ended.
        self._exited: set[int] = set()
        self._saves: dict[int, asyncio.Task[None]] = {}
        self._fetches: dict[int, asyncio.Task[None]] = {}
        self._unfinished: set[asyncio.Task[None]] = set()
        # The folder of each attempt's dump, and the keeper's answer.
        self._dumps: dict[int, tuple[str, asyncio.Future[protocol.Dumped]]] = {}
        # The folder that each attempt is restored from, until it has started.
        self._images: dict[int, str] = {}

    @property
    def obstacle(self) -> str:
        return self._ability.obstacle

    def probe(self, on_obstacle: Callable[[], None]) -> None:
        """`on_obstacle` is called when one is found, and when it has gone."""
        self._probe = asyncio.create_task(self._ability.find_out(on_obstacle))

    async def close(self) -> None:
        tasks = [*self._unfinished, *filter(None, [self._probe])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def adopt(
        self, notes: Mapping[int, Mapping[str, Any]], restoring: Collection[int], exited: set[int]
    ) -> None:
        """Images that no task is being restored from are deleted."""
        self._luggage = {
            attempt: msgspec.convert(note, Luggage)
            for attempt, note in notes.items()
            if "travelling" in note
        }
        self._exited = exited & self._luggage.keys()
        self._images = {attempt: notes[attempt]["image"] for attempt in restoring}
        for leftover in set(self._work.images.iterdir()) - set(map(Path, self._images.values())):
            discard(leftover)

    def expect(self, attempt: int, luggage: Luggage) -> str:
        """Call this before the task is spawned. Returns the image to restore it from, if any."""
        self._luggage[attempt] = luggage
        return self._images.get(attempt, "")

    def receipt(self, attempt: int, holding: Holding) -> dict[str, Any]:
        """All that the next agent needs to finish with a task that has exited."""
        luggage = self._luggage.get(attempt)
        return note_of(holding) | (luggage.note if luggage else {})

    def started(self, attempt: int) -> None:
        if image := self._images.pop(attempt, ""):
            discard(Path(image))

    def dumped(self, event: protocol.Dumped) -> None:
        image, answer = self._dumps.get(int(event.key), ("", None))
        if answer and image == event.image and not answer.done():
            answer.set_result(event)

    def exited(self, attempt: int) -> None:
        if attempt in self._luggage:
            self._exited.add(attempt)
            if dump := self._dumps.get(attempt):
                self.dumped(protocol.Dumped(str(attempt), dump[0], failure="it had ended"))

    def save(self, order: Save) -> None:
        self._saves[order.attempt] = self._start(self._save(order))

    def abort(self, attempt: int) -> None:
        if task := self._saves.pop(attempt, None):
            task.cancel()
        if self._dumps.pop(attempt, None):
            self._keeper.queue(protocol.Resume(str(attempt)))

    def fetch(self, launch: Launch, luggage: Luggage, then: Callable[[], None]) -> None:
        """Fill its folders from its checkpoint and call `then`, or else end the attempt."""

        async def fill() -> None:
            try:
                await self._get(launch, luggage)
            except (StoreFailed, Refused, OSError) as error:
                lost = isinstance(error, BlobLost)
                kind = EndKind.CHECKPOINT_LOST if lost else EndKind.CANNOT_RESTORE
                self._node.ended(launch.attempt, Ending(kind, detail=_words(error)))
            else:
                then()
            del self._fetches[launch.attempt]
            self._settle()

        self._fetches[launch.attempt] = self._start(fill())

    def release(self, attempt: int) -> None:
        if self._unfinished or self._luggage:
            self.abort(attempt)
            if task := self._fetches.pop(attempt, None):
                task.cancel()
            self._luggage.pop(attempt, None)
            self._exited.discard(attempt)
        self.started(attempt)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._unfinished.add(task := asyncio.create_task(work))
        task.add_done_callback(self._unfinished.discard)
        return task

    async def _save(self, order: Save) -> None:
        attempt, began = order.attempt, time.monotonic()
        try:
            if order.checkpoint is Checkpoint.PROCESS:
                (key, size_bytes), needs = await self._put_processes(attempt)
            else:
                (key, size_bytes), needs = await self._put_folder(attempt), b""
        except (StoreFailed, Refused, OSError) as error:
            del self._saves[attempt]
            self.abort(attempt)
            self._node.save_failed(attempt, _words(error), protocol.lease_clock())
        else:
            del self._saves[attempt]
            self._dumps.pop(attempt, None)
            state = SavedState(key, size_bytes, time.monotonic() - began, order.run_seconds, needs)
            self._node.saved(attempt, state, protocol.lease_clock())
        self._settle()

    async def _put_folder(self, attempt: int) -> tuple[str, int]:
        luggage = self._luggage[attempt]
        with os.scandir(luggage.travelling[CHECKPOINT]) as entries:
            if not any(entries):
                raise Refused("it wrote nothing in $SLACKTIDE_CHECKPOINT")
        return await self._store.put(attempt, luggage.folders, sync=True)

    async def _put_processes(self, attempt: int) -> tuple[tuple[str, int], bytes]:
        if attempt not in self._luggage:
            raise Refused("a container's processes cannot be saved: use --checkpoint self")
        await self._check_criu()
        if attempt in self._exited:
            raise Refused("it had ended")
        # Once the parent is gone, a dump that comes late finds nowhere to write.
        image = os.path.join(self._new_folder(), _IMAGE)
        answer = asyncio.Future[protocol.Dumped]()
        self._dumps[attempt] = image, answer

        async def dumped() -> None:
            if failure := (await answer).failure:
                raise Refused(failure)

        try:
            self._keeper.send(protocol.Dump(str(attempt), image, self._timeout))
            folders = {_IMAGE: Folder(image, is_image=True), **self._luggage[attempt].folders}
            blob = await self._store.put(attempt, folders, ready=dumped)
            return blob, answer.result().needs.encode()
        finally:
            discard(Path(image).parent)

    async def _get(self, launch: Launch, luggage: Luggage) -> None:
        saved, folders = launch.saved, luggage.folders
        assert saved
        check = None
        if launch.stage.checkpoint is Checkpoint.PROCESS:
            await self._check_criu()
            image = self._images[launch.attempt] = self._new_folder()
            folders[_IMAGE] = Folder(image, is_image=True)
            if saved.size_bytes >= _WORTH_CHECKING_BYTES:
                check = asyncio.create_task(movability.shortfall(saved.needs, luggage.account))
        getting = asyncio.create_task(self._store.get(launch.attempt, saved.key, folders))
        tasks = [getting, check] if check else [getting]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if check and check.done() and (shortfall := check.result()):
                raise Refused(shortfall)
            await getting
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _check_criu(self) -> None:
        if obstacle := await self._ability.known_obstacle():
            raise Refused(f"the node cannot move processes: {obstacle}")

    def _new_folder(self) -> str:
        self._work.repair()
        return tempfile.mkdtemp(dir=self._work.images)


def _words(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"the node cannot use its folders ({error.strerror})"
    return str(error)
