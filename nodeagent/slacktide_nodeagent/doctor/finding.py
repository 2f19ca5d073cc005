"""This module defines what each of the doctor's checks gives."""

import enum
from dataclasses import dataclass


class Health(enum.StrEnum):
    OK = "ok"
    # Tasks would run, with less than they could have.
    LIMITED = "limited"
    # No task would run.
    BROKEN = "broken"


@dataclass(frozen=True, slots=True)
class Finding:
    """This is one fact about the host, with the step that would mend it if it is a lack."""

    health: Health
    fact: str
    step: str = ""


def ok(fact: str) -> Finding:
    return Finding(Health.OK, fact)


def limited(fact: str, step: str) -> Finding:
    return Finding(Health.LIMITED, fact, step)


def broken(fact: str, step: str) -> Finding:
    return Finding(Health.BROKEN, fact, step)


def from_message(health: Health, message: object) -> Finding:
    """For a message of the form "cause: step"."""
    fact, _, step = str(message).rpartition(": ")
    return Finding(health, fact, step) if fact else Finding(health, step)
