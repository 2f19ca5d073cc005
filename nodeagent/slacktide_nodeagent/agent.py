"""The agent is the shell around the core. It feeds in what the RM, the keeper and the host say."""

import asyncio
import contextlib
import time

import structlog

from slacktide._formats.units import format_cores, format_size
from slacktide._host.alarm import Alarm
from slacktide._protocol import wire
from slacktide._protocol.messages import Capacity, Ending, EvictionNotice, Hello, Report
from slacktide.api.v1 import agents_pb2 as pb
from slacktide_nodeagent.accounts import Accounts
from slacktide_nodeagent.cadence import TICK_SECONDS, Heartbeats, in_step, slot_before
from slacktide_nodeagent.capacity.gauge import Gauge
from slacktide_nodeagent.capacity.network import NetworkMeter
from slacktide_nodeagent.capacity.workstation import Workstation
from slacktide_nodeagent.checkpoints.coordinator import CheckpointCoordinator
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.consoles import ConsoleRelay
from slacktide_nodeagent.containers.launcher import Containers, strays
from slacktide_nodeagent.core.instructions import Eviction, Reconnect
from slacktide_nodeagent.core.node import NodeCore
from slacktide_nodeagent.disk import Disk
from slacktide_nodeagent.dispatch import Dispatcher
from slacktide_nodeagent.eviction.watcher import Watcher
from slacktide_nodeagent.files.coordinator import FileCoordinator
from slacktide_nodeagent.host_offers import with_findings
from slacktide_nodeagent.inputs.locality import LocalInputs, follow_data_folders
from slacktide_nodeagent.inputs.stager import Stager
from slacktide_nodeagent.keeper.protocol import VERSION, Event, Greeting, lease_clock
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.lifetime import Lifetime
from slacktide_nodeagent.log_queries import LogQueries
from slacktide_nodeagent.logs import Logs
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.oom_cause import excused
from slacktide_nodeagent.store.client import StoreClient
from slacktide_nodeagent.store.log_uploads import LogUploads
from slacktide_nodeagent.uplink import Uplink
from slacktide_nodeagent.workdir import WorkDir

log = structlog.get_logger()

_FAREWELL_SECONDS = 3.0
_LAST_LOGS_SECONDS = 15.0
_OUTDATED = "its keeper is of an older release, and is replaced when its tasks have ended"


