"""The dispatcher carries out the core's instructions, and tells the core what came of them."""

import contextlib
import os
from collections.abc import Sequence

from slacktide._formats.gpu_models import GPU
from slacktide._formats.signals import signal_number
from slacktide._protocol.messages import (
    AttemptReport,
    AttemptUsage,
    Ending,
    EndKind,
    Launch,
)
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account, Accounts
from slacktide_nodeagent.checkpoints.coordinator import CheckpointCoordinator, Luggage
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.containers.launcher import Containers
from slacktide_nodeagent.core import instructions
from slacktide_nodeagent.core.attempt import HeldAttempt, Phase
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_nodeagent.files.coordinator import FileCoordinator
from slacktide_nodeagent.gangs import prepare_member
from slacktide_nodeagent.gpus.assignments import GpuAssignments
from slacktide_nodeagent.gpus.offer import GpuOffer
from slacktide_nodeagent.inputs.stager import Stager
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.logs import Logs
from slacktide_nodeagent.notes import holding_of, note_of
from slacktide_nodeagent.slurm_starts import has_spool
from slacktide_nodeagent.spawns import Placing, Spawns, umask_of
from slacktide_nodeagent.task_folders import CHECKPOINT, HOSTS, SCRATCH, SPOOL, TMP, TaskFolders
from slacktide_nodeagent.time_limit_files import TimeLimitFiles
from slacktide_nodeagent.workdir import WorkDir, declined_for_the_folder


