"""The daemons' log: one line of key=value text for each event, on standard error."""

import logging
import sys

import structlog
from structlog.typing import EventDict

from slacktide._text import printable


def configure_logging(level: int = logging.INFO) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            # Plain tracebacks: the local variables of a frame may hold tokens and environments.
            structlog.processors.format_exc_info,
            _escape,
            structlog.processors.LogfmtRenderer(
                key_order=["time", "level", "event"], bool_as_flag=False
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def _escape(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {key: printable(str(value)) for key, value in event.items() if value is not None}
