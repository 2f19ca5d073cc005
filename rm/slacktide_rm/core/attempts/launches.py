"""This module writes what a node needs in order to start an attempt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from slacktide._protocol.messages import Hold, Launch, Template

if TYPE_CHECKING:
    from slacktide_rm.core.attempts.live import LiveAttempt

# Given a node's name, this says where its peers reach it.
AddressOf = Callable[[str], str]


def template_of(live: LiveAttempt) -> Template:
    record, stage, shape = live.manager.record, live.stage, live.allocation.shape
    return Template(
        record.id,
        record.user,
        record.priority,
        shape.millicores,
        shape.memory_bytes,
        stage.has_files,
        live.manager.spec,
        replace(stage.spec, command=live.task.command) if live.task.command else stage.spec,
    )


def launch_of(live: LiveAttempt, template: Template, address_of: AddressOf) -> Launch:
    task, attempt = live.task, live.attempt
    launch = Launch(
        attempt.id,
        template,
        task.index,
        task.attempts,
        live.stage.input_of(task.index),
        attempt.revision,
        Hold.PREEMPT in attempt.holds,
        attempt.follows or 0,
        live.stage.items.variables(task.index),
        task.saved,
        task.kept_run_seconds - task.forgiven_seconds,
    )
    if live.gang:
        launch.hosts = _hosts([member.attempt.node for member in live.gang], address_of)
        launch.member = live.gang.index(live)
    return launch


def _hosts(names: list[str], address_of: AddressOf) -> list[tuple[str, str]]:
    """Nodes that all share one machine meet on loopback, whatever becomes of its network."""
    addresses = list(map(address_of, names))
    if len(set(addresses)) == 1:
        addresses = ["127.0.0.1"] * len(names)
    return list(zip(names, addresses, strict=True))
