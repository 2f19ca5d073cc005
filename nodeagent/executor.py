"""Carries out the core's instructions through the keeper, and tells the core what came of them."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from nodeagent.accounts import Account, Accounts
from nodeagent.config import AgentSettings
from nodeagent.containers.launcher import Containers
from nodeagent.core import instructions
from nodeagent.core.attempt import Attempt, Phase, Standing
from nodeagent.core.messages import AttemptReport, Ending, EndKind, Hold, Launch
from nodeagent.core.node import Inheritance, Node
from nodeagent.environment import GPU, gpu_names, output_path, task_environment
from nodeagent.files.courier import Courier
from nodeagent.inputs.stager import Stager
from nodeagent.keeper import protocol
from nodeagent.keeper_link import KeeperLink
from nodeagent.logs import Logs
from nodeagent.workdir import discard
from slacktide.errors import Refused

_STANDING_FIELDS = [field.name for field in fields(Standing)]


class Executor:
    def __init__(
        self,
        settings: AgentSettings,
        *,
        node: Node,
        keeper: KeeperLink,
        accounts: Accounts,
        stager: Stager,
        containers: Containers,
        courier: Courier,
        logs: Logs,
        scratch: Path,
    ) -> None:
        self._settings = settings
        self._node = node
        self._keeper = keeper
        self._accounts = accounts
        self._stager = stager
        self._containers = containers
        self._courier = courier
        self._logs = logs
        self._scratch = scratch
        self._scratch_of: dict[int, str] = {}
        self._gpus = gpu_names(settings.resources.get(GPU, 0), os.environ)

    def adopt(self, events: Sequence[protocol.Event], now: float) -> None:
        """Take over what a keeper holds, given all that it has said since we connected."""
        place, greeting = next(
            (place, event)
            for place, event in enumerate(events)
            if isinstance(event, protocol.Greeting)
        )
        kept = [event for event in events[:place] if isinstance(event, protocol.Kept)]
        exits = [event for event in events[:place] if isinstance(event, protocol.Exited)]
        kept, exits = self._courier.adopt(kept, exits, self._ended)
        self._scratch_of = {int(task.key): task.note["scratch"] for task in kept}
        for leftover in set(self._scratch.iterdir()) - set(map(Path, self._scratch_of.values())):
            discard(leftover)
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
            ended=[
                AttemptReport(int(e.key), e.started, run_seconds=e.run_seconds, ending=_ending(e))
                for e in exits
            ],
        )
        self._node.adopt(inheritance, now)
        self.observe(events[place + 1 :], now)

    def observe(self, events: Sequence[protocol.Event], now: float) -> None:
        for event in events:
            match event:
                case protocol.Started(key) if key.isdecimal():
                    self._node.started(int(key), now)
                case protocol.Exited(key) if key.isdecimal():
                    if not self._courier.collect(event, self._ended):
                        self._ended(event)
                case protocol.Exited():
                    self._stager.helper_exited(event)
                case protocol.LeaseEnded():
                    self._node.lease_ended(now)

    def carry_out(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.Fetch(launch) | instructions.Start(launch):
                self._begin(instruction, launch)
            case instructions.Update(attempt, standing):
                self._keeper.send(
                    protocol.Update(str(attempt), bool(standing.holds), _note(standing))
                )
            case instructions.Stop(attempt, kind, detail):
                self._keeper.send(protocol.Stop(str(attempt), kind, detail))
                self._courier.stop(attempt, kind, detail)
            case instructions.Warn(attempt, eviction):
                number = self._settings.eviction_signal_number
                warning = protocol.Warn(str(attempt), number, eviction.stop_at, eviction.reason)
                self._keeper.send(warning)
            case instructions.Release(attempt):
                self._containers.release(attempt)
                self._stager.release(attempt)
                self._courier.release(attempt)
                if scratch := self._scratch_of.pop(attempt, ""):
                    discard(Path(scratch))
            case instructions.Forget(attempts):
                self._keeper.send(protocol.Forget(list(map(str, attempts))))
                self._courier.forget(attempts)
            case instructions.Renew(until, reconciled, incarnation, epoch):
                self._logs.belong_to(incarnation)
                note = {"incarnation": incarnation, "epoch": epoch}
                self._keeper.send(protocol.Renew(until, reconciled, note))

    def _ended(self, exited: protocol.Exited) -> None:
        self._logs.ended(int(exited.key), exited.stdout_bytes, exited.stderr_bytes)
        self._node.ended(int(exited.key), _ending(exited), exited.run_seconds)

    def _begin(self, instruction: instructions.Instruction, launch: Launch) -> None:
        try:
            account = self._accounts.of(launch.template.user)
            if isinstance(instruction, instructions.Start):
                spawn = self._spawn(launch, instruction.standing, account)
                self._courier.expect(launch, account, spawn.note)
                self._keeper.send(spawn)
            elif launch.template.has_files and launch.attempt not in self._scratch_of:
                scratch = self._make_scratch(launch.attempt, account)
                self._courier.deliver(
                    launch.attempt, scratch, account, lambda: self._begin(instruction, launch)
                )
            elif launch.template.image:
                self._containers.prepare(launch, account)
            elif not self._stager.begin(launch, account):
                self._node.inputs_ready(launch.attempt)
        except Refused as refusal:
            self._node.ended(launch.attempt, Ending(EndKind.UNSUITABLE, str(refusal)))
        except OSError as error:
            detail = f"the node cannot make a scratch folder: {error.strerror}"
            self._node.ended(launch.attempt, Ending(EndKind.START_FAILED, detail))

    def _spawn(self, launch: Launch, standing: Standing, account: Account | None) -> protocol.Spawn:
        template = launch.template
        scratch = "" if template.cwd else self._make_scratch(launch.attempt, account)
        cwd = template.cwd or scratch
        inputs, pins = self._stager.staged(launch)
        gpus = [self._gpus[unit] for unit in standing.devices.get(GPU, ())] if self._gpus else None
        spawn = protocol.Spawn(
            key=str(launch.attempt),
            command=list(template.command),
            env=task_environment(
                launch, node=self._settings.name, cwd=cwd, inputs=inputs, gpus=gpus
            ),
            cwd=cwd,
            inputs=inputs,
            stdout=template.stdout and output_path(template.stdout, launch),
            stderr=template.stderr and output_path(template.stderr, launch),
            log=self._logs.stem(launch.attempt),
            log_limit_bytes=self._settings.log_limit,
            time_limit_seconds=template.time_limit_seconds,
            memory_limit_bytes=template.memory_bytes if template.enforce_memory else None,
            grace_seconds=self._settings.kill_grace,
            note={**_note(standing), "scratch": scratch, "pins": pins},
        )
        if account:
            spawn.uid, spawn.gid, spawn.groups = account.uid, account.gid, account.groups
        return self._containers.enclose(spawn, launch, gpus) if template.image else spawn

    def _make_scratch(self, attempt: int, account: Account | None) -> str:
        if attempt in self._scratch_of:
            return self._scratch_of[attempt]
        folder = self._scratch_of[attempt] = tempfile.mkdtemp(
            prefix=f"{attempt}-", dir=self._scratch
        )
        if account:
            os.chown(folder, account.uid, account.gid)
        return folder


def _note(standing: Standing) -> dict[str, Any]:
    note = {name: getattr(standing, name) for name in _STANDING_FIELDS}
    return note | {"holds": sorted(standing.holds)}


def _attempt(task: protocol.Kept) -> Attempt:
    stored = {name: task.note[name] for name in _STANDING_FIELDS if name in task.note}
    stored["holds"] = frozenset(map(Hold, stored["holds"]))
    return Attempt(
        int(task.key),
        Standing(**stored),
        Phase.RUNNING,
        stopping=task.stopping,
        earlier_run_seconds=task.run_seconds,
    )


def _ending(exited: protocol.Exited) -> Ending:
    return Ending(
        EndKind(exited.kind),
        exited.detail,
        exited.exit_code,
        exited.stdout_bytes,
        exited.stderr_bytes,
        exited.stdout_tail.encode("latin-1"),
        exited.stderr_tail.encode("latin-1"),
    )
