"""Packs and unpacks the messages between an executor and its workers."""

import enum
import io
import pickle
import struct
import sys
import traceback
from typing import NamedTuple

import cloudpickle

from slacktide._version import __version__

# Holds the executor's credentials without their token, as JSON.
CLUSTER_VARIABLE = "SLACKTIDE_EXECUTOR_CLUSTER"
# Pickled code runs only on the Python that it came from.
DIALECT = f"Python {sys.version_info.major}.{sys.version_info.minor} with Slacktide {__version__}"
# A worker that was left without a program, and had no call, exits with this.
ABANDONED = 75

_HEADER = struct.Struct("!BQ")


class Kind(enum.IntEnum):
    # The first message on every line: the module path, and the initializer.
    SET_UP = 1
    # A call that is sent again, after a line broke, is answered again without being run again.
    CALL = 2
    # The last answer has arrived.
    FORGET = 3
    STOP = 4
    # Its number counts the worker's lines.
    READY = 5
    RETURNED = 6
    # By a call or, with no number, by the initializer.
    RAISED = 7


class Message(NamedTuple):
    kind: Kind
    number: int
    body: memoryview


class RemoteTraceback(Exception):
    """This is set as the cause of a worker's exception, so that its frames there are printed."""


def pack(kind: Kind, number: int = 0, value: object = None) -> bytes:
    # Into a file, which a large value is copied to only once.
    message = io.BytesIO()
    message.write(_HEADER.pack(kind, number))
    cloudpickle.dump(value, message)
    return message.getvalue()


def unpack(message: bytes) -> Message:
    try:
        kind, number = _HEADER.unpack_from(message)
        return Message(Kind(kind), number, memoryview(message)[_HEADER.size :])
    except (struct.error, ValueError):
        raise pickle.UnpicklingError(f"this is not a message of {DIALECT}") from None


def pack_error(number: int, error: BaseException) -> bytes:
    """The text travels apart, since not every exception survives pickling."""
    text = "".join(traceback.format_exception(error))
    try:
        pickled = cloudpickle.dumps(error)
    except Exception as trouble:
        pickled = pickle.dumps(pickle.PicklingError(f"cannot send {error!r} back: {trouble}"))
    return pack(Kind.RAISED, number, (pickled, text))


def unpack_error(body: memoryview) -> BaseException:
    pickled, text = pickle.loads(body)
    error: BaseException
    try:
        error = pickle.loads(pickled)
    except Exception as trouble:
        error = pickle.UnpicklingError(f"cannot rebuild a worker's exception: {trouble}")
    # A frozen dataclass would refuse a plain assignment.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{text.rstrip()}"))
    return error
