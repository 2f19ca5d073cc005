"""Writes a daemon's log to standard error, a line for each event, as key=value text or JSON."""

import json
import logging
import math
import sys
import threading
import time
from datetime import UTC, datetime
from types import TracebackType

import structlog
from structlog.typing import EventDict

from slacktide._formats.text import printable
from slacktide._host.log_options import chosen

_FIRST_KEYS = ("time", "level", "event")

log = structlog.get_logger()


def configure_logging(**on_every_line: str) -> None:
    as_text = structlog.processors.LogfmtRenderer(key_order=_FIRST_KEYS, bool_as_flag=False)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            # A line that was held back brings the time of its event.
            lambda _logger, _method, event: {"time": stamp(time.time()), **on_every_line, **event},
            # Plain tracebacks: the local variables of a frame may hold tokens and environments.
            structlog.processors.format_exc_info,
            *([_as_json] if chosen.log_format == "json" else [_escape, as_text]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[chosen.log_level.upper()]
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    _take_in_the_rest()


def log_fatal(cause: str) -> None:
    if not structlog.is_configured():
        configure_logging()
    log.error("exiting", cause=cause)


def stamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _escape(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {key: printable(str(value)) for key, value in event.items() if value is not None}


def _as_json(_logger: object, _method: str, event: EventDict) -> str:
    fields = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in event.items()
        if value is not None
    }
    return json.dumps(dict.fromkeys(_FIRST_KEYS) | fields, default=str)


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say = log.error if record.levelno >= logging.ERROR else log.warning
        # asyncio goes on to print objects, whose text may hold a command or an environment.
        message = record.getMessage().partition("\n")[0]
        say("a library says", logger=record.name, message=message, exc_info=record.exc_info)


def _take_in_the_rest() -> None:
    """Python and its libraries would write to standard error in formats of their own."""
    logging.lastResort = _FromLibraries(logging.WARNING)
    logging.getLogger("py.warnings").handlers = [logging.lastResort]
    logging.captureWarnings(True)
    sys.excepthook = _uncaught
    sys.unraisablehook = lambda fault: log.error("an error was ignored", exc_info=fault.exc_value)
    threading.excepthook = lambda fault: log.error("a thread failed", exc_info=fault.exc_value)


def _uncaught(_kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    log.error("exiting after an internal error", exc_info=error)
