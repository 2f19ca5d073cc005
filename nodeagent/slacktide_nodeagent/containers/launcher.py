"""This is the agent's part in a container task: it prepares one, and removes what is left."""

import asyncio
import contextlib
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import structlog

from slacktide._formats.images import is_image_file
from slacktide._formats.units import format_duration
from slacktide._protocol.messages import Ending, EndKind, Launch
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.containers import apptainer, policy, pull
from slacktide_nodeagent.containers.plan import (
    ATTEMPT_LABEL,
    CHECKPOINT_INSIDE,
    NODE_LABEL,
    SCRATCH,
    ContainerPlan,
    limits_within_ours,
)
from slacktide_nodeagent.containers.runtimes import find_runtimes
from slacktide_nodeagent.environment import own_environment
from slacktide_nodeagent.gpus.vendors import AMD
from slacktide_nodeagent.inputs.stager import Stager
from slacktide_nodeagent.keeper.protocol import Event, Exited, Kept, Spawn
from slacktide_nodeagent.spawns import Placing
from slacktide_nodeagent.task_folders import CHECKPOINT
from slacktide_nodeagent.threads import in_thread
from slacktide_nodeagent.workdir import WorkDir

log = structlog.get_logger()

_RUNNER = [sys.executable, "-P", "-m", "slacktide_nodeagent.containers.runner"]
_SWEEP_WAIT_SECONDS = 10.0
_SWEEP_RETRY_SECONDS = 2.0


