"""Defines the flags that every daemon has for its log. It is light enough for `--help`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., object])


@dataclass(slots=True)
class LogOptions:
    log_format: str = "text"
    log_level: str = "info"


# Of this process. They are set as soon as they are parsed, so that any later error follows them.
chosen = LogOptions()


def log_options(command: Command) -> Command:
    level = _option("level", ["debug", "info", "warning", "error"], "The least that is logged.")
    form = _option("format", ["text", "json"], "How each line on standard error is written.")
    return form(level(command))


def _option(name: str, choices: list[str], summary: str) -> Callable[[Command], Command]:
    variable, default = f"SLACKTIDE_LOG_{name.upper()}", getattr(LogOptions(), f"log_{name}")
    return click.option(
        f"--log-{name}",
        type=click.Choice(choices, case_sensitive=False),
        default=default,
        envvar=variable,
        is_eager=True,
        expose_value=False,
        callback=lambda _context, _parameter, value: setattr(chosen, f"log_{name}", value),
        help=f"{summary} Default: ${variable}, or {default}.",
    )
