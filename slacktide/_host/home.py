"""Finds the home folder, and reads and writes the credentials in it."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from slacktide._formats.text import quoted
from slacktide.errors import AccessDenied, InvalidInput, Refused

DEFAULT_PORT = 7450
# The name on every certificate that a cluster's own authority signs.
SERVER_NAME = "slacktide"
CLIENT_FILE = "client.json"
# A server leaves this in its home for the agents that share it.
NODE_FILE = "node.json"

# In a file of credentials: the servers that a leader has named since the login.
_LEARNT = "other_servers"
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?")


@dataclass(frozen=True, slots=True)
class Credentials:
    # HOST:PORT, or several with commas.
    server: str
    token: str = field(repr=False)
    # The cluster's certificate authority, as PEM.
    authority: str = field(repr=False)
    # The name on the server's certificate, whatever address reaches it.
    server_name: str = SERVER_NAME
    # The name that the server gave at the login.
    user: str = ""

    @property
    def addresses(self) -> list[str]:
        return split_addresses(self.server)


def home() -> Path:
    return Path(os.environ.get("SLACKTIDE_HOME") or "~/.slacktide").expanduser().absolute()


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match[2] or 0) > 65535:
        # It may be a database's URL, with a password.
        shown = "a URL" if "://" in address else quoted(address)
        raise InvalidInput(f"{shown} is not an address: write HOST:PORT, like head:7450")
    return match[1], int(match[2] or DEFAULT_PORT)


def split_addresses(text: str) -> list[str]:
    parts = [part for part in text.split(",") if part.strip()] or [text]
    return ["{}:{}".format(*split_address(part)) for part in parts]


def make_private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


@contextmanager
def exclusively(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file, or raise `refusal` at once if another process has it."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(refusal) from None
        yield


def write_private(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step that outlives a power cut. Only its owner can read it."""
    unfinished = path.with_name(f".new-{os.urandom(8).hex()}")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save_credentials(path: Path, credentials: Credentials) -> None:
    write_private(path, json.dumps(asdict(credentials), indent=2).encode())


def load_credentials(path: Path) -> Credentials:
    """Raises FileNotFoundError, since only the caller knows what to suggest."""
    try:
        stored = {"user": "", **json.loads(path.read_bytes())}
        credentials = Credentials(*(stored[key].strip() for key in Credentials.__match_args__))
        server = ",".join([credentials.server, *stored.get(_LEARNT, ())])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise AccessDenied(f"{path} is damaged: remove it and log in again") from None
    if not re.fullmatch(r"[!-~]+", credentials.token):
        raise AccessDenied(f"the token in {path} is damaged: log in again")
    return replace(credentials, server=os.environ.get("SLACKTIDE_SERVER") or server)


def remember_servers(path: Path, token: str, servers: list[str]) -> bool:
    """Returns whether the file has changed. Those from the login stay first, and for ever."""
    # The file may be read-only, or have been replaced by a login to another cluster.
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(path.read_bytes())
        given = split_addresses(stored["server"])
        others = [server for server in servers if server not in given]
        is_own = stored["token"] == token and path.stat().st_uid == os.geteuid()
        if is_own and others != stored.get(_LEARNT, []):
            write_private(path, json.dumps(stored | {_LEARNT: others}, indent=2).encode())
            return True
    return False