class Dispatcher:
    def __init__(
        self,
        settings: AgentSettings,
        *,
        node: NodeCore,
        keeper: KeeperLink,
        accounts: Accounts,
        stager: Stager,
        containers: Containers,
        files: FileCoordinator,
        checkpoints: CheckpointCoordinator,
        logs: Logs,
        work: WorkDir,
        gpus: GpuOffer,
    ) -> None:
        self._settings = settings
        self._node = node
        self._keeper = keeper
        self._accounts = accounts
        self._stager = stager
        self._containers = containers
        self._files = files
        self._checkpoints = checkpoints
        self._logs = logs
        self._work = work
        self._limit_files = TimeLimitFiles(work.time_limits)
        self._spawns = Spawns(settings, str(work.task_socket), self._limit_files)
        self._folders = TaskFolders(work)
        self._gpus = GpuAssignments(gpus, os.environ)

    def repair_folder(self) -> None:
        """A failure shows where the folder is next used."""
        with contextlib.suppress(OSError, Refused):
            self._work.repair()

    def adopt(self, events: Sequence[protocol.Event], now: float) -> None:
        """Take over what a keeper holds, given all that it has said since we connected."""
        place, greeting = next(
            (place, event)
            for place, event in enumerate(events)
            if isinstance(event, protocol.Greeting)
        )
        self._spawns = Spawns(self._settings, str(self._work.task_socket), self._limit_files)
        kept = [event for event in events[:place] if isinstance(event, protocol.Kept)]
        exits = [event for event in events[:place] if isinstance(event, protocol.Exited)]
        exited = {int(event.key) for event in exits}
        kept, exits = self._files.adopt(kept, exits, self._ended)
        receipts = {int(event.key): event.receipt for event in exits if event.receipt}
        notes = {int(task.key): task.note for task in kept} | receipts
        self._folders.adopt(notes)
        self._limit_files.keep_only(notes)
        self._gpus.adopt({int(task.key): task.note for task in kept if int(task.key) not in exited})
        self._checkpoints.adopt(notes, [int(task.key) for task in kept if task.restoring], exited)
        self._stager.adopt({int(task.key): task.note["pins"] for task in kept})
        self._logs.take_stock({task.key for task in kept})
        inheritance = Inheritance(
            keeper_id=greeting.keeper_id,
            max_processes=greeting.max_processes,
            incarnation=greeting.note.get("incarnation", ""),
            epoch=greeting.note.get("epoch", 0),
            lease_until=greeting.lease_until,
            fenced=greeting.fenced,
            live=[_attempt(task) for task in kept],
            ended=list(map(_report, exits)),
            holdings={attempt: holding_of(receipt) for attempt, receipt in receipts.items()},
        )
        self._node.adopt(inheritance, now)
        self.observe(events[place + 1 :], now)

    def observe(self, events: Sequence[protocol.Event], now: float) -> None:
        for event in events:
            match event:
                case protocol.Started(key) if key.isdecimal():
                    self._checkpoints.started(int(key))
                    self._node.started(int(key), now)
                case protocol.Exited(key) if key.isdecimal():
                    self._checkpoints.exited(int(key))
                    self._gpus.release(int(key))
                    if self._folders.of(int(key)).keys() - {SPOOL}:
                        # Its files may be collected, or kept.
                        self.repair_folder()
                    if not self._files.collect(event, self._ended):
                        self._ended(event)
                case protocol.Exited():
                    self._stager.helper_exited(event)
                case protocol.Used(key, cpu_seconds, peak_memory_bytes):
                    self._node.measured(int(key), AttemptUsage(cpu_seconds, peak_memory_bytes), now)
                case protocol.Waiting(key, path) if key.isdecimal():
                    self._node.waits_for(int(key), path)
                case protocol.Dumped():
                    self._checkpoints.dumped(event)
                case protocol.LeaseEnded():
                    self._node.lease_ended(now)

    def carry_out(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.LineUp() | instructions.Start() | instructions.Fetch():
                self._begin(instruction, instruction.launch)
            case instructions.Release(attempt):
                self._containers.release(attempt)
                self._stager.release(attempt)
                self._files.release(attempt)
                self._checkpoints.release(attempt)
                self._folders.release(attempt)
                self._limit_files.release(attempt)
                self._gpus.release(attempt)
            case instructions.RecallFollowers(attempts, detail):
                self._keeper.queue(protocol.Recall(list(map(str, attempts)), detail))
            case instructions.UpdateHolding(attempt, holding):
                self._keeper.queue(protocol.Update(str(attempt), holding.frozen, note_of(holding)))
            case instructions.SetTimeLimit(attempt, seconds):
                file = self._limit_files.path(attempt)
                self._keeper.queue(protocol.Retime(str(attempt), seconds, file))
            case instructions.StopAttempt():
                self._stop(instruction)
            case instructions.Save():
                self._checkpoints.save(instruction)
            case instructions.AbortSave(attempt):
                self._checkpoints.abort(attempt)
            case instructions.SignalAttempt(order):
                number, among = (
                    signal_number(order.signal),
                    (order.command_only, order.other_sessions_only),
                )
                self._keeper.queue(protocol.Signal(str(order.attempt), number, *among))
            case instructions.WarnAttempt(attempt, eviction):
                number = self._settings.eviction_signal_number
                warning = protocol.Warn(str(attempt), number, eviction.stop_at, eviction.reason)
                self._keeper.queue(warning)
            case instructions.ForgetAttempts(attempts):
                self._keeper.queue(protocol.Forget(list(map(str, attempts))))
                self._files.forget(attempts)
            case instructions.RenewLease(until, reconciled, incarnation, epoch):
                self._logs.belong_to(incarnation)
                note = {"incarnation": incarnation, "epoch": epoch}
                self._keeper.queue(protocol.Renew(until, reconciled, note))

    def _ended(self, exited: protocol.Exited) -> None:
        attempt, successor = int(exited.key), int(exited.successor or 0) or None
        self._logs.ended(attempt, exited.stdout_bytes, exited.stderr_bytes)
        ending, usage, spoiled = _ending(exited), _usage(exited), not exited.receipt
        self._node.ended(attempt, ending, exited.run_seconds, usage, successor, spoiled=spoiled)

    def _begin(self, instruction: instructions.Instruction, launch: Launch) -> None:
        try:
            account = self._accounts.of(launch.template.user)
            if isinstance(instruction, instructions.LineUp | instructions.Start):
                self._start(instruction, account)
            elif launch.saved and not self._folders.of(launch.attempt):
                luggage = self._luggage(launch, account)
                self._checkpoints.fetch(launch, luggage, lambda: self._begin(instruction, launch))
            elif launch.template.has_files and SCRATCH not in self._folders.of(launch.attempt):
                scratch = self._folders.make(launch.attempt, SCRATCH, account)
                self._files.deliver(
                    launch.attempt,
                    scratch,
                    account,
                    lambda: self._begin(instruction, launch),
                    umask=umask_of(launch.template),
                )
            elif launch.stage.image:
                self._containers.prepare(launch, launch.stage.image, account)
            elif not self._stager.begin(launch, account):
                self._node.inputs_ready(launch.attempt)
        except Refused as refusal:
            self._node.ended(launch.attempt, Ending(EndKind.UNSUITABLE, detail=str(refusal)))
        except OSError as error:
            self._node.ended(launch.attempt, declined_for_the_folder(error, self._work))

    def _start(
        self, order: instructions.LineUp | instructions.Start, account: Account | None
    ) -> None:
        launch, holding, template = order.launch, order.holding, order.launch.template
        millicores = max(
            template.millicores, self._node.millicores if template.stage.exclusive else 0
        )
        placing = Placing(holding, account, self._logs.stem(launch.attempt), millicores)
        placing.waits = isinstance(order, instructions.LineUp)
        if template.job_spec.streamed:
            placing.unread_limit_bytes = self._logs.expect_reader(launch.attempt)
        if not template.stage.cwd:
            placing.scratch = self._folders.make(launch.attempt, SCRATCH, account)
        if holding.terms and (luggage := self._luggage(launch, account)).travelling:
            placing.luggage = luggage
            placing.image = self._checkpoints.expect(launch.attempt, luggage)
        if launch.hosts:
            placing.hosts = self._folders.make(launch.attempt, HOSTS, account)
            launch = prepare_member(launch, placing.hosts, placing.travelling.get(CHECKPOINT, ""))
        if has_spool(launch):
            placing.spool = self._folders.make(launch.attempt, SPOOL, account)
        if launch.inputs:
            placing.inputs, placing.pins = self._stager.staged(launch)
        placing.gpus = self._gpus.take(launch.attempt, len(holding.devices.get(GPU, ())))
        if template.stage.image and self._containers.uses_apptainer(template.stage.image):
            placing.tmp = self._folders.make(launch.attempt, TMP, account)
        if template.stage.collect:
            self._files.expect(launch, account, placing.note)
        if template.stage.image:
            spawn = self._spawns.whole(launch, placing)
            self._keeper.queue(self._containers.enclose(spawn, launch, placing))
        else:
            for command in self._spawns.brief(launch, placing):
                self._keeper.queue(command)

    def _luggage(self, launch: Launch, account: Account | None) -> Luggage:
        return Luggage(self._folders.make_travelling(launch, account), account)

    def _stop(self, order: instructions.StopAttempt) -> None:
        stop = protocol.Stop(str(order.attempt), order.kind, order.detail)
        stop.signal = signal_number(order.signal or "TERM")
        stop.grace_seconds, stop.despite_hold = order.grace_seconds, bool(order.grace_seconds)
        if order.receipt:
            stop.receipt = self._checkpoints.receipt(order.attempt, order.receipt)
        self._keeper.queue(stop)
        self._files.stop(order.attempt, order.kind, order.detail)


def _attempt(task: protocol.Kept) -> HeldAttempt:
    return HeldAttempt(
        int(task.key),
        holding_of(task.note),
        Phase.STARTING if task.restoring else Phase.RUNNING,
        stopping=task.stopping,
        earlier_run_seconds=task.run_seconds,
    )


def _report(exited: protocol.Exited) -> AttemptReport:
    return AttemptReport(
        int(exited.key),
        exited.started,
        run_seconds=exited.run_seconds,
        ending=_ending(exited),
        usage=_usage(exited),
    )


def _usage(exited: protocol.Exited) -> AttemptUsage:
    return AttemptUsage(exited.cpu_seconds, exited.peak_memory_bytes)


def _ending(exited: protocol.Exited) -> Ending:
    return Ending(
        EndKind(exited.kind),
        exited.exit_code,
        exited.detail,
        exited.stdout_bytes,
        exited.stderr_bytes,
        exited.stdout_tail.encode("latin-1"),
        exited.stderr_tail.encode("latin-1"),
    )