class Agent:
    def __init__(
        self, settings: AgentSettings, work: WorkDir, membership: Membership, lifetime: Lifetime
    ) -> None:
        settings, gpus = with_findings(settings, shares_home=membership.shares_home)
        self._settings = settings
        self._gpu_problems = gpus.problems
        self._node_id = work.node_id
        self._lifetime = lifetime
        self._node = NodeCore(settings.resources, settings.kill_grace, settings.save_timeout)
        self._gauge = Gauge(settings)
        self._workstation = Workstation(work, settings.idle_after) if settings.idle_only else None
        self._watcher = (
            Watcher(settings, self._expect, self._may_go, self._tell_end)
            if settings.eviction_notices
            else None
        )
        # The machine also holds the server, or its owner's work.
        self._is_shared = membership.shares_home or settings.idle_only
        self._network = NetworkMeter(settings.network_interfaces, settings.network_bandwidth)
        self._keeper = KeeperLink(work.state, settings.isolation)
        self._uplink = Uplink(self, membership)
        self._consoles = ConsoleRelay(work, self._node, self._keeper, lambda: self._uplink.server)
        self._logs = Logs(work.logs, settings.logs_total)
        self._locality = LocalInputs(self._uplink.wake)
        self._stager = Stager(settings, work, self._keeper, self._locality, self._staged)
        self._containers = Containers(
            settings, work, self._stager, self._staged, shares_home=membership.shares_home
        )
        allow_root = settings.allow_root or membership.shares_home
        accounts = Accounts(
            run_as=settings.run_as, allow_root=allow_root, logged_in_as=membership.logged_in_as
        )
        self._log_queries = LogQueries(self._logs, self._keeper, accounts, self._uplink.wake)
        self._log_uploads = LogUploads(self._logs, membership, self._is_here_to_stay)
        store = StoreClient(membership, lambda: self._node.incarnation)
        self._checkpoints = CheckpointCoordinator(
            work, self._node, self._keeper, store, self._settle, settings.save_timeout
        )
        self._disk = Disk(work.path)
        self._files = FileCoordinator(settings, work, membership, self._node, self._settle)
        self._dispatcher = Dispatcher(
            settings,
            node=self._node,
            keeper=self._keeper,
            accounts=accounts,
            stager=self._stager,
            containers=self._containers,
            files=self._files,
            checkpoints=self._checkpoints,
            logs=self._logs,
            work=work,
            gpus=gpus,
        )
        self._size = (-1, -1)
        self._heartbeats = Heartbeats()
        self._must_report = True
        self._alarm = Alarm(self._settle)
        self._warned_of_crowding = False
        self._said_farewell = False
        self._emptied = asyncio.Event()
        self._parted = asyncio.Event()
        # Set also while that is not to be waited for.
        self._results_taken = asyncio.Event()

    @property
    def live(self) -> int:
        return self._node.live

    @property
    def holds_any(self) -> bool:
        return bool(self._node.live) or self._node.holds_results

    @property
    def may_connect(self) -> bool:
        return self._node.may_connect and not self._parted.is_set()

    @property
    def _fault(self) -> str:
        return _OUTDATED if self._node.keeper_is_outdated else self._disk.fault

    @property
    def _remarks(self) -> tuple[str, ...]:
        """Each part gives one short line for `slacktide nodes`, or an empty one."""
        lines = [
            self._gauge.remark,
            self._keeper.isolation_remark,
            *self._gpu_problems,
            self._watcher.remark if self._watcher else "",
        ]
        return tuple(filter(None, lines))

    async def start(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that keep the agent going. One ends only by raising."""
        # Only a hello can tell the server of an obstacle.
        self._checkpoints.probe(on_obstacle=self._uplink.hang_up)
        await self._gauge.first_reading()
        if self._watcher:
            await self._watcher.look()
        if self._workstation:
            await self._workstation.first_reading()
        self._measure()
        await self._stager.listen()
        await self._consoles.listen()
        await self._meet_keeper()
        loops = [self._follow_keeper(), self._tick(), self._uplink.run(), self._log_uploads.run()]
        loops += self._files.expire_for_ever(), self._consoles.run()
        if self._settings.cores_command:
            loops.append(self._gauge.follow_command())
        if self._watcher:
            loops.append(self._watcher.follow())
        if self._settings.data:
            loops.append(follow_data_folders(self._settings.data, self._locality))
        return [asyncio.create_task(loop) for loop in loops]

    async def is_evicted(self) -> bool:
        """Asks afresh, since a cloud may begin the shutdown as it posts the notice."""
        if self._watcher and not self._node.eviction:
            await self._watcher.look()
        return self._node.eviction is not None

    async def use_the_shutdown(self) -> None:
        if self._watcher:
            await self._watcher.use_the_shutdown(lambda: bool(self._node.live))

    async def hand_back_tasks(self, *, tell_server: bool, await_saves: bool) -> None:
        self._node.leave()
        self._files.hurry()
        self._must_report = True
        self._settle()
        if self._node.is_saving and not await_saves:
            return
        saving = self._settings.save_timeout if self._node.is_saving else 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(self._settings.kill_grace, saving) + _FAREWELL_SECONDS):
                await self._emptied.wait()
        # Connected or not: the server may hold a lease that this agent has yet to hear of.
        if tell_server:
            try:
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._parted.wait()
            except TimeoutError:
                log.warning("the server did not answer, so any lease of this node must run out")
            await self._log_uploads.finish(_LAST_LOGS_SECONDS)

    async def hand_in_results(self) -> None:
        """Until the RM has them, the keeper must stay, even with no task to keep."""
        self._must_report = True
        self._settle()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._results_taken.wait()

    async def close(self, *, quit_keeper: bool) -> None:
        await self._stager.close()
        await self._files.close()
        await self._checkpoints.close()
        await (self._keeper.quit() if quit_keeper else self._keeper.detach())

    def hello(self) -> pb.AgentMessage:
        self._locality.start_afresh()
        self._log_queries.clear()
        self._must_report, self._said_farewell = True, False
        machine = Hello(
            name=self._settings.name,
            node_id=self._node_id,
            capacity=self._capacity(),
            address=self._settings.address or self._uplink.own_address,
            rack=self._settings.rack,
            labels=self._settings.labels,
            resources=self._settings.resources,
            eviction=self._eviction(),
            fault=self._fault,
            isolation=self._keeper.isolation,
            checkpoint_obstacle=self._checkpoints.obstacle,
            remarks=self._remarks,
            end=self._end(),
        )
        return wire.write_hello(self._node.hello(machine, lease_clock()))

    def hear(self, message: pb.ServerMessage) -> None:
        match message.WhichOneof("body"):
            case "welcome":
                self._heartbeats.suit(message.welcome.lease_seconds)
                self._consoles.lease_seconds = message.welcome.lease_seconds
                self._node.welcome(wire.read_welcome(message.welcome), lease_clock())
            case "orders":
                self._node.obey(wire.read_orders(message.orders), lease_clock())
            case "console":
                self._consoles.answer(message.console)
            case "log" if message.log.keep:
                self._log_uploads.take(message.log.keep)
            case "log":
                self._log_queries.take(message.log)
        self._settle()

    def next_message(self) -> pb.AgentMessage | None:
        if not self._node.connected or self._said_farewell:
            return None
        if self._has_report():
            return wire.write_report(self._report())
        if self._log_queries:
            return pb.AgentMessage(log=self._log_queries.next_answer())
        return None

    def stream_closed(self, *, dismissed: bool) -> None:
        self._node.disconnect()
        if dismissed and self._said_farewell:
            self._parted.set()
        self._settle()

    def _is_here_to_stay(self) -> bool:
        """It has tasks that need its cores, and no reason to think that it is about to go."""
        return bool(self._node.live) and not (self._node.leaving or self._node.eviction)

    def _may_go(self) -> bool:
        is_empty = self._node.connected and not self.holds_any and self._log_uploads.is_done
        return is_empty and not self._is_shared

    def _has_report(self) -> bool:
        return self._must_report or self._locality.has_news or lease_clock() >= self._news_due

    @property
    def _news_due(self) -> float:
        return slot_before(self._node.news_due, lease_clock(), time.time())

    def _report(self) -> Report:
        now = lease_clock()
        report = self._describe(self._node.report(now))
        report.inputs = self._locality.take_news()
        self._must_report, self._said_farewell = False, report.leaving
        self._heartbeats.sent(report, now)
        return report

    def _describe(self, report: Report) -> Report:
        report.capacity, report.eviction = self._capacity(), self._eviction()
        report.fetched_bytes = self._stager.fetched_bytes
        report.fault, report.remarks = self._fault, self._remarks
        return report

    def _eviction(self) -> EvictionNotice | None:
        if (eviction := self._node.notice) is None:
            return None
        left = eviction.stop_at + self._settings.kill_grace - lease_clock()
        return EvictionNotice(eviction.reason, max(left, 0.0))

    def _end(self) -> EvictionNotice | None:
        ends = self._lifetime.notice, self._watcher.planned_end if self._watcher else None
        return min(filter(None, ends), key=lambda end: end.seconds_left, default=None)

    def _tell_end(self) -> None:
        """Only a hello can."""
        self._uplink.hang_up()

    def _expect(self, eviction: Eviction | None) -> None:
        self._node.expect(eviction)
        self._must_report = True
        self._settle()

    def _capacity(self) -> Capacity:
        return Capacity(*self._size, *self._network.reading())

    def _settle(self) -> None:
        while instructions := self._node.settle(now := lease_clock()):
            for instruction in instructions:
                if isinstance(instruction, Reconnect):
                    log.warning("connecting afresh", cause=instruction.reason)
                    self._uplink.hang_up()
                else:
                    self._dispatcher.carry_out(instruction)
        self._keeper.send()
        if self._node.crowded and not self._warned_of_crowding:
            self._warned_of_crowding = True
            log.warning(
                "running fewer tasks at once than fit: raise the open file limit (ulimit -n)"
            )
        if self._node.leaving and not self._node.live:
            self._emptied.set()
        if self._node.connected and self._node.holds_results and not self._node.live:
            self._results_taken.clear()
        else:
            self._results_taken.set()
        if self._node.connected and (self._log_queries or self._has_report()):
            self._uplink.wake()
        elif self._node.connected:
            self._alarm.ring_by(self._news_due, now)
        if now < (at := self._node.wake_at):
            self._alarm.ring_by(at, now)

    def _staged(self, attempt: int, failure: Ending | None) -> None:
        if failure:
            self._node.ended(attempt, failure)
        else:
            self._node.inputs_ready(attempt)
        self._settle()

    def _measure(self) -> None:
        fault = self._disk.fault
        self._disk.look()
        if self._disk.fault != fault:
            log.warning(self._disk.fault or "its disk has room again")
            self._must_report = True
        size = self._gauge.reading()
        if self._workstation:
            size = self._workstation.within_idle(*size, has_tasks=bool(self._node.live))
        if size != self._size:
            log.info("capacity", cores=format_cores(size[0]), memory=format_size(size[1]))
            self._size, self._must_report = size, True
            self._node.resize(*size, lease_clock())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(in_step(TICK_SECONDS, time.time()))
            self._measure()
            self._keeper.probe(lease_over=self._node.fenced)
            self._node.keeper_answers(not self._keeper.is_silent)
            if self._node.keeper_is_outdated and not self.holds_any:
                self._keeper.retire()
            self._must_report |= self._heartbeats.is_due(lease_clock(), self._describe)
            self._settle()

    async def _meet_keeper(self) -> None:
        self._dispatcher.repair_folder()
        events = await self._keeper.connect()
        greeting = next(event for event in events if isinstance(event, Greeting))
        await self._containers.adopt(events)
        self._node.keeper_is_outdated = greeting.version < VERSION
        self._dispatcher.adopt(events, lease_clock())
        if self._node.live:
            log.info("adopted running tasks", tasks=self._node.live)
        self._settle()

    async def _follow_keeper(self) -> None:
        while True:
            try:
                events = await self._keeper.receive(self._hear_keeper)
            except ConnectionError:
                self._node.keeper_lost()
                self._settle()
                await self._meet_keeper()
            else:
                await self._containers.observe(events)
                self._observe(events)

    def _hear_keeper(self, events: list[Event]) -> bool:
        """False if a container must be removed before the server hears of them."""
        if strays(events):
            return False
        self._observe(events)
        return True

    def _observe(self, events: list[Event]) -> None:
        now = time.monotonic()
        judged = [excused(event, self._gauge.memory_shrank_at, now) for event in events]
        self._dispatcher.observe(judged, lease_clock())
        if judged != events:
            # Or the server could send the task straight back to a node that is now too small.
            self._measure()
        self._settle()
