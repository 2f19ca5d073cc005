"""What the agent and the keeper say about consoles, on a connection for each attached client.

`ToConsole`, `FromConsole` and `GuestOrder` have the fields of their namesakes in `consoles.proto`,
which says what they mean. A frame is two lengths, the fields as JSON, and then `data` as it is.
"""

import json
import struct
from dataclasses import dataclass, field
from typing import Any

SOCKET_NAME = "consoles.sock"
LENGTHS = struct.Struct("<II")
# The value of `Spawn.interactive` that asks for a terminal.
TERMINAL = "terminal"
# Holds the `GuestOrder` of the process that stands for a guest in a container.
ORDER_VARIABLE = "GUEST_ORDER"


@dataclass
class GuestOrder:
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    clear_env: bool = False
    cwd: str = ""
    has_input: bool = False
    has_terminal: bool = False


@dataclass
class Opening:
    """The first frame of a connection, which names a console. A `ToConsole` follows it."""

    key: str = ""
    console: str = ""
    # The fields of a `GuestOrder`.
    start: dict[str, Any] | None = field(default=None, repr=False)
    is_over: bool = False
    # Makes it a question instead: whose process is this? `detail` answers with the task's key.
    pid: int = 0
    uid: int = 0


@dataclass
class ToConsole:
    offset: int = 0
    input_ends: bool = False
    output_taken: int = 0
    unread: list[int] = field(default_factory=list)
    signals: list[int] = field(default_factory=list)
    earlier_signals: int = 0
    rows: int = 0
    columns: int = 0
    hang_up: bool = False


@dataclass
class FromConsole:
    stream: int = 0
    input_taken: int = 0
    input_limit: int = 0
    signals_taken: int = 0
    frozen: bool = False
    too_early: bool = False
    exit_code: int | None = None
    detail: str = ""
    failure: str = ""


def head_of(message: Opening | ToConsole | FromConsole, data_bytes: int = 0) -> bytes:
    """All of a frame but its data."""
    text = json.dumps(vars(message)).encode()
    return LENGTHS.pack(len(text), data_bytes) + text


def known_fields(kind: type[Any], text: bytes | bytearray) -> dict[str, Any]:
    """The other side may be of a later release."""
    return {name: value for name, value in json.loads(text).items() if name in kind.__match_args__}
