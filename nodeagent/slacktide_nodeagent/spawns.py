"""Turns launches into orders for the keeper. What one shares with the last is not sent again."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from slacktide._formats.output_files import earlier_suffix, output_path
from slacktide_nodeagent.accounts import Account, own_account
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.core.attempt import Holding
from slacktide_nodeagent.core.messages import Launch, Template
from slacktide_nodeagent.environment import own_environment, shared_environment
from slacktide_nodeagent.keeper import protocol

STANDING_FIELDS = [field.name for field in fields(Holding)]


@dataclass(slots=True)
class Placing:
    """What an attempt has on this node."""

    standing: Holding
    account: Account | None
    log: str
    # What it may use, which is the whole node if it is exclusive.
    millicores: int
    scratch: str = ""
    inputs: Sequence[str] = ()
    pins: Sequence[str] = ()
    gpus: Sequence[str] | None = None
    # It waits in the convoy of the attempt that its launch follows.
    waits: bool = False
    unread_limit_bytes: int | None = None

    @property
    def note(self) -> dict[str, Any]:
        return note_of(self.standing) | {"scratch": self.scratch, "pins": self.pins}


class Spawns:
    """For one connection to a keeper."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        # The keeper's model, and what its parts were made from.
        self._model: dict[str, Any] = {}
        self._template: Template | None = None
        self._basis: tuple[object, ...] = ()
        self._env_basis: tuple[object, ...] = ()

    def whole(self, launch: Launch, placing: Placing) -> protocol.Spawn:
        """Its environment has only the part that tasks share."""
        shared = self._shared(launch, placing) | self._environment(launch.template, placing)
        return protocol.Spawn(**shared | _own(launch, placing, self._settings.name))

    def brief(self, launch: Launch, placing: Placing) -> list[protocol.Command]:
        template, orders = launch.template, list[protocol.Command]()
        basis = (
            *(placing.account, placing.standing, placing.scratch, placing.pins),
            *(placing.millicores, placing.unread_limit_bytes, launch.number),
        )
        same = template is self._template and basis == self._basis
        if not same and (changes := self._changes(launch, placing)):
            self._model |= changes
            orders.append(protocol.Model(changes))
        self._template, self._basis = template, basis
        env = own_environment(launch, template.cwd or placing.scratch, placing.inputs, placing.gpus)
        orders.append(protocol.SpawnLike(_own(launch, placing, self._settings.name), env))
        return orders

    def _changes(self, launch: Launch, placing: Placing) -> dict[str, Any]:
        shared, template = self._shared(launch, placing), launch.template
        env_basis = (
            *(template.env, template.chosen_variables, template.exclusive),
            *(placing.account, placing.millicores),
        )
        if env_basis != self._env_basis:
            self._env_basis = env_basis
            shared |= self._environment(template, placing)
        return dict(item for item in shared.items() if item not in self._model.items())

    def _environment(self, template: Template, placing: Placing) -> dict[str, Any]:
        account = placing.account or own_account()
        shared = shared_environment(template, account, self._settings.name, placing.millicores)
        return {"env": shared.env, "path_variables": shared.path_variables}

    def _shared(self, launch: Launch, placing: Placing) -> dict[str, Any]:

        template, account = launch.template, placing.account
        return {
            "command": list(template.command),
            "cwd": template.cwd or placing.scratch,
            "uid": account and account.uid,
            "gid": account and account.gid,
            "groups": account.groups if account else [],
            "log_limit_bytes": self._settings.log_limit,
            "time_limit_seconds": template.time_limit_seconds,
            "memory_limit_bytes": template.memory_bytes if template.enforce_memory else None,
            "millicores": placing.millicores,
            "grace_seconds": self._settings.kill_grace,
            "note": placing.note,
            "umask": umask_of(template),
            "limits": template.limits,
            "append": template.append,
            "reserved_memory_bytes": template.memory_bytes,
            "unread_limit_bytes": placing.unread_limit_bytes,
            "earlier_suffix": earlier_suffix(launch.number - 1) if launch.number > 1 else "",
        }


def umask_of(template: Template) -> int:
    return 0o022 if template.umask is None else template.umask


def note_of(standing: Holding) -> dict[str, Any]:
    note = {name: getattr(standing, name) for name in STANDING_FIELDS}
    note["holds"] = sorted(standing.holds)
    return note


def _own(launch: Launch, placing: Placing, node: str) -> dict[str, Any]:
    own: dict[str, Any] = {"key": str(launch.attempt), "log": placing.log}
    if placing.waits:
        own["behind"] = str(launch.follows)
    if placing.inputs:
        own["inputs"] = placing.inputs
    template = launch.template
    for stream, pattern in (("stdout", template.stdout), ("stderr", template.stderr)):
        if pattern:
            own[stream] = output_path(
                pattern,
                job=template.job,
                stage=template.stage,
                task=launch.index,
                attempt=launch.number,
                node=node,
            )
    return own