class Containers:
    def __init__(
        self,
        settings: AgentSettings,
        work: WorkDir,
        stager: Stager,
        on_done: Callable[[int, Ending | None], None],
        *,
        shares_home: bool,
    ) -> None:
        self._runtimes = find_runtimes(settings, os.environ, shares_home=shares_home)
        # Outermost first, so that one mount serves the folders within it.
        self._folders = sorted({*settings.allow_mounts, *settings.data} - {"/"}, key=len)
        self._timeout = settings.fetch_timeout
        self._node_id = work.node_id
        self._stager = stager
        self._on_done = on_done
        # A node that has never run a container never calls an engine.
        self._work = work
        self._used = work.state / "containers-used"
        self._preparing: dict[int, asyncio.Task[None]] = {}
        self._pulls: dict[str, asyncio.Future[None]] = {}
        self._inputs: dict[int, dict[str, policy.SharedInput]] = {}
        self._kept: set[int] = set()
        self._sweeping: asyncio.Task[None] | None = None

    def uses_apptainer(self, image: str) -> bool:
        return is_image_file(image) or self._runtimes.prefers_apptainer

    def prepare(self, launch: Launch, image: str, account: Account | None) -> None:
        """Get the image and the inputs. `on_done` follows, unless the attempt is released."""
        policy.check_image(image, self._runtimes.allowed_images)
        if self.uses_apptainer(image) and not self._runtimes.apptainer:
            raise Refused(
                f"the node has no Apptainer to run {image} with; ask the node's operator to put "
                "it on the agent's PATH"
            )
        self._preparing[launch.attempt] = asyncio.create_task(self._prepare(launch, image, account))

    def enclose(self, spawn: Spawn, launch: Launch, placing: Placing) -> Spawn:
        """The order for a container, given the one that would run the command on the node."""
        image, gpus = launch.stage.image, placing.gpus
        assert image
        checkpoint = placing.travelling.get(CHECKPOINT, "")
        shared = self._inputs.pop(launch.attempt)
        read_only, inside = {}, []
        for place, (source, path) in enumerate(zip(launch.inputs, spawn.inputs, strict=True), 1):
            if found := shared.get(source):
                inside.append(policy.path_inside(found.path))
                read_only[policy.path_inside(found.folder)] = found.folder
            else:
                inside.append(f"/inputs/{place}/{os.path.basename(path)}")
                read_only[inside[-1]] = path
        folders = {CHECKPOINT: CHECKPOINT_INSIDE} if checkpoint else {}
        env = spawn.env | own_environment(launch, SCRATCH, inside, gpus, folders)
        # The account must be able to reach each mounted folder, whatever links led there.
        inputs = [*spawn.inputs, *(found.path for found in shared.values())]
        if self.uses_apptainer(image):
            return apptainer.enclosed(
                replace(spawn, env=env, inputs=inputs),
                program=self._runtimes.apptainer,
                image_file=self._file_of(image, placing.account),
                read_only=read_only,
                checkpoint=checkpoint,
                tmp=placing.tmp,
                gpus=gpus,
            )
        self._used.touch()
        self._work.preserve(self._used)
        self._kept.add(launch.attempt)
        plan = ContainerPlan(
            name=f"slacktide-job{launch.job}-{uuid.uuid4().hex[:12]}",
            labels={NODE_LABEL: self._node_id, ATTEMPT_LABEL: str(launch.attempt)},
            image=image,
            command=spawn.command,
            env=env,
            uid=os.geteuid() if spawn.uid is None else spawn.uid,
            gid=os.getegid() if spawn.gid is None else spawn.gid,
            groups=os.getgroups() if spawn.uid is None else spawn.groups,
            scratch=spawn.cwd,
            checkpoint=checkpoint,
            read_only=read_only,
            millicores=spawn.millicores,
            memory_bytes=spawn.memory_limit_bytes,
            gpus=[] if gpus.vendor == AMD else gpus.ids,
            amd_devices=[gpu.device for gpu in gpus.gpus if gpu.vendor == AMD],
            limits=limits_within_ours(spawn.limits),
        )
        return replace(
            spawn,
            command=_RUNNER,
            env=dict(os.environ),
            inputs=inputs,
            memory_limit_bytes=None,
            limits={},
            container=asdict(plan),
        )

    def release(self, attempt: int) -> None:
        if task := self._preparing.pop(attempt, None):
            task.cancel()
        self._inputs.pop(attempt, None)
        self._kept.discard(attempt)

    async def adopt(self, events: Sequence[Event]) -> None:
        """Given what a keeper first said, and before the server hears of any end."""
        self._kept = {int(event.key) for event in events if isinstance(event, Kept)}
        self._kept -= strays(events)
        await self._remove_strays()

    async def observe(self, events: Sequence[Event]) -> None:
        if lost := strays(events):
            self._kept -= lost
            await self._remove_strays()

    async def _remove_strays(self) -> None:
        """Remove containers that have lost their runners. If the engine is away, that goes on."""
        if not self._used.exists():
            return
        tried = asyncio.Event()
        if self._sweeping:
            self._sweeping.cancel()
        self._sweeping = asyncio.create_task(self._sweep(tried))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SWEEP_WAIT_SECONDS):
                await tried.wait()

    async def _sweep(self, tried: asyncio.Event) -> None:
        from slacktide_nodeagent.containers import engine

        while True:
            try:
                found = await in_thread(lambda: engine.containers_of(self._node_id))
                for container, attempt in found.items():
                    if attempt not in self._kept:
                        await in_thread(partial(engine.remove, container))
                return
            except Refused as refusal:
                if not tried.is_set():
                    log.warning("cannot look for stray containers yet", cause=str(refusal))
            finally:
                tried.set()
            await asyncio.sleep(_SWEEP_RETRY_SECONDS)

    async def _prepare(self, launch: Launch, image: str, account: Account | None) -> None:
        in_place = [source for source in launch.inputs if not self._stager.copies(launch, source)]
        kind, failure = EndKind.INPUT_MISSING, None
        try:
            self._inputs[launch.attempt] = {each: await self._find(each) for each in in_place}
            kind = EndKind.UNSUITABLE
            await self._get_image(image, account)
        except Refused as refusal:
            failure = Ending(kind, detail=str(refusal))
        del self._preparing[launch.attempt]
        if failure or not self._stager.begin(launch, account):
            self._on_done(launch.attempt, failure)

    async def _find(self, source: str) -> policy.SharedInput:
        try:
            async with asyncio.timeout(self._timeout):
                return await in_thread(lambda: policy.shared_input(source, self._folders))
        except TimeoutError:
            raise Refused(
                f"the input {source} gave no answer for {format_duration(self._timeout)}; ask the "
                "node's operator to look at its file system"
            ) from None

    def _file_of(self, image: str, account: Account | None) -> str:
        if is_image_file(image):
            return image
        return str(pull.file_of(image, self._work.pulled_images, account))

    async def _get_image(self, image: str, account: Account | None) -> None:
        """Tasks that want the same image share one pull, which outlives any of them."""
        if is_image_file(image):
            return
        if self.uses_apptainer(image):
            key = self._file_of(image, account)
            with contextlib.suppress(OSError):
                self._work.repair()
            get = partial(pull.get_image, self._runtimes.apptainer, image, Path(key), account)
        else:
            from slacktide_nodeagent.containers import engine

            key, get = image, partial(engine.get_image, image)
        if key not in self._pulls:
            self._pulls[key] = in_thread(get)
            self._pulls[key].add_done_callback(lambda _: self._pulls.pop(key).exception())
        await asyncio.shield(self._pulls[key])


def strays(events: Sequence[Event]) -> set[int]:
    return {int(event.key) for event in events if isinstance(event, Exited) and event.stray}
