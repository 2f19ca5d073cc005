"""Turns launches into orders for the keeper. What a stage's tasks share is sent only once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from nodeagent.accounts import Account
from nodeagent.config import AgentSettings
from nodeagent.core.attempt import Standing
from nodeagent.core.messages import Launch, Template
from nodeagent.environment import output_path, own_environment, stage_environment
from nodeagent.keeper import protocol

STANDING_FIELDS = [field.name for field in fields(Standing)]
_MAX_MODELS = 32


@dataclass(slots=True)
class Placing:
    """What an attempt has on this node."""

    standing: Standing
    account: Account | None
    log: str
    scratch: str = ""
    inputs: Sequence[str] = ()
    pins: Sequence[str] = ()
    gpus: Sequence[str] | None = None
    # It waits in the convoy of the attempt that its launch follows.
    waits: bool = False

    @property
    def note(self) -> dict[str, Any]:
        return note_of(self.standing) | {"scratch": self.scratch, "pins": self.pins}


@dataclass(slots=True)
class _Model:
    number: int
    template: Template
    first: Placing


class Spawns:
    """For one connection to a keeper."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._models: dict[tuple[int, str], _Model] = {}

    def whole(self, launch: Launch, placing: Placing) -> protocol.Spawn:
        """With no environment."""
        return protocol.Spawn(**self._shared(launch.template, placing) | _own(launch, placing))

    def brief(self, launch: Launch, placing: Placing) -> list[protocol.Command]:
        template, orders = launch.template, list[protocol.Command]()
        model = self._models.get((template.job, template.stage))
        if not (model and _suits(model, template, placing)):
            model = self._remodel(template, placing)
            shared = self._shared(template, placing)
            shared["env"] = stage_environment(template, self._settings.name)
            orders.append(protocol.Model(model.number, shared))
        # The next launch is likely to have this very object, which is quicker to compare.
        model.template = template
        own, first = _own(launch, placing), model.first
        if placing.scratch or placing.pins or first.pins or placing.standing != first.standing:
            own["note"] = placing.note
        env = own_environment(launch, template.cwd or placing.scratch, placing.inputs, placing.gpus)
        orders.append(protocol.SpawnLike(model.number, own, env))
        return orders

    def _remodel(self, template: Template, placing: Placing) -> _Model:
        stage = template.job, template.stage
        if stage in self._models:
            number = self._models[stage].number
        elif (number := len(self._models)) == _MAX_MODELS:
            number = self._models.pop(next(iter(self._models))).number
        model = self._models[stage] = _Model(number, template, placing)
        return model

    def _shared(self, template: Template, placing: Placing) -> dict[str, Any]:
        shared = {
            "command": list(template.command),
            "env": {},
            "cwd": template.cwd,
            "log_limit_bytes": self._settings.log_limit,
            "time_limit_seconds": template.time_limit_seconds,
            "memory_limit_bytes": template.memory_bytes if template.enforce_memory else None,
            "millicores": template.millicores,
            "grace_seconds": self._settings.kill_grace,
            "note": placing.note,
        }
        if account := placing.account:
            shared.update(uid=account.uid, gid=account.gid, groups=account.groups)
        return shared


def note_of(standing: Standing) -> dict[str, Any]:
    note = {name: getattr(standing, name) for name in STANDING_FIELDS}
    note["holds"] = sorted(standing.holds)
    return note


def _suits(model: _Model, template: Template, placing: Placing) -> bool:
    same = model.template is template or model.template == template
    return same and model.first.account == placing.account


def _own(launch: Launch, placing: Placing) -> dict[str, Any]:
    own: dict[str, Any] = {"key": str(launch.attempt), "log": placing.log}
    if placing.waits:
        own["behind"] = str(launch.follows)
    if placing.scratch and not launch.template.cwd:
        own["cwd"] = placing.scratch
    if placing.inputs:
        own["inputs"] = placing.inputs
    if launch.template.stdout:
        own["stdout"] = output_path(launch.template.stdout, launch)
    if launch.template.stderr:
        own["stderr"] = output_path(launch.template.stderr, launch)
    return own
