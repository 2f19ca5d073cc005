"""This writes an attempt's holding in the note that the keeper has for the next agent."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec

from slacktide_nodeagent.core.attempt import Holding

_FIELDS = [field.name for field in fields(Holding)]


def note_of(holding: Holding) -> dict[str, Any]:
    note = {name: getattr(holding, name) for name in _FIELDS}
    note["holds"] = sorted(holding.holds)
    for name in ("terms", "departure", "saved"):
        note[name] = note[name] and msgspec.to_builtins(note[name])
    return note


def holding_of(note: Mapping[str, Any]) -> Holding:
    return msgspec.convert(note, Holding)
