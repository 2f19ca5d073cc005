"""Packs and unpacks the messages between an executor and its workers.

Several may travel as one string of bytes. The calls that do so are a *batch*, and each has a
*ticket*, a number that is new each time that the call is sent.
"""

import enum
import io
import pickle
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from slacktide._version import __version__

# Holds the executor's credentials without their token, as JSON.
CLUSTER_VARIABLE = "SLACKTIDE_EXECUTOR_CLUSTER"
# Pickled code runs only on the Python that it came from.
DIALECT = f"Python {sys.version_info.major}.{sys.version_info.minor} with Slacktide {__version__}"
# A worker that was left without a program, and had no call, exits with this.
ABANDONED = 75

# A batch is as many calls as should take this long.
BATCH_SECONDS = 0.01
# Once a batch has taken this long, to pack or to run, the rest of it is handed back.
OVERDUE_SECONDS = 2 * BATCH_SECONDS
_BATCH_BYTES = 2**20
# What the messenger passes to its worker follows its length, in so many bytes.
LENGTH_BYTES = 8

# The kind, the number, the seconds and the length of the body.
_HEADER = struct.Struct("!BQfQ")

Work = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]


class Kind(enum.IntEnum):
    # The first message on every line: the module path, and the initializer.
    SET_UP = 1
    # Of the calls that follow. Each unpickles it afresh, and its own pickle goes on from this one.
    FUNCTION = 2
    # A batch that is sent again, after a line broke, is not run again.
    CALL = 3
    # All the answers to the last batch have arrived.
    FORGET = 4
    STOP = 5
    # Its number counts the worker's lines.
    READY = 6
    RETURNED = 7
    # By a call or, with no number, by the initializer.
    RAISED = 8
    # This call and those behind it in its batch will not be started.
    HANDED_BACK = 9
    # The worker has died, in the call with this ticket or in none. It started no later one.
    DIED = 10


class Message(NamedTuple):
    kind: Kind
    number: int
    # What the call took.
    seconds: float
    body: memoryview
    # Where the body begins among the bytes that it came in.
    offset: int


class PackedBatch(NamedTuple):
    content: bytes
    # By ticket, why calls could not be pickled.
    errors: dict[int, BaseException]
    # The ticket of the first call for which there was no room or time.
    left_out: int | None


_KINDS = {kind.value: kind for kind in Kind}


class RemoteTraceback(Exception):
    """This is set as the cause of a worker's exception, so that its frames there are printed."""


def pack(kind: Kind, number: int = 0, value: object = None, began: float | None = None) -> bytes:
    # Into a file, which a large value is copied to only once.
    packed = io.BytesIO()
    _append(packed, cloudpickle.Pickler(packed), kind, number, value, began)
    return packed.getvalue()


def pack_batch(works: Mapping[int, Work]) -> PackedBatch:
    """A function that travels by value costs more than a small call, so it is pickled once."""
    errors: dict[int, BaseException] = {}
    packed, deadline = io.BytesIO(), time.monotonic() + OVERDUE_SECONDS
    last_function, of_function = None, None
    for ticket, (function, arguments, keywords) in works.items():
        start = packed.tell()
        if start and (start > _BATCH_BYTES or time.monotonic() > deadline):
            return PackedBatch(packed.getvalue(), errors, ticket)
        try:
            if of_function is None or function is not last_function:
                last_function, of_function = function, cloudpickle.Pickler(packed)
                _append(packed, of_function, Kind.FUNCTION, 0, function)
            # So that what the arguments share with the function stays one object.
            pickler = cloudpickle.Pickler(packed)
            pickler.memo, pickler.globals_ref = of_function.memo, dict(of_function.globals_ref)
            _append(packed, pickler, Kind.CALL, ticket, (arguments, keywords))
        except BaseException as error:
            errors[ticket], of_function = error, None
            packed.truncate(packed.seek(start))
    return PackedBatch(packed.getvalue(), errors, None)


def load_call(batch: io.BytesIO, function: Message, call: Message) -> Work:
    unpickler = pickle.Unpickler(batch)
    batch.seek(function.offset)
    loaded = unpickler.load()
    batch.seek(call.offset)
    arguments, keywords = unpickler.load()
    return loaded, arguments, keywords


def unpack(content: bytes) -> Iterator[Message]:
    view, offset = memoryview(content), 0
    while offset < len(view):
        try:
            kind, number, seconds, length = _HEADER.unpack_from(view, offset)
            offset += _HEADER.size
            yield Message(_KINDS[kind], number, seconds, view[offset : offset + length], offset)
        except (struct.error, KeyError):
            raise pickle.UnpicklingError(f"this is not a message of {DIALECT}") from None
        offset += length


def count_whole(content: bytearray) -> tuple[int, int]:
    """How many messages have arrived whole, and where the last of them ends."""
    count = end = 0
    while (body := end + _HEADER.size) <= len(content):
        length = _HEADER.unpack_from(content, end)[-1]
        if body + length > len(content):
            break
        count, end = count + 1, body + length
    return count, end


def pack_error(number: int, error: BaseException, began: float | None = None) -> bytes:
    """The text travels apart, since not every exception survives pickling."""
    text = "".join(traceback.format_exception(error))
    try:
        pickled = cloudpickle.dumps(error)
    except Exception as trouble:
        pickled = pickle.dumps(pickle.PicklingError(f"cannot send {error!r} back: {trouble}"))
    return pack(Kind.RAISED, number, (pickled, text), began)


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


def _append(
    packed: io.BytesIO,
    pickler: pickle.Pickler,
    kind: Kind,
    number: int,
    value: object,
    began: float | None = None,
) -> None:
    start = packed.tell()
    packed.write(bytes(_HEADER.size))
    pickler.dump(value)
    end, seconds = packed.tell(), 0.0 if began is None else time.monotonic() - began
    packed.seek(start)
    packed.write(_HEADER.pack(kind, number, seconds, end - start - _HEADER.size))
    packed.seek(end)
